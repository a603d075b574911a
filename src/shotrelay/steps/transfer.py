"""transfer: the link's engine brings the image from the spool upstream."""

import time

from shotrelay import text
from shotrelay.catalog import replicas
from shotrelay.catalog.models import Step
from shotrelay.engines import Shipment, open_engine
from shotrelay.errors import ShotrelayError
from shotrelay.steps.context import log
from shotrelay.steps.holding import Job, replica_step


@replica_step(Step.TRANSFER)
def transfer(job: Job) -> None:
    ctx, delivery = job.ctx, job.delivery
    link = ctx.config.link(str(delivery.upstream), delivery.site)
    if link is None:
        raise ShotrelayError(
            f"the link {delivery.upstream}>{delivery.site} is no longer configured"
        )
    size = delivery.image_size
    shipment = Shipment(
        delivery.volume, size, delivery.manifest_hash, job.lease.number, delivery.priority
    )
    engine = open_engine(ctx.config, ctx.sites, link, ctx.cancel)
    start = time.monotonic()
    sent = engine.transfer(shipment, lambda done, note: job.report(done, size, note), ctx.cancel)
    seconds = time.monotonic() - start
    with ctx.catalog.transaction() as db:
        replicas.record_spooled(db, job.lease, delivery, sent.size)
    held_back = f", held back by the {sent.bottleneck}" if sent.bottleneck else ""
    log.info(
        f"Sent {text.size(sent.size)} of {delivery.volume} over {link.name} in {seconds:.1f} s "
        f"({text.rate(8 * sent.size / seconds)}, queueing included){held_back}"
    )
