"""One thin operator for each step. The work itself is in `shotrelay.steps`."""

from shotrelay.operators.approval import ApprovePlanOperator
from shotrelay.operators.audit import (
    ApproveAuditOperator,
    AuditOperator,
    ConcludeAuditOperator,
    RepairOperator,
)
from shotrelay.operators.backfill import BackfillPlanOperator, BackfillScanOperator
from shotrelay.operators.delivery import (
    PackVolumeOperator,
    PublishOperator,
    ReleaseOperator,
    S5cmdStageOperator,
    TransferOperator,
)
from shotrelay.operators.live import DeadlineOperator, LivePlanOperator
from shotrelay.operators.planning import DeliverOperator, PlanOperator, ReportOperator, ScanOperator

__all__ = [
    "ApproveAuditOperator",
    "ApprovePlanOperator",
    "AuditOperator",
    "BackfillPlanOperator",
    "BackfillScanOperator",
    "ConcludeAuditOperator",
    "DeadlineOperator",
    "DeliverOperator",
    "LivePlanOperator",
    "PackVolumeOperator",
    "PlanOperator",
    "PublishOperator",
    "ReleaseOperator",
    "RepairOperator",
    "ReportOperator",
    "S5cmdStageOperator",
    "ScanOperator",
    "TransferOperator",
]
