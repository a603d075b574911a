"""`shotrelay probe`."""

from contextlib import closing
from dataclasses import asdict
from datetime import UTC, datetime

from shotrelay import text
from shotrelay.cancel import Cancel
from shotrelay.cli import output
from shotrelay.config import Config, Link
from shotrelay.config.units import parse_rate, parse_size, parsed
from shotrelay.engines.native import idle_engines_stopped
from shotrelay.errors import UsageError
from shotrelay.sites import Sites
from shotrelay.sites.credentials import NoConnections
from shotrelay.steps.sites import probe as step
from shotrelay.steps.sites.probe import Measurement


def probe(
    config: Config,
    sender: str,
    receiver: str,
    size: str,
    count: int,
    rate: str | None,
    disk: bool,
    as_json: bool,
) -> None:
    config.site(sender)
    config.site(receiver)
    link = config.link(sender, receiver)
    if link is None:
        links = ", ".join(link.name for link in config.links) or "none"
        raise UsageError(f"there is no link {sender}>{receiver}; the links are: {links}")
    if chosen := parsed("--rate", parse_rate, rate):
        link = _at_rate(link, chosen)
    else:
        link = link.model_copy(update={"rate": link.rate_at(datetime.now(UTC))})
    volume_size = parsed("--size", parse_size, size) or 0
    with (
        output.progress_bars() as bars,
        closing(Sites(config, NoConnections())) as sites,
        idle_engines_stopped(sites),
    ):
        measured = step.probe(
            config, sites, link, volume_size, count, Cancel(), disk=disk, report=bars
        )
    if as_json:
        output.show_json(asdict(measured))
    else:
        _show(link, measured)


def _at_rate(link: Link, rate: int) -> Link:
    total = sum(path.rate for path in link.paths)
    paths = [path.model_copy(update={"rate": path.rate * rate // total}) for path in link.paths]
    return link.model_copy(update={"rate": rate, "paths": paths})


def _show(link: Link, measured: Measurement) -> None:
    share = measured.goodput_bps / measured.target_bps
    output.show(
        f"{link.name}: {text.rate(measured.goodput_bps)}, "
        f"{share:.1%} of the set {text.rate(measured.target_bps)}, start-up included"
    )
    if measured.rtt_ms is not None:
        connections = text.count(measured.connections or 0, "connection")
        output.show(f"round trip: {measured.rtt_ms:.1f} ms, {connections}")
    if measured.startup_s is not None:
        output.show(f"start-up: {measured.startup_s:.1f} s to 90% of the rate")
    for spool in measured.spools:
        speeds = f"writes {text.rate(spool.write_bps)}, reads {text.rate(spool.read_bps)}"
        output.show(f"spool at {spool.site}: {speeds}")
    if measured.bottleneck:
        output.show(f"bottleneck: {measured.bottleneck}")
