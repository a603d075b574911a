"""One thin operator for each step. The work itself is in `shotrelay.steps`."""

from shotrelay.operators.approval import ApprovePlanOperator
from shotrelay.operators.audit import (
    ApproveAuditOperator,
    AuditOperator,
    ConcludeAuditOperator,
    RepairOperator,
)
from shotrelay.operators.backfill import BackfillPlanOperator, BackfillScanOperator
from shotrelay.operators.backup import BackupOperator
from shotrelay.operators.defaults import TASK_DEFAULTS
from shotrelay.operators.delivery import (
    PackVolumeOperator,
    PublishOperator,
    ReleaseOperator,
    S5cmdStageOperator,
    TransferOperator,
)
from shotrelay.operators.drafts import SendAheadOperator
from shotrelay.operators.live import DeadlineOperator, LivePlanOperator
from shotrelay.operators.monitoring import SummaryOperator, SurveyOperator
from shotrelay.operators.planning import DeliverOperator, PlanOperator, ReportOperator, ScanOperator
from shotrelay.operators.upkeep import (
    ApproveUpkeepOperator,
    EvictOperator,
    FinishMoveOperator,
    MovePlanOperator,
    PruneOperator,
    RestorePlanOperator,
)

__all__ = [
    "TASK_DEFAULTS",
    "ApproveAuditOperator",
    "ApprovePlanOperator",
    "ApproveUpkeepOperator",
    "AuditOperator",
    "BackfillPlanOperator",
    "BackfillScanOperator",
    "BackupOperator",
    "ConcludeAuditOperator",
    "DeadlineOperator",
    "DeliverOperator",
    "EvictOperator",
    "FinishMoveOperator",
    "LivePlanOperator",
    "MovePlanOperator",
    "PackVolumeOperator",
    "PlanOperator",
    "PruneOperator",
    "PublishOperator",
    "ReleaseOperator",
    "RepairOperator",
    "ReportOperator",
    "RestorePlanOperator",
    "S5cmdStageOperator",
    "ScanOperator",
    "SendAheadOperator",
    "SummaryOperator",
    "SurveyOperator",
    "TransferOperator",
]
