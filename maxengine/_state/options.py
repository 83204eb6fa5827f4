"""An engine's options, each checked as it is set."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from maxengine._numerics.checks import flag, real_number, whole_number
from maxengine._numerics.spikes import SpikeRule

# The other options decide which state an engine has, so they are fixed when it is built.
_OF_THE_GUARDS = "clip_norm", "skip_spikes", "max_consecutive_skips"
ASSIGNABLE = *_OF_THE_GUARDS, "num_microbatches", "grad_dtype", "donate"


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of an engine. `Engine` documents the fields."""

    clip_norm: float | None
    skip_spikes: SpikeRule | None
    max_consecutive_skips: int | None
    num_microbatches: int
    grad_dtype: DTypeLike | None
    donate: bool
    check_updates: bool
    average_weights: float | optax.Schedule | None
    stochastic_rounding: bool | None
    loss_scaling: bool | None
    reduce_once: bool
    offload_optimizer: bool

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in "donate", "check_updates", "reduce_once", "offload_optimizer":
            flag(name, fields[name])
        for name in "stochastic_rounding", "loss_scaling":
            if fields[name] is not None:
                flag(name, fields[name], ", or None to go by the dtypes")
        fields["skip_spikes"] = _spike_rule(self.skip_spikes)
        fields["num_microbatches"] = whole_number("num_microbatches", self.num_microbatches)
        if self.clip_norm is not None:
            fields["clip_norm"] = real_number("clip_norm", self.clip_norm, positive=True)
        if self.max_consecutive_skips is not None:
            limit = whole_number("max_consecutive_skips", self.max_consecutive_skips)
            fields["max_consecutive_skips"] = limit
        if self.grad_dtype is not None:
            fields["grad_dtype"] = _float_dtype(self.grad_dtype)
        if callable(self.average_weights):
            with jax.core.eval_context():  # The engine may be built under a transform.
                real_number("average_weights(0)", self.average_weights(0), below=1)
        elif self.average_weights is not None:
            decay = real_number("average_weights", self.average_weights, below=1)
            fields["average_weights"] = decay

    @property
    def may_donate(self) -> bool:
        # To find a NaN or an Inf, JAX runs the step again on the same arrays.
        return self.donate and not (jax.config.jax_debug_nans or jax.config.jax_debug_infs)  # type: ignore[attr-defined]


def _spike_rule(value: object) -> SpikeRule | None:
    if value is None or isinstance(value, SpikeRule):
        return value
    return SpikeRule() if flag("skip_spikes", value, ", or a SpikeRule") else None


def _float_dtype(value: DTypeLike) -> jnp.dtype:
    try:
        if jnp.issubdtype(value, jnp.floating):
            return jnp.dtype(value)
    except TypeError:
        pass
    raise TypeError(f"grad_dtype={value!r} is not a float dtype. Pass one such as jnp.bfloat16.")
