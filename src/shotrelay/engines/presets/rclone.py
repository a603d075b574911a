"""rclone over SFTP, which the other end's sshd serves."""

import shlex

from shotrelay.engines.presets.invocation import (
    CONNECT_SECONDS,
    STALL_SECONDS,
    Command,
    ImageCopy,
    KnownError,
)
from shotrelay.engines.presets.login import login

# Settings go in the environment, where a version that lacks one ignores it.
_SETTINGS = {
    "config": "/dev/null",
    "retries": 1,
    "low_level_retries": 3,
    "contimeout": f"{CONNECT_SECONDS}s",
    "timeout": f"{STALL_SECONDS}s",
    # Progress is read from what the part takes on the disk.
    "inplace": "true",
    "local_no_preallocate": "true",
    # Publishing hashes every file, so a second pass over the image would be wasted.
    "ignore_checksum": "true",
    "sftp_disable_hashcheck": "true",
    "sftp_shell_type": "none",
    # SSH's window limits each connection on a long link. sshd refuses over 10 logins at once.
    "multi_thread_streams": 8,
    "multi_thread_cutoff": "64M",
}


def rclone(copy: ImageCopy) -> Command:
    ends, source, target = copy.ends, copy.source, copy.target
    copy.need(ends.dialler, "rclone", "rclone")
    argv = ["rclone", "copyto", "--no-check-dest", f"--bwlimit={copy.rate_kib}k", "--"]
    if copy.is_local:
        return Command([*argv, source, target], _environment(_SETTINGS))

    ssh = login(copy, reads_config=False)
    remote = {
        "sftp_host": ssh.url_host,
        "sftp_port": ssh.port,
        "sftp_user": ssh.user,
        "sftp_known_hosts_file": ssh.known_hosts,
        "sftp_key_file": ssh.keys[0] if ssh.keys else "",
    }
    paths = [f":sftp:{source}", target] if ends.receiver_dials else [source, f":sftp:{target}"]
    # rclone may ask for another kind of host key than the pinned one, and then refuses it.
    # So OpenSSH logs in first, and adds the other keys that the pinned host proves to be its own.
    learn = ["ssh", *ssh.options, "-oUpdateHostKeys=yes", "-s", "--", ssh.host, "sftp"]
    no_sftp = KnownError("subsystem request failed", f"turn on sshd's SFTP at {ends.listener.name}")
    return Command(
        [*argv, *paths],
        _environment(_SETTINGS | remote),
        ssh.files,
        f'{ssh.script}{shlex.join(learn)}\nexec "$@"',
        known_errors=(*ssh.known_errors, no_sftp),
    )


def _environment(settings: dict[str, object]) -> dict[str, str]:
    return {f"RCLONE_{name.upper()}": str(value) for name, value in settings.items()}
