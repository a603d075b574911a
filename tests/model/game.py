"""Draws the moves of one world, checks after each, and tells how to replay them."""

import random
import traceback
from collections import Counter

from tests.model.layouts import OLD_SHOTS, WANTED_SHOTS
from tests.model.moves import MOVES, commands, source
from tests.model.properties import COUNTED

_URGENT = 12
"""The least weight of a move that has yet to have an effect, and of the one that it needs."""


class Tally:
    def __init__(self):
        self.made, self.effective, self.checked = Counter(), Counter(), Counter()

    def gaps(self):
        """The moves that never had an effect, and the checks that never had anything to check."""
        idle = [name for name in MOVES if not self.effective[name]]
        return idle + [what for what in COUNTED if not self.checked[what]]

    def lines(self):
        yield f"{self.made.total():,} moves, {self.effective.total():,} of them with an effect"
        yield from (f"  {name}: {self.effective[name]} of {self.made[name]}" for name in MOVES)
        yield "checks"
        yield from (f"  {what}: {times:,}" for what, times in sorted(self.checked.items()))


class Game:
    def __init__(self, model, seed, tally, keep_going=False):
        self.model, self.seed, self.tally, self._keep_going = model, seed, tally, keep_going
        self.played = []
        model.counts = tally.checked
        self._crashed = False

    @property
    def is_over(self):
        return self._crashed or (bool(self.model.faults) and not self._keep_going)

    def open(self):
        """A first sync makes the stores."""

        def opening(model):
            for shot in (*WANTED_SHOTS, *OLD_SHOTS):
                source.write_shot(model, shot, fewest=3)
            if commands.run_sync(model).status:
                model.fault("the first sync fails")
            return True

        self._make(opening, "opening", 0)

    def draw(self, moves, overtime=0):
        """The overtime is played only while the run is vacuous."""
        chance, number = random.Random(f"{self.seed} {self.model.shape}"), 0
        while not self.is_over and len(self.played) + 1 < moves + overtime * bool(
            self.tally.gaps()
        ):
            number += 1
            self.play(chance.choices(list(MOVES), list(map(self._weight, MOVES)))[0], number)
        self.play("recover", number + 1)

    def _weight(self, name):
        weight = MOVES[name].weight(self.model)
        idle = [move for other, move in MOVES.items() if not self.tally.effective[other]]
        is_urgent = any(MOVES[name].make in (move.make, move.after) for move in idle)
        return max(weight, _URGENT) if weight and is_urgent else weight

    def play(self, name, number):
        """The number seeds the move's own choices."""
        if not self.is_over and (effect := self._make(MOVES[name].make, name, number)) is not None:
            self.played.append(f"{name}:{number}")
            self.tally.made[name] += 1
            self.tally.effective[name] += effect

    def _make(self, make, name, number):
        model = self.model
        model.chance = random.Random(f"{self.seed} {number}")
        model.log.append(f"{name}:{number}")
        try:
            if (effect := make(model)) is None:
                model.log.pop()
            else:
                model.check()
        except Exception:
            model.fault("a crash", traceback.format_exc(limit=-8))
            self._crashed, effect = True, False
        return effect

    def report(self):
        shape, moves = self.model.shape, ",".join(self.played)
        return "\n".join(
            [
                f"World {shape}, seed {self.seed}:",
                *self.model.log,
                *(f"FAULT in {shape}: {fault}" for fault in self.model.faults.values()),
                "To replay it, with any moves left out:",
                f'make model ARGS="--world {shape} --model-seed {self.seed} --play {moves}"',
            ]
        )
