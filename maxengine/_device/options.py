"""The options that are fixed when an engine is built, because they shape its state."""

import dataclasses

from maxengine._numerics.checks import flag, real_number


@dataclasses.dataclass(frozen=True)
class FixedOptions:
    """`Engine` documents the fields. It keeps them here, since subclasses own such names on it."""

    check_updates: bool = False
    average_weights: float | None = None
    stochastic_rounding: bool = False
    loss_scaling: bool = False
    reduce_once: bool = False
    offload_optimizer: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "average_weights":
                flag(name, value)
            elif value is not None:
                vars(self)[name] = real_number(name, value, below=1)
