"""The function of each step that `Replica.steps_left` can name."""

from shotrelay.catalog.models import Step
from shotrelay.steps.deliver.lease import ReplicaStep
from shotrelay.steps.deliver.pack import pack
from shotrelay.steps.deliver.publish import publish
from shotrelay.steps.deliver.stage import stage
from shotrelay.steps.deliver.transfer import transfer

STEPS: dict[Step, ReplicaStep] = {
    Step.STAGE: stage,
    Step.PACK: pack,
    Step.TRANSFER: transfer,
    Step.PUBLISH: publish,
}
