"""transfer: the link's engine brings the image from the spool upstream."""

import time
from dataclasses import replace
from datetime import UTC, datetime

from shotrelay import text
from shotrelay.cancel import Cancel
from shotrelay.catalog.delivery import replicas
from shotrelay.catalog.models import Step, Work
from shotrelay.catalog.sites.link_shares import Transfer
from shotrelay.catalog.totals import timings
from shotrelay.codes import Code
from shotrelay.config import Link
from shotrelay.engines import Sent, Shipment, open_engine
from shotrelay.engines.interface import Remark
from shotrelay.errors import ShotrelayError
from shotrelay.steps.context import log
from shotrelay.steps.deliver.lease import Job, replica_step
from shotrelay.steps.deliver.record_traffic import metering
from shotrelay.steps.sites.link_share import CatalogShare

_POLL_SECONDS = 0.2


class _RateChangedError(ShotrelayError):
    def __init__(self, arrived: int) -> None:
        self.arrived = arrived


@replica_step(Step.TRANSFER)
def transfer(job: Job) -> None:
    if job.delivery.work == Work.LIVE:
        job = _await_image(job)
    ctx, delivery = job.ctx, job.delivery
    link = ctx.config.link_either_way(str(delivery.upstream), delivery.site)
    if link is None:
        raise ShotrelayError(
            f"the link {delivery.upstream}>{delivery.site} is not configured", Code.CONFIGURATION
        )
    earlier = 0
    while True:
        rate, start = link.rate_at(_now()), time.monotonic()
        try:
            sent = _send(job, link, rate)
            break
        except _RateChangedError as change:
            # Any engine can be stopped and resumed, so the timetable works with all of them.
            log.info(f"The timetable sets {link.name} to {text.rate(link.rate_at(_now()))}")
            earlier = change.arrived
    seconds = time.monotonic() - start
    with ctx.catalog.transaction() as db:
        replicas.record_spooled(db, job.lease, delivery, earlier + sent.size)
        timings.record(db, Step.TRANSFER, link.name, sent.size, seconds, rate)
    held_back = f", held back by the {sent.bottleneck}" if sent.bottleneck else ""
    log.info(
        f"Sent {text.size(sent.size)} of {delivery.volume} over {link.name} in {seconds:.1f} s "
        f"({text.rate(8 * sent.size / seconds)}, queueing included){held_back}"
    )


def _await_image(job: Job) -> Job:
    """A live transfer may start before the image is ready upstream, and log in meanwhile."""
    ctx, delivery = job.ctx, job.delivery
    ctx.sites.open_meanwhile([str(delivery.upstream)], delivery.upstream_node)
    ctx.sites.open_meanwhile([delivery.site], delivery.node)
    while True:
        with ctx.catalog.transaction() as db:
            if replicas.is_ready_upstream(db, delivery):
                return replace(job, delivery=replicas.get(db, delivery.id))
        ctx.cancel.sleep(_POLL_SECONDS)


def _send(job: Job, link: Link, rate: int) -> Sent:
    ctx, delivery = job.ctx, job.delivery
    size, cancel = delivery.image_size, Cancel(ctx.cancel)

    def progress(done: int, remark: Remark) -> None:
        meter.progress(done, remark.bottleneck)
        job.report(done, size, str(remark))
        if done < size and link.rate_at(_now()) != rate:
            cancel.set(_RateChangedError(done))

    shipment = Shipment(
        delivery.volume, size, delivery.manifest_hash, job.lease.number, delivery.priority
    )
    pair = (delivery.upstream_node, delivery.node)
    if ctx.config.has_several_pairs(link):
        alone = link.engine != "native"
        sharer = delivery.volume if alone else " > ".join(pair)
        claim = Transfer(link.name, delivery.volume, sharer, delivery.priority, alone)
        shipment = replace(shipment, share=CatalogShare(ctx.catalog, claim, rate))
    at_rate = link.model_copy(update={"rate": rate})
    engine = open_engine(ctx.config, ctx.sites, at_rate, cancel, pair)
    with metering(ctx.catalog, (str(delivery.upstream), delivery.site), rate) as meter:
        sent = engine.transfer(shipment, progress, cancel)
        meter.finish(sent.size, sent.bottleneck)
    return sent


def _now() -> datetime:
    return datetime.now(UTC)
