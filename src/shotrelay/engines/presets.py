"""The command line for a link: a preset's, or the link's own template."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from shotrelay.config.checks import PLACEHOLDER
from shotrelay.engines.engine import Ends

_HOST_ALIAS = "shotrelay-peer"
_RSYNC_MISUSE = {1, 2, 3, 4, 127}
_SSH_REFUSAL = re.compile("Permission denied|Host key verification failed|not found|Failed to exec")


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """Written to a private directory while it runs. `{files}` in argv names that."""
    resumes: bool = False
    is_permanent: Callable[[int, str], bool] = lambda status, output: False


def command(ends: Ends, source: str, target: str, size: int) -> Command:
    if ends.link.engine == "rsync":
        return _rsync(ends, source, target)
    rate = ends.link.rate
    values = {
        "source": source,
        "target": target,
        "size": size,
        "from_host": ends.sender.address,
        "to_host": ends.receiver.address,
        "port": ends.listener.site.port or "",
        "rate_bps": rate,
        "rate_mbps": max(1, rate // 10**6),
        "rate_kib": _kib(rate),
    }
    # One pass, so that braces in a path are never taken for a placeholder.
    return Command([PLACEHOLDER.sub(lambda m: str(values[m[1]]), w) for w in ends.link.command])


def _rsync(ends: Ends, source: str, target: str) -> Command:
    argv = ["rsync", "--append-verify", "--protect-args", "--timeout=120"]
    argv.append(f"--bwlimit={_kib(ends.link.rate)}")
    files: dict[str, str] = {}
    if ends.dialler.ssh or ends.listener.ssh:
        ssh, host, files = _ssh(ends)
        # rsync splits this itself, with no shell, and doubles a quote to escape it.
        argv += ["--rsh", " ".join("'{}'".format(word.replace("'", "''")) for word in ssh)]
        host = f"[{host}]" if ":" in host else host
        if ends.receiver_dials:
            # It expands wildcards in a remote source.
            source = f"{host}:" + re.sub(r"([*?\[\\])", r"\\\1", source)
        else:
            target = f"{host}:{target}"
    return Command(
        [*argv, "--", source, target],
        files=files,
        resumes=True,
        is_permanent=lambda status, said: (
            status in _RSYNC_MISUSE or bool(_SSH_REFUSAL.search(said))
        ),
    )


def _ssh(ends: Ends) -> tuple[list[str], str, dict[str, str]]:
    """OpenSSH's argv from the end that runs the tool, the other's host, and the files needed."""
    argv = ["ssh", "-oBatchMode=yes", "-oStrictHostKeyChecking=yes", "-oConnectTimeout=30"]
    keys = [ends.link.identity_file] if ends.link.identity_file else []
    host, files = ends.listener.address, {}
    if peer := ends.listener.ssh:
        # The host key that our own connection checked is the only one that it trusts.
        files["known_hosts"] = f"{_HOST_ALIAS} {peer.host_key}\n"
        argv += [f"-oHostKeyAlias={_HOST_ALIAS}", '-oUserKnownHostsFile="{files}/known_hosts"']
        argv += ["-l", peer.user, "-p", str(peer.port)]
        keys = keys or list(peer.identity_files)
        if ends.dialler.ssh is None and not ends.listener.site.address:
            host = peer.alias
            argv += ["-F", peer.config_file] if peer.config_file else []
    return [*argv, *(word for key in keys for word in ("-i", key))], host, files


def _kib(rate_bps: int) -> int:
    return max(1, rate_bps // 8 // 1024)
