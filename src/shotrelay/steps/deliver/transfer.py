"""transfer: the link's engine brings the volume from the previous site to this one."""

import time
from dataclasses import replace
from datetime import UTC, datetime

from shotrelay import text
from shotrelay.cancel import Cancel, meanwhile
from shotrelay.catalog.delivery import replicas
from shotrelay.catalog.models import Step
from shotrelay.catalog.sites.link_shares import Transfer
from shotrelay.catalog.totals import timings
from shotrelay.codes import Code
from shotrelay.config import Link
from shotrelay.engines import Sent, TransferRequest, open_engine
from shotrelay.engines.interface import LinkStatus, OnProgress
from shotrelay.errors import DamagedError, ShotrelayError
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver import upstream
from shotrelay.steps.deliver.handling import handling
from shotrelay.steps.deliver.lease import RunningStep, replica_step
from shotrelay.steps.deliver.record_traffic import metering
from shotrelay.steps.sites.link_share import CatalogShare


class _RateChangedError(ShotrelayError):
    def __init__(self, arrived: int) -> None:
        self.arrived = arrived


@replica_step(Step.TRANSFER)
def transfer(running: RunningStep) -> None:
    ctx, replica = running.ctx, running.replica
    link = ctx.config.link_either_way(str(replica.upstream), replica.site)
    if link is None:
        raise ShotrelayError(
            f"the link {replica.upstream}>{replica.site} is not configured any more: add it to "
            "shotrelay.toml, or sync again to use another route",
            Code.CONFIGURATION,
        )
    earlier = 0
    with meanwhile(ctx.cancel, upstream.watch(ctx, replica)) as cancel:
        watched = replace(ctx, cancel=cancel)
        while True:
            replica = upstream.wait_for_chunks(watched, replica)
            rate, start = link.rate_at(_now()), time.monotonic()
            try:
                sent = _send(replace(running, ctx=watched, replica=replica), link, rate)
            except _RateChangedError as change:
                # Any engine can be stopped and resumed, so the timetable works with all of them.
                log.info(f"The timetable sets {link.name} to {text.rate(link.rate_at(_now()))}")
                earlier = change.arrived
                continue
            if upstream.wait_for_seal(watched, replica):
                break
    seconds = time.monotonic() - start
    with ctx.catalog.transaction() as db:
        replicas.record_spooled(db, running.lease, replica, earlier + sent.size)
        if not replica.reused:
            timings.record(db, Step.TRANSFER, link.name, sent.size, seconds, rate)
    held_back = f", held back by the {sent.bottleneck}" if sent.bottleneck else ""
    log.info(
        f"Sent {text.size(sent.size)} of {replica.volume} over {link.name} in {seconds:.1f} s "
        f"({text.rate(8 * sent.size / seconds)}, queueing included){held_back}"
    )


def _send(running: RunningStep, link: Link, rate: int) -> Sent:
    ctx, replica = running.ctx, running.replica
    if replica.layout_hash and link.engine != "native":
        raise DamagedError(
            f"{replica.volume} has no image for the engine {link.engine}, since {link.name} had "
            "the native engine when it was packed: its files are planned again",
            Code.CONFIGURATION,
        )
    how, cancel = handling(running), Cancel(ctx.cancel)

    def progress(done: int, status: LinkStatus) -> None:
        total = replica.image_size if status.total is None else status.total
        running.report(done, total, str(status))
        running.lease.arrived = done
        if done < total and link.rate_at(_now()) != rate:
            cancel.set(_RateChangedError(done))

    request = TransferRequest(
        replica.volume,
        replica.image_size,
        None if replica.layout_hash else replica.manifest_hash,
        running.lease.number,
        replica.priority,
        layout_hash=replica.layout_hash,
        landing=how.landing,
        on_arrival=how.pass_on,
    )
    pair = (replica.upstream_node, replica.node)
    return carry(replace(ctx, cancel=cancel), link, rate, pair, request, progress)


def carry(
    ctx: Context,
    link: Link,
    rate: int,
    pair: tuple[str, str],
    request: TransferRequest,
    progress: OnProgress = lambda *_: None,
) -> Sent:
    """Runs the link's engine between these two nodes, at their share of the rate."""
    if ctx.config.has_several_pairs(link):
        alone = link.engine != "native"
        sharer = request.volume if alone else " > ".join(pair)
        claim = Transfer(link.name, request.volume, sharer, request.priority, alone)
        request = replace(request, share=CatalogShare(ctx.catalog, claim, rate))
    at_rate = link.model_copy(update={"rate": rate})
    engine = open_engine(ctx.config, ctx.sites, at_rate, ctx.cancel, pair)
    with metering(ctx.catalog, (link.sender, link.receiver), rate) as meter:

        def report(done: int, status: LinkStatus) -> None:
            meter.progress(done, status.bottleneck)
            progress(done, status)

        sent = engine.transfer(request, report, ctx.cancel)
        meter.finish(sent.size, sent.bottleneck)
    return sent


def _now() -> datetime:
    return datetime.now(UTC)
