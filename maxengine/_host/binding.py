"""Keeps compiled programs in step with a live engine, and decides what may be donated."""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

import jax
from flax import nnx

from maxengine._device.graph import EngineLike, Graph, Path, Role, Values, form, read
from maxengine._device.layout import own_spec
from maxengine._device.plan import Plan
from maxengine._host.arrays import Placer, duplicate, shardings_of
from maxengine._host.program import Program
from maxengine._host.watch import Watch, changed_setting, same_objects

_get = nnx.Variable.get_raw_value
_KEPT_VARIANTS = 4  # Enough to switch between train and eval mode without compiling again.


@dataclasses.dataclass
class Variant:
    """The programs for one structure of an engine, and what they were compiled for."""

    bound: list[nnx.Variable]
    settings: dict[Path, Any]
    key: tuple[Any, ...]
    programs: dict[Any, Program] = dataclasses.field(default_factory=dict)


class Binding:
    """An engine's state, flattened and placed. It is valid until an attribute changes.

    Attributes:
      bound: The Variables that a step donates and replaces.
      inputs: The placed values of all other leaves.
      settled: Whether nothing has been assigned since the last donating step.
      recompiled_for: Why new programs are needed where older ones exist, or None.
    """

    def __init__(self, engine: EngineLike, variants: list[Variant]) -> None:
        graph = Graph.of(engine)
        self.plan = plan = Plan(graph)
        self.leaves, self.shardings = graph.leaves, shardings_of(plan, graph)
        placer = Placer()
        placed = {name: self._place(placer, name) for name in self.leaves}
        self._forms = {name: form(value) for name, value in placed.items()}
        self.device = jax.tree.leaves(self.shardings)[0]  # The one device, if there is no mesh.
        self.abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(placed))

        donated = plan.named(Role.TRAINABLE, Role.OPTIMIZER, Role.SKIP)
        self.bound = {name: self.leaves[name] for name in donated}
        self.inputs = {name: x for name, x in placed.items() if name not in self.bound}
        others = {
            n: self.leaves[n] for n in self.inputs if isinstance(self.leaves[n], nnx.Variable)
        }
        self._names = [*self.bound, *others]
        self._variables = [*self.bound.values(), *others.values()]
        self._seen = list(map(_get, self._variables))
        self.watch = Watch(graph, plan.roles)
        self.settled = False
        self.recompiled_for: str | None = None
        self.programs = self._select(variants).programs

    def _place(self, placer: Placer, name: str) -> Any:
        frozen = self.plan.roles[name] is Role.FROZEN
        return placer(name, self.leaves[name], self.shardings[name], frozen=frozen)

    def _select(self, variants: list[Variant]) -> Variant:
        """Finds or adds this structure's variant, and moves it to the end of `variants`."""
        key = self._forms, self.shardings, self.plan.roles, self.plan.graphdef
        new = Variant(list(self.bound.values()), self.watch.settings, key)
        usable = [old for old in variants if same_objects(old.bound, new.bound)]
        for index, old in enumerate(usable):
            if changed_setting(old.settings, new.settings) is None and old.key == key:
                new = usable.pop(index)
                break
        else:
            if variants:
                name = changed_setting(variants[-1].settings, new.settings)
                self.recompiled_for = f"engine.{name}" if name else "the engine's structure"
        variants[:] = [*usable, new][-_KEPT_VARIANTS:]
        return new

    def refresh(self) -> bool:
        """Takes in values assigned since the last call. Returns False if that is not enough."""
        if self.watch.changed():
            return False
        now = list(map(_get, self._variables))
        if same_objects(now, self._seen):
            return True
        placer = Placer()
        for index, (name, value) in enumerate(zip(self._names, now, strict=True)):
            if value is not self._seen[index]:
                if self.abstract or not self._fits(name, value):
                    return False
                placed = self._place(placer, name)
                self._seen[index] = _get(self._variables[index])
                if name in self.inputs:
                    self.inputs[name] = placed
                self.settled = False
        return True

    def _fits(self, name: str, value: Any) -> bool:
        if form(value) != self._forms[name]:
            return False
        placement, wanted = self.plan.placement, jax.tree.leaves(self.shardings[name])
        return placement.mesh is None or all(
            own_spec(placement, x) is None or x.sharding.is_equivalent_to(sharding, x.ndim)
            for x, sharding in zip(jax.tree.leaves(value), wanted, strict=True)
        )

    def commit(self, changes: Values) -> list[Any]:
        """Stores the inputs that a program changed. Returns the values of the bound Variables."""
        for name, value in changes.items():
            self.leaves[name].set_raw_value(value)
            self.inputs[name] = value
        self._seen = list(map(_get, self._variables))
        return self._seen[: len(self.bound)]

    def forget_values(self) -> None:
        self._seen = [None] * len(self._seen)

    def values(self) -> Values:
        """Returns the placed value of every leaf."""
        return {n: self.inputs[n] if n in self.inputs else read(x) for n, x in self.leaves.items()}


class Ownership:
    """The arrays that an engine made itself, which are the only ones that it may delete."""

    _everyone: ClassVar[weakref.WeakSet["Ownership"]] = weakref.WeakSet()

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self._everyone.add(self)

    @classmethod
    def of_any_engine(cls) -> set[int]:
        """Returns the id of every array that some engine is going to donate."""
        return _ids(owner.arrays for owner in list(cls._everyone))

    def claim(self, binding: Binding, batch_leaves: list[Any]) -> None:
        """Copies each bound array that came from the user, or that is also used elsewhere."""
        lent = {id(x) for x in batch_leaves if isinstance(x, jax.Array)}
        if binding.settled and (not lent or lent.isdisjoint(map(id, self.arrays))):
            return
        others = [read(binding.leaves[name]) for name in binding.inputs]
        mine = _ids(self.arrays) - lent - _ids(others)

        def own(x: Any) -> Any:
            if id(x) not in mine:
                return duplicate(x)
            mine.remove(id(x))  # A second Variable that holds this array gets a copy.
            return x

        binding.forget_values()  # So that each original can be freed as soon as it is copied.
        for variable in binding.bound.values():
            variable.set_raw_value(jax.tree.map(own, _get(variable)))
        self.arrays = binding.commit({})


def _ids(trees: Iterable[Any]) -> set[int]:
    return set(map(id, jax.tree.leaves(list(trees))))
