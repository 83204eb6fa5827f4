"""A guarded, fast training step for Flax NNX."""

from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.models import restore_model
from maxengine._diagnosis.diagnosis import Diagnosis
from maxengine._engine import Engine
from maxengine._host.reporting import TrainingStalled
from maxengine._loop.history import History
from maxengine._loop.minibatches import minibatches
from maxengine._loop.plan import Checkpoints
from maxengine._loop.record import Event
from maxengine._nests import restore, save
from maxengine._numerics.metrics import EvalMetrics, Mean, SkipReason, StepMetrics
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
    "Mean",
    "SkipReason",
    "SpikeRule",
    "StepMetrics",
    "TrainingStalled",
    "clip_by_grad_norm",
    "global_norm",
    "minibatches",
    "restore",
    "restore_model",
    "save",
    "skip_step_on_spikes",
]
