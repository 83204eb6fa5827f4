"""What a model can find out, while it is traced, about the devices that it will run on."""

import jax
import psutil
from jax import Array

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
    stats = (device := local_device()) and device.memory_stats()
    limit = stats.get("bytes_limit", _ASSUMED_MEMORY) if stats else _ASSUMED_MEMORY
    return limit >> 30 << 30  # Hosts must choose alike, and their cards may differ by a few MiB.


def row_axis() -> str | None:
    """Returns the axis of the current mesh that splits a batch's rows, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    axis = mesh.axis_names[0] if mesh.axis_names else None
    return axis if axis in mesh.auto_axes and axis != "model" else None


def shards_along(axis: str | None) -> int:
    return jax.sharding.get_abstract_mesh().shape.get(axis, 1)


def rows_per_device(rows: int) -> int:
    shards = shards_along(row_axis())
    return rows if rows % shards else rows // shards


def by_rows(x: Array) -> Array:
    """On a mesh, keeps `x` split by rows. XLA may otherwise gather them, and not the weights."""
    if (axis := row_axis()) is None or len(x) % shards_along(axis):
        return x
    return jax.lax.with_sharding_constraint(x, jax.P(axis, *[jax.P.UNCONSTRAINED] * (x.ndim - 1)))


def gathered(x: Array, kept: int) -> Array:
    """On a mesh, joins the parts of `x`, except that "model" may split its axis `kept`."""
    if row_axis() is None:
        return x
    is_split = "model" in jax.sharding.get_abstract_mesh().auto_axes
    is_split = is_split and x.shape[kept] % shards_along("model") == 0
    return jax.lax.with_sharding_constraint(x, jax.P(*[None] * kept, "model" if is_split else None))
