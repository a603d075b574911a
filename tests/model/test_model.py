"""Seeded moves on real stores and PostgreSQL. The package's docstring says what must hold."""

import itertools
import math

import pytest

from tests.model.game import Game, Tally
from tests.model.model import Shape

pytestmark = pytest.mark.slow

_SHORT_RUN = 160
_OVERTIME = 60
_MOST_MOVES_IN_A_WORLD = 100
_SOURCES = ("directory", "bucket", "directory", "private-bucket")
_STORES = (
    ("files", "volumes"),
    ("s3-volumes", "files"),
    ("volumes", "s3-files"),
    ("s3-files", "files"),
    ("files", "files"),
)
_FIRST = (
    Shape("directory", "imas", "s3-volumes", "files"),
    Shape("bucket", "imas", "files", "volumes"),
    Shape("private-bucket", "lhd", "s3-files", "files"),
    # Every move is possible here.
    Shape("directory", "lhd", "files", "volumes"),
)


def _shapes():
    """Those of the short run, and then every combination in turn."""
    yield from _FIRST
    for n in itertools.count():
        yield Shape(_SOURCES[n % 4], ("imas", "lhd")[(n + n // 2 + n // 4) % 2], *_STORES[n % 5])


@pytest.mark.timeout(0)
def test_no_move_breaks_a_property(new_model, pytestconfig, capsys):
    option = pytestconfig.option
    moves = option.moves or _SHORT_RUN
    worlds = math.ceil(moves / _MOST_MOVES_IN_A_WORLD)
    if option.world:
        shapes = [Shape(*option.world.split(","))] * (1 if option.play else worlds)
    else:
        shapes = list(itertools.islice(_shapes(), max(worlds, len(_FIRST))))
    last = None if option.world else len(_FIRST) - 1
    tally, reports = Tally(), []
    for index, shape in enumerate(shapes):
        with new_model(shape) as model:
            game = Game(model, option.model_seed + 1000 * index, tally, option.keep_going)
            game.open()
            for played in option.play.split(",") if option.play else ():
                name, _, number = played.partition(":")
                game.play(name, int(number or len(game.played) + 1))
            if not option.play:
                game.draw(math.ceil(moves / len(shapes)), _OVERTIME * (index == last))
        reports += [game.report()] if model.faults else []
        if option.moves or option.play:
            with capsys.disabled():
                print(f"\n{shape}: {len(game.played)} moves, {len(model.faults)} faults", end="")
                if model.faults and len(shapes) > 1:
                    # The first faults of a long run can be looked at while it goes on.
                    print(f"\n{game.report()}", end="")
    print("", *tally.lines(), sep="\n")
    if reports:
        pytest.fail("\n\n".join(reports), pytrace=False)
    if not (option.world or option.play):
        assert not tally.gaps(), "the run was vacuous"
