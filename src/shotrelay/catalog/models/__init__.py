"""The catalog's tables. sql/migrations must build exactly these."""

from shotrelay.catalog.models import audit, monitoring, nodes, stores, upkeep
from shotrelay.catalog.models.base import SCHEMA, Base, Evidence, Kind, State, Step, Work
from shotrelay.catalog.models.core import (
    Campaign,
    Coverage,
    EscapedPath,
    Exception_,
    Member,
    ModeChange,
    Plan,
    Replica,
    Revision,
    Rule,
    Site,
    Source,
    Timing,
    Volume,
)
from shotrelay.catalog.models.problems import Problem
from shotrelay.catalog.models.shots import Draft, DraftCopy, Restless, Shot, ShotCopy

__all__ = [
    "SCHEMA",
    "Base",
    "Campaign",
    "Coverage",
    "Draft",
    "DraftCopy",
    "EscapedPath",
    "Evidence",
    "Exception_",
    "Kind",
    "Member",
    "ModeChange",
    "Plan",
    "Problem",
    "Replica",
    "Restless",
    "Revision",
    "Rule",
    "Shot",
    "ShotCopy",
    "Site",
    "Source",
    "State",
    "Step",
    "Timing",
    "Volume",
    "Work",
    "audit",
    "monitoring",
    "nodes",
    "stores",
    "upkeep",
]
