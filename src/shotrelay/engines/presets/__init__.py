"""The command for a link: a preset's, or the link's own template."""

from shotrelay.config.checks import PLACEHOLDER
from shotrelay.engines.presets.gridftp import gridftp
from shotrelay.engines.presets.invocation import Command, Errand
from shotrelay.engines.presets.rclone import rclone
from shotrelay.engines.presets.rsync import rsync

__all__ = ["Command", "Errand", "command"]

_PRESETS = {"rsync": rsync, "rclone": rclone, "gridftp": gridftp}


def command(errand: Errand) -> Command:
    return _PRESETS.get(errand.ends.link.engine, _template)(errand)


def _template(errand: Errand) -> Command:
    ends = errand.ends
    values = {
        "source": errand.source,
        "target": errand.target,
        "size": errand.size,
        "from_host": ends.sender.address,
        "to_host": ends.receiver.address,
        "port": ends.listener.site.port or "",
        "rate_bps": ends.link.rate,
        "rate_mbps": max(1, ends.link.rate // 10**6),
        "rate_kib": errand.rate_kib,
    }
    # One pass, so that braces in a path are never taken for a placeholder.
    return Command([PLACEHOLDER.sub(lambda m: str(values[m[1]]), w) for w in ends.link.command])
