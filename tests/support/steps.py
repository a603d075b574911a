"""The steps one at a time, for tests that look at the catalog between them."""

import sqlalchemy as sa

from shotrelay.catalog.delivery import admission, replicas
from shotrelay.catalog.sites import registry
from shotrelay.steps.deliver.by_name import STEPS
from shotrelay.steps.deliver.pack import pack
from shotrelay.steps.deliver.release import release
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan


def ask(world, read, *args):
    with world.context() as ctx, ctx.catalog.transaction() as db:
        registry.register(db, ctx.config)
        return read(db, *args)


def admitted(ctx):
    with ctx.catalog.transaction() as db:
        return [one.id for one in admission.admit(db, admission.of_sources(["lhd"]))]


def deliver(ctx, replica):
    with ctx.catalog.transaction() as db:
        steps = replicas.get(db, replica).steps_left
    for step in steps:
        STEPS[step](ctx, replica)
    release(ctx, replica)


def pack_the_first(ctx):
    scan(ctx, "lhd")
    plan(ctx, "lhd")
    with ctx.catalog.transaction() as db:
        first, *_ = admission.admit(db, sa.true())
    assert pack(ctx, first.id)
