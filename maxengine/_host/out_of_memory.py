"""Says how much memory a computation needs when that runs out, and what to do about it."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import psutil

from maxengine._numerics.norm import PyTree

_SMALLER_BATCH = "Raise num_microbatches, or use fewer or shorter rows."
_ADAPTERS = "Train adapters on a quantised base: load(lora=LoRA(rank=16), quantize='nf4')."
_MORE_DEVICES = "Split the state over more devices: load(mesh=...), or an engine's strategy='fsdp'."
_REMAT = "Compute layers again: load(remat=True), or nnx.remat in a model of your own."
_OFFLOAD = "Keep the layers' inputs in the host's memory: load(remat='offload')."
_NO_OFFLOAD = "Offload less: load(remat=True), and no offload_optimizer."
_WHOLE_CARD = (
    "JAX takes only 75% of a GPU's memory by default. Set the environment variable "
    "XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 before the program starts."
)
_SPARE = 2**28  # For the next batch, and for gaps between the arrays.
_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
FRACTIONS = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"


class Need(NamedTuple):
    """The memory that something takes.

    Attributes:
      device: The bytes on each device, if they are known.
      host: The bytes in this host's memory. They include the devices', if those are CPUs.
      remedies, host_remedies: What to try if the devices' memory runs out, or the host's.
    """

    subject: str = "The step"
    device: int | None = None
    host: int = 0
    remedies: tuple[str, ...] = _SMALLER_BATCH, _REMAT, _OFFLOAD, _ADAPTERS, _MORE_DEVICES
    host_remedies: tuple[str, ...] = _SMALLER_BATCH, _NO_OFFLOAD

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
        if (platform := next(iter(local)).platform) != "cpu":
            check_pinned(host, platform)
            return cls(device=device, host=host * len(local))
        remedies = _SMALLER_BATCH, _REMAT, _ADAPTERS
        return cls("The step", device, (host + device) * len(local), remedies, remedies)

    def check_host(self) -> None:
        """Raises if it cannot fit. The system would otherwise kill the process without a word."""
        if self.host > 2**30 and self.host > (total := host_memory()):
            advice = self._with_sizes(self.host_remedies)
            raise MemoryError(f"This machine has {_gib(total)} of memory. {advice}")

    def describe(self) -> str:
        has_a_share = jax.default_backend() == "gpu" and not any(map(os.environ.get, FRACTIONS))
        return self._with_sizes((*[_WHOLE_CARD] * has_a_share, *self.remedies))

    def _with_sizes(self, remedies: tuple[str, ...]) -> str:
        sizes = [f"{_gib(self.device)} on each device"] if self.device else []
        sizes += [f"{_gib(self.host)} of the host's memory"] if self.host else []
        steps = "".join(f"\n  {number}. {text}" for number, text in enumerate(remedies, 1))
        needs = " and ".join(sizes) or "more memory than there is"
        return f"{self.subject} needs {needs}. Try these, in order:{steps}"

    def explain(self, error: BaseException) -> None:
        """Adds the sizes and the remedies to an error, if it says that memory ran out."""
        if ran_out(error):
            error.add_note(self.describe())


def ran_out(error: BaseException) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def card_memory(card: jax.Device | None) -> int | None:
    """Returns the bytes that JAX may use of an accelerator, if it is here to be asked."""
    limit = _statistics(card).get("bytes_limit")
    return limit and limit >> 30 << 30  # Hosts must choose alike, and may differ by a few MiB.


def _statistics(card: jax.Device | None) -> dict[str, int]:
    is_here = card is not None and card.platform != "cpu" and card in jax.local_devices()
    return (card.memory_stats() if card and is_here else None) or {}


def fits(compiled: jax.stages.Compiled, sharding: jax.sharding.Sharding, state: int) -> bool:
    """Returns False if a program is known to need more than a device of `sharding` has left.

    Args:
      state: The bytes of the engine's state. XLA counts a base twice if a reference shares it.
    """
    stats: PyTree = compiled.memory_analysis()
    card = next(iter(sharding.addressable_devices or sharding.device_set))
    if stats is None or (limit := card_memory(card)) is None:
        return True
    held = min(stats.argument_size_in_bytes, state)
    if sharding.is_fully_addressable:  # Another model may be there too. Hosts could disagree on it.
        held = max(held, _statistics(card).get("bytes_in_use", 0))
    added = stats.temp_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return held + added <= limit - _SPARE


def check_pinned(size: int, platform: str) -> None:
    """Raises if a device would offload more bytes than XLA lets a GPU pin in the host's memory."""
    if platform == "gpu" and size > (limit := int(os.environ.get(_PINNED_LIMIT) or 64) * 2**30):
        raise MemoryError(
            f"Each GPU would offload {_gib(size)}, and XLA allows it {_gib(limit)}. Set "
            f"{_PINNED_LIMIT}={size // 2**30 + 8} before the program starts, or offload less."
        )


OF_AN_OPTIMIZER = Need("The optimizer's state", remedies=(_ADAPTERS, _MORE_DEVICES))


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
