"""What a request may say. Anything else is refused before it reaches the catalog."""

from typing import Annotated

from pydantic import BaseModel, Field

from shotrelay.catalog import Filter
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Status

Text = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=12_000)]
Number = Annotated[int, Field(ge=-1, lt=2**63)]
Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2})*$")]
"""A key, which need not be text."""


class ProblemChoice(BaseModel):
    source: Text | None = None
    status: Status | None = None
    containing: Text | None = None
    handle: Text | None = None

    def among(self, sources: list[str]) -> Filter:
        handles = None if self.handle is None else [self.handle]
        return problems.matching(
            sources, handles=handles, status=self.status, containing=self.containing
        )
