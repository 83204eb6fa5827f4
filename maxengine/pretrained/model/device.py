"""What a model can find out, while it is traced, about the devices that it will run on."""

import jax
import psutil
from jax import Array

from maxengine._host import out_of_memory
from maxengine._sharding.axes import Axes, shards_along

# What JAX takes by default of a card with 24 GB. It stands in for a device that cannot be asked.
_ASSUMED_MEMORY = 18 * 2**30


def local_device() -> jax.Device | None:
    """Returns one of those devices, or None if the program is only being compiled for them."""
    described = jax.sharding.get_abstract_mesh().abstract_device
    if described is None:
        default = jax.config.jax_default_device  # type: ignore[attr-defined]
        return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    candidates = jax.local_devices() + (jax.local_devices(backend="cpu") if is_cpu() else [])
    return next((x for x in candidates if x.device_kind == described.device_kind), None)


def platform() -> str:
    """Returns "cpu", "gpu" or "tpu". The default backend may be another."""
    return (jax.sharding.get_abstract_mesh().abstract_device or local_device()).platform  # type: ignore[union-attr]


def is_cpu() -> bool:
    return platform() == "cpu"


def memory() -> int:
    """Returns the bytes that one device offers. It is the same in every run, whatever is in use."""
    if is_cpu():
        return psutil.virtual_memory().total // 2
    return out_of_memory.card_memory(local_device()) or _ASSUMED_MEMORY


def rows_per_device(rows: int) -> int:
    shards = shards_along(Axes.current().rows)
    return rows if rows % shards else rows // shards


def by_rows(x: Array) -> Array:
    """On a mesh, keeps `x` split by rows. XLA may otherwise gather them, and not the weights."""
    if not (axes := Axes.current().rows) or len(x) % shards_along(axes):
        return x
    return jax.lax.with_sharding_constraint(x, jax.P(axes, *[jax.P.UNCONSTRAINED] * (x.ndim - 1)))


def gathered(x: Array, kept: int | None = None) -> Array:
    """Joins the shards of `x`, except that tensor parallelism may split its axis `kept`."""
    if not (axes := Axes.current()).fsdp:
        return x
    if kept is None:
        return jax.lax.with_sharding_constraint(x, jax.P())
    tensor = axes.tensor if x.shape[kept] % shards_along(axes.tensor) == 0 else ()
    return jax.lax.with_sharding_constraint(x, jax.P(*[None] * kept, tensor))
