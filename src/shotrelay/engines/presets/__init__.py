"""The command for a link: a preset's, or the link's own template."""

from shotrelay.config.checks import PLACEHOLDER
from shotrelay.engines.presets.gridftp import gridftp
from shotrelay.engines.presets.invocation import Command, ImageCopy
from shotrelay.engines.presets.rclone import rclone
from shotrelay.engines.presets.rsync import rsync

__all__ = ["Command", "ImageCopy", "command"]

_PRESETS = {"rsync": rsync, "rclone": rclone, "gridftp": gridftp}


def command(copy: ImageCopy) -> Command:
    return _PRESETS.get(copy.ends.link.engine, _template)(copy)


def _template(copy: ImageCopy) -> Command:
    ends = copy.ends
    values = {
        "source": copy.source,
        "target": copy.target,
        "size": copy.size,
        "from_host": ends.sender.address,
        "to_host": ends.receiver.address,
        "port": ends.listener.site.port or "",
        "rate_bps": ends.link.rate,
        "rate_mbps": max(1, ends.link.rate // 10**6),
        "rate_kib": copy.rate_kib,
    }
    # One pass, so that braces in a path are never taken for a placeholder.
    return Command([PLACEHOLDER.sub(lambda m: str(values[m[1]]), w) for w in ends.link.command])
