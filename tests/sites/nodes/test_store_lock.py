"""Nodes that share a store on S3 write into it one at a time, whatever dies."""

import pytest

from shotrelay.catalog.sites import store_locks
from shotrelay.catalog.sites.store_locks import LockRequest
from shotrelay.errors import ShotrelayError, TemporaryError
from shotrelay.steps.sites import store_lock as keeping
from shotrelay.steps.sites.store_lock import store_locked


@pytest.fixture
def ctx(world, s3):
    # Nothing logs in.
    nodes = ["one@127.0.0.1", "two@127.0.0.2"]
    world.site("rec", store=f"s3://{s3.bucket}", store_endpoint_url=s3.endpoint, ssh=nodes)
    with world.context() as ctx:
        yield ctx


def rival_gets(ctx, subject="lhd"):
    with ctx.catalog.transaction() as db:
        return store_locks.take(db, LockRequest("rec", subject, "rival"))


def test_a_lock_is_for_one_subject_and_keeps_no_transaction_open(world, ctx):
    with store_locked(ctx, "rec", "lhd"):
        assert (rival_gets(ctx), rival_gets(ctx, "iter")) == (False, True)
        idle = "state = 'idle in transaction' AND datname = current_database()"
        assert world.sql(f"SELECT query FROM pg_stat_activity WHERE {idle}") == []
    assert rival_gets(ctx)


@pytest.mark.parametrize(("error", "freed"), [(ShotrelayError, True), (TemporaryError, False)])
def test_it_is_left_to_lapse_where_the_agent_may_still_write(world, ctx, error, freed):
    with pytest.raises(error), store_locked(ctx, "rec", "lhd"):
        raise error("it failed")

    assert rival_gets(ctx) == freed
    world.sql("UPDATE turn SET until = now()")
    assert rival_gets(ctx)


def test_the_work_stops_when_the_lock_is_lost(world, ctx, monkeypatch):
    monkeypatch.setattr(keeping, "_RENEW_SECONDS", 0.1)
    monkeypatch.setattr(keeping, "_LONGEST_UNRENEWED", 1)

    with pytest.raises(TemporaryError, match="store lock"), store_locked(ctx, "rec", "lhd") as held:
        world.sql("UPDATE turn SET holder = 'rival'")
        held.cancel.sleep(60)

    assert world.sql("SELECT holder FROM turn") == [("rival",)]
