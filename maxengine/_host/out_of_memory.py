"""Says how much memory a computation needs when that runs out, and what to do about it."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import psutil

from maxengine._numerics.norm import PyTree

_FOR_A_SMALLER_STEP = (
    "Raise num_microbatches, or use fewer or shorter rows.",
    "Compute layers again: load(remat=True), or nnx.remat in a model of your own. With "
    "load(remat='offload'), their inputs move from the device's memory to the host's.",
    "Train adapters on a quantised base: load(lora=LoRA(rank=16), quantize='nf4').",
    "Split the state over more devices: load(mesh=...), or an engine's strategy='fsdp'.",
)
_WHOLE_CARD = (
    "JAX takes only 75% of a GPU's memory by default. Set the environment variable "
    "XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 before the program starts."
)
_FRACTIONS = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"


class Need(NamedTuple):
    """The memory that something takes.

    Attributes:
      device: The bytes on each device, if they are known.
      host: The bytes in this host's memory. They include the devices', if those are CPUs.
    """

    subject: str = "The step"
    device: int | None = None
    host: int = 0
    remedies: tuple[str, ...] = _FOR_A_SMALLER_STEP

    @classmethod
    def of_step(cls, compiled: jax.stages.Compiled, sharding: jax.sharding.Sharding) -> Self:
        """Reads it from a program that runs on the devices of `sharding`."""
        stats: PyTree = compiled.memory_analysis()
        if stats is None:
            return cls()
        device = stats.argument_size_in_bytes + stats.temp_size_in_bytes
        device += stats.output_size_in_bytes - stats.alias_size_in_bytes
        local: PyTree = sharding.addressable_devices
        host = stats.host_temp_size_in_bytes + stats.host_argument_size_in_bytes
        host += device if next(iter(local)).platform == "cpu" else 0
        return cls(device=device, host=host * len(local))

    def check_host(self) -> None:
        """Raises if it cannot fit. The system would otherwise kill the process without a word."""
        if self.host > 2**30 and self.host > (total := host_memory()):
            raise MemoryError(f"This machine has {_gib(total)} of memory. {self.describe()}")

    def describe(self) -> str:
        sizes = [f"{_gib(self.device)} on each device"] if self.device else []
        sizes += [f"{_gib(self.host)} of the host's memory"] if self.host else []
        has_a_share = jax.default_backend() == "gpu" and not any(map(os.environ.get, _FRACTIONS))
        remedies = [*[_WHOLE_CARD] * has_a_share, *self.remedies]
        steps = "".join(f"\n  {number}. {text}" for number, text in enumerate(remedies, 1))
        needs = " and ".join(sizes) or "more memory than there is"
        return f"{self.subject} needs {needs}. Try these, in order:{steps}"

    def explain(self, error: BaseException) -> None:
        """Adds the sizes and the remedies to an error, if it says that memory ran out."""
        if "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower():
            error.add_note(self.describe())


@contextlib.contextmanager
def explained(need: Need) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        need.explain(error)
        raise


def host_memory() -> int:
    return psutil.virtual_memory().total + psutil.swap_memory().total


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
