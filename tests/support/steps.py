"""The steps one at a time, for tests that look at the catalog between them."""

from shotrelay.catalog.delivery import admission, replicas
from shotrelay.catalog.sites import registry
from shotrelay.steps.deliver.finish_plan import STEPS
from shotrelay.steps.deliver.release import release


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
