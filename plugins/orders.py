"""A backfill, eviction, move, prune or restore as a person fills it in, and as a run's conf."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from shotrelay import text
from shotrelay.catalog.plan import rules
from shotrelay.config.units import parse_age, parse_selection, parsed
from shotrelay.domain.layouts import LAYOUTS
from shotrelay.domain.selection import Selection
from shotrelay.errors import UsageError
from shotrelay.plugins.airflow_state import Run
from shotrelay.plugins.inputs import Text
from shotrelay.plugins.part import Part

Kind = Literal["backfill", "evict", "move", "prune", "restore"]
Priority = Annotated[int, Field(ge=0, lt=rules.NIGHTLY_PRIORITY)]
_SELECTING = ("campaigns", "shots", "diagnostics", "keys")


class Order(BaseModel):
    kind: Kind = "backfill"
    source: Text
    site: Text = ""
    """The site that has the copies."""
    to: list[Text] = []
    campaign: list[Text] = []
    """Those that are ticked. `campaigns` has those that are typed."""
    campaigns: Text = ""
    shots: Text = ""
    diagnostics: Text = ""
    keys: Text = ""
    priority: Priority = rules.USUAL_PRIORITY
    min_copies: Annotated[int, Field(ge=0, le=100)] = 2
    older_than: Text = "1y"

    @classmethod
    def of(cls, run: Run) -> "Order":
        """A run from Airflow's own form may have any conf, and then gives an empty order."""
        given = {name: value for name, value in run.conf.items() if value is not None}
        to = given.get("to", [])
        given |= {"site": given.get("from") or given.get("site", ""), "kind": run.kind}
        given |= {"to": [to] if isinstance(to, str) else to, "source": run.source}
        try:
            return cls.model_validate(given | {n: str(given.get(n, "")) for n in _SELECTING})
        except ValidationError:
            return cls.model_validate({"kind": run.kind, "source": run.source})

    @property
    def query(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)

    def _typed(self) -> list[str | None]:
        campaigns = ", ".join(filter(None, [*self.campaign, self.campaigns.strip()]))
        return [one.strip() or None for one in (campaigns, self.shots, self.diagnostics, self.keys)]

    def __str__(self) -> str:
        """Its selection as it was typed, which may be wrong."""
        parts = zip(_SELECTING, self._typed(), strict=True)
        return "; ".join(f"{name} {typed}" for name, typed in parts if typed) or "everything"

    def selection(self, part: Part) -> Selection:
        campaigns, shots, diagnostics, keys = self._typed()
        layout = LAYOUTS.get(part.sources[self.source].layout)
        return parse_selection(campaigns, shots, diagnostics, keys, layout)

    def conf(self, part: Part) -> dict[str, Any]:
        """It raises for what the page can check, so that a mistake shows in the form."""
        stores = [site.name for site in part.stores]
        if self.kind != "backfill" and self.site not in stores:
            raise UsageError(f"site: choose the store that has the copies: {', '.join(stores)}")
        if self.kind == "prune":
            parsed("superseded for", parse_age, self.older_than)
            return {"site": self.site, "older_than": self.older_than}
        self._check(part, self.selection(part))
        chosen: dict[str, Any] = dict(zip(_SELECTING, self._typed(), strict=True))
        if self.kind == "evict":
            return chosen | {"site": self.site, "min_copies": self.min_copies}
        if self.kind == "restore":
            return chosen | {"from": self.site}
        if not self.to:
            raise UsageError("to: choose at least one site")
        for site in set(self.to) - set(reachable := part.destinations(self.source)):
            raise UsageError(f"to: {text.printable(site)} is none of {', '.join(reachable)}")
        if self.kind == "backfill":
            return chosen | {"to": self.to, "priority": self.priority}
        if self.to != [self.to[0]] or self.site in self.to:
            raise UsageError(f"to: choose one site other than {self.site}")
        return chosen | {"from": self.site, "to": self.to[0]}

    def _check(self, part: Part, selection: Selection) -> None:
        if selection.diagnostics and not part.takes_diagnostics(self.source):
            raise UsageError(f"diagnostics: a shot of {self.source} always has all of them")
        if part.sources[self.source].layout == "lhd":
            for name in (name for name in selection.campaigns or () if not name.isdigit()):
                raise UsageError(
                    f"campaigns: {text.printable(name)} is no cycle's number or folder"
                )
