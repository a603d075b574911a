"""All pairs of nodes together keep to the link's one rate, and use it."""

import queue
import random
import threading
from dataclasses import replace

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from shotrelay.agent.client import Agent
from shotrelay.agent.values import ReadRate
from shotrelay.catalog.sites import link_shares
from shotrelay.catalog.sites.link_shares import Claim, Transfer, divide
from shotrelay.steps.sites.link_share import CatalogShare
from tests.support.world import read, shots

RATE = 1_000_000
CLAIMS = st.builds(Claim, st.integers(0, 2), st.none() | st.integers(0, 2 * RATE))


@given(st.dictionaries(st.text(max_size=2), CLAIMS, min_size=1, max_size=12))
def test_the_shares_add_up_to_the_rate_and_none_starves(claims):
    parts = divide(RATE, claims)

    assert RATE - len(claims) <= sum(parts.values()) <= RATE
    assert min(parts.values()) > 0


@pytest.mark.parametrize(
    ("claims", "parts"),
    [
        ([Claim(0)], [1_000_000]),
        ([Claim(0), Claim(0)], [500_000, 500_000]),
        ([Claim(1), Claim(0)], [990_000, 10_000]),
        ([Claim(0, 100_000), Claim(0)], [100_000, 900_000]),
        ([Claim(1, 300_000), Claim(0)], [300_000, 700_000]),
    ],
)
def test_the_urgent_come_first_and_leave_what_they_cannot_use(claims, parts):
    assert list(divide(RATE, dict(enumerate(claims))).values()) == parts


def test_a_pair_is_taken_to_be_slow_only_while_it_stays_held_back():
    share, mosts = CatalogShare(None, None, RATE), []
    for rate, held_back in ((10, True), (200, True), (100, True), (230, False)):
        share.report(rate, held_back)
        mosts.append(share.most_bps)

    assert mosts == [None, None, pytest.approx(230, abs=1), None]


def test_in_any_order_of_asking_and_telling_the_engines_keep_to_the_rate(world):
    chance, engines, running = random.Random(8), {}, {}

    def ask(transfer):
        running[transfer][0] = link_shares.ask(db, transfer, RATE, None, running[transfer][1])

    def tell(transfer):
        grant = running[transfer][1] = running[transfer][0]
        known = engines.get(transfer.pair, grant)
        engines[transfer.pair] = max(known, grant, key=lambda grant: grant.serial)

    def sending():
        started = {transfer.pair for transfer, (_, heard) in running.items() if heard}
        return sum(engines[pair].rate_bps for pair in started)

    with world.context() as ctx, ctx.catalog.transaction() as db:
        for step in range(250):
            if len(running) < 2 or (len(running) < 6 and chance.random() < 0.1):
                new = Transfer("a>b", str(step), chance.choice("xyz"), chance.randrange(2), False)
                running[new] = [None, None]
                ask(new)
            transfer = chance.choice(list(running))
            if chance.random() < 0.08:
                link_shares.give_back(db, transfer)
                del running[transfer]
            else:
                chance.choice([ask, tell])(transfer)
            assert sending() <= RATE
            db.execute(sa.text("UPDATE shotrelay.share SET until = now() + interval '1 h'"))
        for transfer in list(running) * 4:
            ask(transfer)
            tell(transfer)

    assert sending() > RATE - 3


@pytest.mark.slow
def test_a_live_volume_gets_the_rate_once_the_other_pair_has_slowed_down(world):
    backfill, live = Transfer("a>b", "v1", "x", 0, False), Transfer("a>b", "v2", "y", 1, False)
    with world.context() as ctx, ctx.catalog.transaction() as db:

        def ask(transfer, heard=None):
            return link_shares.ask(db, transfer, RATE, None, heard)

        whole = ask(backfill)
        assert (whole.rate_bps, ask(live).rate_bps) == (RATE, 0)
        cut = ask(backfill, whole)
        assert (cut.rate_bps, ask(live).rate_bps) == (10_000, 0)
        assert (ask(backfill, cut), ask(live).rate_bps) == (cut, 990_000)
        link_shares.give_back(db, live)
        assert ask(backfill, cut).rate_bps == RATE


@pytest.mark.slow
def test_the_share_of_a_transfer_that_died_goes_to_the_others(world):
    dead = Transfer("a>b", "v1", "x", 0, False)
    living = replace(dead, volume="v2", pair="y")
    with world.context() as ctx, ctx.catalog.transaction() as db:
        assert [link_shares.ask(db, t, RATE, None, None).rate_bps for t in (dead, living)] == [
            RATE,
            0,
        ]
        db.execute(sa.text("UPDATE shotrelay.share SET until = now() - interval '1 s'"))
        assert link_shares.ask(db, living, RATE, None, None).rate_bps == RATE


def test_an_engine_is_reminded_of_a_share_that_has_not_changed(world):
    world.site("here")
    told = queue.Queue()
    with world.context() as ctx:
        share = CatalogShare(ctx.catalog, Transfer("a>b", "v", "1", 0, False), RATE)
        with share.kept(lambda rate, turn, _: told.put((rate, turn)), ctx.cancel) as first:
            assert [told.get(timeout=60) for _ in range(2)] == [first, first]


@pytest.mark.slow
def test_real_engines_are_given_the_timetables_rate_between_them(world, spread, monkeypatch):
    spread("tokyo", store=False)
    spread("rec")
    world.link("tokyo", "rec", timetable=[{"rate": "16Mbps"}], timezone="UTC")
    world.directory("tokyo", ["rec"], files := shots(range(4), 1_000_000), volume_size="2MB")
    call, watching = Agent.call, threading.Lock()
    newest, sending, moments = {}, [], []

    def note(link, turn, rate):
        newest[link] = max(newest.get(link, (0, 0)), (turn, rate))
        moments.append({link: newest[link][1] for link in sending})

    def watched(agent, op, *more, **args):
        """A rate counts from when it is sent, and so a cut at the latest from when it is obeyed."""
        with watching:
            if op == "engine_send":
                sending.append(link := args["link"]["name"])
                note(link, args["link"]["turn"], args["link"]["rate_bps"])
            elif op == "engine_rate":
                note(args["link"], args["turn"], args["rate_bps"])
        try:
            return call(agent, op, *more, **args)
        finally:
            if op == "engine_send":
                with watching:
                    sending.remove(link)

    monkeypatch.setattr(Agent, "call", watched)
    world.run("sync")

    assert read(world.store("rec")) == files
    assert max(sum(rates.values()) for rates in moments) == 16_000_000
    assert any(len(rates) > 1 and sum(rates.values()) > 15_999_990 for rates in moments)


@pytest.mark.slow
def test_the_nodes_divide_the_rate_at_which_the_source_is_read(world, spread):
    machines = spread("tokyo")
    world.directory("tokyo", [], read_rate="2Gbps")

    with world.context() as ctx:
        parts = [ctx.read_rate("lhd", ctx.sites.open_node("tokyo", m.name)) for m in machines]

    assert parts == [ReadRate(str(m.spool), "lhd", 10**9) for m in machines]
