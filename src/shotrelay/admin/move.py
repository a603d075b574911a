"""move: a plan fills one store with what another has, and an eviction then empties that one."""

from dataclasses import dataclass
from functools import cached_property

from shotrelay.admin.backfill import barring, check_destination
from shotrelay.admin.evict import Eviction
from shotrelay.catalog.history import Action
from shotrelay.catalog.models import Work
from shotrelay.catalog.plan import carried_files
from shotrelay.catalog.plan.plans import Request
from shotrelay.catalog.remove.choice import Choice
from shotrelay.errors import UsageError
from shotrelay.steps.context import Context
from shotrelay.steps.plan.plan import create, follow_configuration, plan_round
from shotrelay.steps.remove.remove import Removal, Removed


@dataclass(frozen=True)
class Move:
    ctx: Context
    source: str
    request: Request

    def __post_init__(self) -> None:
        selection, sender, receiver = self.request
        if sender == receiver:
            raise UsageError(f"to: the files are at {sender} already; name another site")
        check_destination(self.ctx.config, self.source, receiver, selection)

    def __str__(self) -> str:
        selection, sender, receiver = self.request
        return f"{selection} of {self.source} from {sender} to {receiver}"

    @cached_property
    def _eviction(self) -> Eviction:
        return Eviction(self.ctx, self.source, self.request.sender, self.request.selection)

    def _removal(self, witnesses: list[str], reasons: list[str]) -> Removal:
        barred = barring(self.ctx.config, self.source, self.request.receiver)
        return self._eviction.removal(witnesses, reasons, barred)

    def preview(self) -> Removed:
        """What would leave the sender if all of it arrives."""
        return self._removal([], []).preview()

    def plan(self) -> int:
        """Returns the id of the plan that fills the receiver."""
        follow_configuration(self.ctx)
        with self.ctx.catalog.transaction() as db:
            plan_id = create(self.ctx, db, self.source, Work.MOVE, None, True, self.request)
        plan_round(self.ctx, plan_id)
        return plan_id

    def finish(self, most_files: int | None = None) -> Removed:
        receiver = self.request.receiver
        reason = f"{receiver} has no good copy of it: solve its problem, and move again"

        def hand_over(choice: Choice) -> None:
            carried_files.hand_over_rules(choice.db, self.source, self.request)

        removal = self._removal([receiver], [reason])
        return self._eviction.finish(removal, Action.MOVE, str(self), most_files, hand_over)
