"""rsync over OpenSSH."""

import re

from shotrelay.engines.presets.invocation import STALL_SECONDS, Command, Errand, Fault
from shotrelay.engines.presets.login import login

_FAULTS = (
    Fault(
        "is your shell clean|protocol version mismatch",
        "make sure that the shell's start-up files at the other end print nothing",
    ),
    Fault(r"unknown option|\(code [124]\)", "install rsync 3 at both ends"),
)


def rsync(errand: Errand) -> Command:
    ends, source, target = errand.ends, errand.source, errand.target
    for node in (ends.dialler, ends.listener):
        errand.need(node, "rsync", "rsync")
    argv = ["rsync", "--append-verify", "--protect-args", f"--timeout={STALL_SECONDS}"]
    argv.append(f"--bwlimit={errand.rate_kib}")
    if errand.is_local:
        return Command([*argv, "--", source, target], resumes=True, faults=_FAULTS)

    ssh = login(errand)
    if ends.receiver_dials:
        # It expands wildcards in a remote source.
        source = f"{ssh.url_host}:" + re.sub(r"([*?\[\\])", r"\\\1", source)
    else:
        target = f"{ssh.url_host}:{target}"
    return Command(
        [*argv, "--rsh", " ".join(["ssh", *ssh.options]), "--", source, target],
        files=ssh.files,
        script=f'{ssh.script}exec "$@"',
        resumes=True,
        faults=(*ssh.faults, *_FAULTS),
    )
