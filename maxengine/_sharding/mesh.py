"""Where a step runs: the mesh, the batch's layout on it, and its axis types."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from maxengine._numerics.metrics import is_reduction
from maxengine._numerics.norm import PyTree
from maxengine._sharding.axes import Axes, axes_of, shards_along
from maxengine._state.batch import Batch

Result = TypeVar("Result")
STRATEGIES = ("ddp", "zero1", "fsdp")


def with_auto_axes(mesh: Mesh) -> Mesh:
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.shape))


def restrict(spec: PartitionSpec, axes: Collection[str]) -> PartitionSpec:
    """Returns `spec` with only the given mesh axes."""
    return PartitionSpec(*(tuple(a for a in axes_of([e]) if a in axes) or None for e in spec))


@dataclasses.dataclass(frozen=True)
class Placement:
    """An engine's mesh options. Without a mesh, every method leaves its input as it is.

    Attributes:
      chosen: The layouts that the model came with, by name. A traced or abstract array on Auto
        axes does not show its layout, so it is remembered here.
      repeated: The frozen leaves that share an array with an earlier leaf. Abstract arrays do not
        show that either.
    """

    mesh: Mesh  # Or None. Code that needs a mesh has checked for one.
    batch_spec: PartitionSpec
    strategy: str
    chosen: tuple[tuple[str, PartitionSpec], ...] = ()
    repeated: tuple[str, ...] = ()

    @classmethod
    def create(
        cls, mesh: Mesh | None, batch_spec: PartitionSpec | None, strategy: str
    ) -> "Placement":
        if strategy not in STRATEGIES:
            raise ValueError(f"strategy={strategy!r} is unknown. Pass one of {STRATEGIES}.")
        if mesh is None:
            with jax.core.eval_context():  # get_mesh refuses to run under a transform.
                mesh = jax.sharding.get_mesh()
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh is a {type(mesh).__name__}. Make one with jax.make_mesh.")
        if mesh.empty:
            if strategy != "ddp" or batch_spec is not None:
                option = "batch_spec" if strategy == "ddp" else f"strategy={strategy!r}"
                raise ValueError(f"{option} needs a mesh. Pass mesh=, or call jax.set_mesh first.")
            return cls.none()
        batch_spec = PartitionSpec(Axes.of(mesh).rows) if batch_spec is None else batch_spec
        if not isinstance(batch_spec, PartitionSpec):
            raise TypeError(
                f"batch_spec={batch_spec!r} is not a PartitionSpec. "
                f"Pass one such as jax.P({mesh.axis_names[0]!r})."
            )
        placement = cls(mesh, batch_spec, strategy)
        placement.check_axes("batch_spec", batch_spec)
        if strategy != "ddp" and not placement.axes.fsdp:
            raise ValueError(
                f"strategy={strategy!r} shards over the axes that split the rows, and "
                f"batch_spec={batch_spec} has none. Name one first in batch_spec, or use 'ddp'."
            )
        return placement

    @classmethod
    def none(cls) -> "Placement":
        return cls(None, PartitionSpec(), "ddp")  # type: ignore[arg-type]

    def check_axes(self, owner: str, spec: PartitionSpec) -> None:
        axes = axes_of(spec)
        for axis in axes:
            if axis not in self.mesh.axis_names:
                raise ValueError(
                    f"{owner} names the axis {axis!r}, but the mesh has {self.mesh.axis_names}. "
                    "Use one of those, or add the axis to the mesh."
                )
            if axes.count(axis) > 1:
                raise ValueError(f"{owner} names the axis {axis!r} twice. Use it once.")

    @functools.cached_property
    def axes(self) -> Axes:
        return Axes.of(self.mesh, self.batch_spec)

    @functools.cached_property
    def row_shards(self) -> int:
        return shards_along(self.axes.rows, self.mesh)

    @functools.cached_property
    def spans_processes(self) -> bool:
        return self.mesh is not None and jax.process_count() > 1 and self.mesh.is_multi_process

    @functools.cached_property
    def data_shard(self) -> tuple[int, int]:
        """Which part of the data this process loads, and how many parts there are."""
        if not self.spans_processes:
            return 0, 1
        processes = np.vectorize(lambda device: device.process_index)(self.mesh.devices)
        axes = [self.mesh.axis_names.index(axis) for axis in self.axes.rows]
        return data_shards(processes, axes)[jax.process_index()]

    @functools.cached_property
    def recorded(self) -> dict[str, PartitionSpec]:
        return dict(self.chosen)

    @functools.cached_property
    def _auto_mesh(self) -> Mesh:
        return with_auto_axes(self.mesh)

    def spec_of_field(self, x: PyTree) -> PartitionSpec:
        """Returns `batch_spec` cut to the rank of a batch's field."""
        return PartitionSpec(*tuple(self.batch_spec)[: getattr(x, "ndim", 0)])

    def spec_of_input(self, x: PyTree) -> PartitionSpec:
        """Like `spec_of_field`, but rows that the mesh does not divide are replicated."""
        spec = self.spec_of_field(x)
        return PartitionSpec(None, *spec[1:]) if spec and x.shape[0] % self.row_shards else spec

    def specs_of_outputs(self, tree: PyTree) -> PyTree:
        """Scalars and reductions are replicated, and per-row results stay with their rows."""

        def spec(x: PyTree) -> PyTree:
            if is_reduction(x):
                return jax.tree.map(lambda _: PartitionSpec(), x)
            return PartitionSpec(*self.spec_of_input(x)[:1])

        return jax.tree.map(spec, tree, is_leaf=is_reduction)

    def check_batch(self, batch: Batch, ragged: bool = False) -> None:
        """Raises unless the mesh divides every field. Host arrays hold this process's rows."""
        for index, (x, shape) in enumerate(zip(batch.leaves, batch.shapes, strict=True)):
            for dim, (length, entry) in enumerate(zip(shape, self.batch_spec, strict=False)):
                shards = shards_along(axes_of([entry]), self.mesh)
                parts = 1 if dim or is_global(x) else self.data_shard[1]
                if length % (shards := shards // parts) and not (ragged and not dim and parts == 1):
                    unit = f"entries on axis {dim}" if dim else "rows"
                    raise ValueError(
                        f"{batch.name(index)} has {length} {unit}, which the mesh's {shards} "
                        f"shards along {entry!r} do not divide. Pad it to "
                        f"{length + -length % shards} and mask the padding, drop the remainder, "
                        "or name fewer axes in batch_spec."
                    )

    def context(self) -> contextlib.AbstractContextManager[object]:
        """Sets this mesh whatever the caller has set, since each context compiles separately."""
        if self.mesh is None and jax.sharding.get_abstract_mesh().empty:
            return contextlib.nullcontext()
        return jax.set_mesh(self.mesh)

    def pin(self, tree: PyTree, specs: PyTree) -> PyTree:
        """Fixes the layout of `tree`, inside `on_auto_axes`."""
        if self.mesh is None:
            return tree
        shardings = jax.tree.map(lambda spec: NamedSharding(self._auto_mesh, spec), specs)
        return jax.lax.with_sharding_constraint(tree, shardings)

    @contextlib.contextmanager
    def on_auto_axes(self, inputs: PyTree) -> Iterator[PyTree]:
        """Makes every axis Auto, and yields `inputs` on them. `hand_back` undoes that.

        Stock layers and most optimizers do not say how to shard their results, as Explicit axes
        require.
        """
        if self.mesh is None:
            yield inputs
            return
        with (
            jax.sharding.use_abstract_mesh(auto := self._auto_mesh.abstract_mesh),
            self.axes.in_use(),
        ):
            anywhere = NamedSharding(auto, PartitionSpec())
            yield jax.reshard(inputs, anywhere) if self.mesh.explicit_axes else inputs

    def hand_back(self, outputs: PyTree, specs: PyTree) -> PyTree:
        """Returns what was computed on Auto axes, laid out on the user's own mesh."""
        if self.mesh is None:
            return outputs
        with jax.sharding.use_abstract_mesh(self._auto_mesh.abstract_mesh):
            outputs = self.pin(outputs, specs)
        if not (explicit := self.mesh.explicit_axes):
            return outputs
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jax.reshard(outputs, jax.tree.map(lambda s: restrict(s, explicit), specs))

    def with_explicit_fallback(
        self, fn: Callable[..., Result], specs_of: Callable[..., PyTree]
    ) -> Callable[..., Result]:
        """Makes the user's code run on Auto axes, or failing that on the mesh's own.

        A model written for Explicit axes names them in `out_sharding=`, which Auto rejects.
        """
        if self.mesh is None or not (explicit := self.mesh.explicit_axes):
            return fn

        def call(*args: PyTree) -> Result:
            try:
                return fn(*args)
            except Exception as error:
                on_auto = error
            specs = jax.tree.map(lambda spec: restrict(spec, explicit), specs_of(*args))
            try:
                return jax.sharding.explicit_axes(fn, axes=explicit, in_sharding=specs)(*args)
            except Exception:
                if "Auto" in str(on_auto):
                    raise
            raise on_auto  # An ordinary bug, which Explicit axes may only have obscured.

        return call


def is_global(x: PyTree) -> bool:
    """Returns whether `x` stands for the whole array, rather than for this process's part."""
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return True
    return isinstance(x, jax.Array) and not x.is_fully_addressable


def data_shards(processes: np.ndarray, row_axes: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Returns, for each process, which part of the data it loads and how many parts there are.

    Args:
      processes: The process of each device, in the shape of the mesh.
      row_axes: The axes of the mesh that split the rows, outermost first.
    """
    by_rows = np.moveaxis(processes, row_axes, range(len(row_axes)))
    by_rows = by_rows.reshape(int(np.prod(by_rows.shape[: len(row_axes)])), -1)
    held = {int(p): tuple(np.flatnonzero((by_rows == p).any(axis=1))) for p in np.unique(processes)}
    parts = sorted(set(held.values()))
    if len(set(map(len, parts))) > 1 or sum(map(len, parts)) != len(by_rows):
        raise ValueError(
            "On this mesh the processes hold unequal or overlapping sets of rows, so the data "
            "cannot be split among them. Reorder the mesh's devices, or pass global jax.Arrays."
        )
    return {process: (parts.index(shards), len(parts)) for process, shards in held.items()}
