"""A guarded, fast training step for Flax NNX."""

from maxengine._engine import Engine
from maxengine._history import History
from maxengine._metrics import EvalMetrics, Mean, SkipReason, StepMetrics
from maxengine._norm import global_norm
from maxengine._reporting import TrainingStalled
from maxengine._restoring import restore_model
from maxengine._resume import Checkpoints
from maxengine._spikes import SpikeRule
from maxengine._store import CheckpointError
from maxengine._transforms import clip_by_grad_norm, skip_step_on_spikes

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "Engine",
    "EvalMetrics",
    "History",
    "Mean",
    "SkipReason",
    "SpikeRule",
    "StepMetrics",
    "TrainingStalled",
    "clip_by_grad_norm",
    "global_norm",
    "restore_model",
    "skip_step_on_spikes",
]
