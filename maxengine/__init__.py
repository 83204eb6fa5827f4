"""A guarded, fast training step for Flax NNX."""

from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.models import restore_model
from maxengine._checkpoint.saving import restore, save
from maxengine._diagnosis.diagnosis import Diagnosis
from maxengine._engine import Engine
from maxengine._fit.minibatches import minibatches
from maxengine._fit.plan import Checkpoints
from maxengine._history.history import History
from maxengine._history.record import Event
from maxengine._host.reporting import TrainingStalled
from maxengine._numerics.metrics import EvalMetrics, Max, Mean, SkipReason, StepMetrics, Sum
from maxengine._numerics.norm import global_norm
from maxengine._numerics.spikes import SpikeRule
from maxengine._numerics.transforms import clip_by_grad_norm, skip_step_on_spikes

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "Diagnosis",
    "Engine",
    "EvalMetrics",
    "Event",
    "History",
    "Max",
    "Mean",
    "SkipReason",
    "SpikeRule",
    "StepMetrics",
    "Sum",
    "TrainingStalled",
    "clip_by_grad_norm",
    "global_norm",
    "minibatches",
    "restore",
    "restore_model",
    "save",
    "skip_step_on_spikes",
]
