"""rsync over OpenSSH."""

import re

from shotrelay.engines.presets.invocation import STALL_SECONDS, Command, ImageCopy, KnownError
from shotrelay.engines.presets.login import login

_KNOWN_ERRORS = (
    KnownError(
        "is your shell clean|protocol version mismatch",
        "make sure that the shell's start-up files at the other end print nothing",
    ),
    KnownError(r"unknown option|\(code [124]\)", "install rsync 3 at both ends"),
)


def rsync(copy: ImageCopy) -> Command:
    ends, source, target = copy.ends, copy.source, copy.target
    for node in (ends.dialler, ends.listener):
        copy.need(node, "rsync", "rsync")
    argv = ["rsync", "--append-verify", "--protect-args", f"--timeout={STALL_SECONDS}"]
    argv.append(f"--bwlimit={copy.rate_kib}")
    if copy.is_local:
        return Command([*argv, "--", source, target], resumes=True, known_errors=_KNOWN_ERRORS)

    ssh = login(copy)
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
        known_errors=(*ssh.known_errors, *_KNOWN_ERRORS),
    )
