"""Runs step functions on a live engine: it compiles, donates and writes back."""

import dataclasses
import weakref
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from maxengine._device import step
from maxengine._device.accumulator import Accumulator
from maxengine._device.loss import Aux
from maxengine._device.structure import Structure
from maxengine._host import program
from maxengine._host.binding import Bindable, is_in_eval_mode, structure_of
from maxengine._host.launch import Launch
from maxengine._host.outside import out_of_reach
from maxengine._host.placing import fits, place_leaves, shardings_of
from maxengine._host.reporting import Reporter
from maxengine._host.watch import IN_A_HELPER, Settings, Watch, changed_settings, same_objects
from maxengine._numerics.metrics import EvalMetrics, StepMetrics
from maxengine._numerics.norm import PyTree
from maxengine._runtime.arrays import duplicate
from maxengine._runtime.batch import Batch
from maxengine._runtime.flops import count_flops
from maxengine._runtime.graph import Graph, Path, Values, read, signature
from maxengine._runtime.jaxprs import computes_in_float16, inputs_read
from maxengine._runtime.signals import HeldInterrupts
from maxengine._runtime.state import State
from maxengine._runtime.waiting import awaiting

_KEPT_STRUCTURES = 4  # Enough to switch between train and eval mode without compiling again.
_KEPT_PROGRAMS = 16
_LOST = (
    "The engine's state was lost when a step failed on the device, or a restore half-way. "
    "Call restore() with a checkpoint, or build a new engine."
)
_IN_EVAL_MODE = (
    "The model is being trained in eval mode: dropout is off, and batch statistics stay as they "
    "are. Call model.train() first, unless that is meant."
)


@dataclasses.dataclass
class _Facts:
    """What is known of a program that has been compiled for one signature of its arguments."""

    flops: float = 0.0
    is_read: list[bool] | None = None  # Of each argument, once that has been asked.


# For each step function and way of donating: its jitted form, and its signatures so far.
Programs = dict[object, tuple[program.Jitted, dict[object, _Facts]]]


class Runner:
    """An engine's compiled programs and the arrays that they run on. Only it writes its fields.

    Attributes:
      structure, graph, shardings: The engine as `bind` last found it.
      abstract: Whether it holds shapes and no values.
      pending: What `forward_backward` has added since the last update.
      pending_aux: The aux of each of those batches.
      is_lost: Whether its arrays are gone, until a restore.
      launches: How many calls have updated the weights, or skipped.
      objective: Goes up when anything changes the loss but the trained weights and scalars.
      reporter: Reads the reports of the steps that were launched.
    """

    _all: ClassVar[weakref.WeakSet["Runner"]] = weakref.WeakSet()

    abstract: bool
    _names: list[str]  # Of the Variables: first the `_donated` ones, and then the others.
    _variables: list[nnx.Variable]
    _seen: list[PyTree]  # What each held after the last call.
    _nested: set[str]  # Those that hold a dict or a list, which can change without an assignment.
    _others: Values  # The placed value of each leaf that is not donated.

    def __init__(self) -> None:
        self.pending: Accumulator | None = None
        self.pending_aux: list[Aux] = []
        self._pending_flops = 0.0
        self.launches = self.objective = 0
        self._only_batch: Batch | None = None  # Of the pending gradients, if they have one.
        self.reporter = Reporter()
        self._carrier: nnx.Variable = nnx.Variable(None, hijax=False, ref=False)
        self._watch: Watch | None = None
        self._known: list[tuple[object, Settings, Structure, Programs]] = []  # The latest is last.
        self._owned: list[PyTree] = []  # What the engine made itself, and so may delete.
        self._buffers: Values | None = None
        self.is_lost = self._has_met_float16 = False
        self._all.add(self)
        weakref.finalize(self, self.reporter.drain)

    def bind(self, engine: Bindable) -> None:
        """Takes in whatever the user has changed or assigned since the last call."""
        self.check_alive()
        if self._watch is not None and not self._watch.changed():
            now = list(map(program.get_value, self._variables))
            if same_objects(now, self._seen) and not self._nested:
                return
            pairs = zip(self._names, now, self._seen, strict=True)
            assigned = [n for n, x, seen in pairs if x is not seen or n in self._nested]
            if not self.abstract and all(map(self._still_fits, assigned)):
                self._note_assigned(assigned)
                self._place(assigned)
                return
        self._watch = None  # In case the engine turns out to be unusable.
        self.graph = Graph.of(engine)
        self.structure = structure_of(engine, self.graph)
        if self._has_met_float16:
            self.structure = self.structure.with_loss_scaling()
        self._is_in_eval_mode = is_in_eval_mode(engine.model)
        self.shardings = shardings_of(self.structure, self.graph)
        donated, others = program.donated_names(self.structure), program.other_names(self.structure)
        leaves, self._donated = self.graph.leaves, len(donated)
        self._names = [n for n in donated + others if isinstance(leaves[n], nnx.Variable)]
        self._variables = [leaves[n] for n in self._names]  # type: ignore[misc]
        self._index = {name: index for index, name in enumerate(self._names)}
        self._others = dict.fromkeys(others)
        self._place(list(leaves))
        self._adopt(Watch(engine, self.graph, self.structure))

    def _note_assigned(self, names: list[str]) -> None:
        state, ignored = self.structure.names, {*self._scalars, *self.structure.batch_stats}
        for name in names:
            is_table = name in state.statistics and name not in ignored
            if name not in self._nested and (name in state.frozen or is_table):
                self.objective += 1
                return

    def _still_fits(self, name: str) -> bool:
        value = read(self.graph.leaves[name])
        same_type = signature(value) == self._signatures[name]
        return same_type and fits(self.structure.placement, value, self.shardings[name])

    def _place(self, names: list[str]) -> None:
        placed = place_leaves(self.structure, self.graph, self.shardings, names)
        self._others.update((name, x) for name, x in placed.items() if name in self._others)
        self._seen = list(map(program.get_value, self._variables))
        self._owns_all = False

    def _adopt(self, watch: Watch) -> None:
        """Finds the programs for the engine's present structure, or starts a set of them."""
        values, new = self.values(), self.structure
        self._signatures = {name: signature(value) for name, value in values.items()}
        self.abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(values))
        self._shapes = {getattr(x, "shape", ()) for x in jax.tree.leaves(values)}
        self._nested = {name for name in self._names if not hasattr(values[name], "shape")}
        self._scalars = [n for n in new.names.statistics if getattr(values[n], "size", 0) == 1]
        key = (
            self._signatures,
            self.shardings,
            new.names,
            new.branches,
            new.graphdef,
            new.scales_loss,
        )
        for index, (old_key, settings, _, _) in enumerate(self._known):
            if not list(changed_settings(settings, watch.settings)) and old_key == key:
                self._known.append(self._known.pop(index))
                break
        else:
            if self._known:
                self._note_changes(list(changed_settings(self._known[-1][1], watch.settings)))
            self._known = [*self._known, (key, watch.settings, new, {})][-_KEPT_STRUCTURES:]
        self.objective += 1
        self._buffer_shapes = program.gradient_buffers(new, values)
        self._buffers = None
        _, _, self.structure, self._programs = self._known[-1]
        self._watch = watch

    def _note_changes(self, paths: list[Path]) -> None:
        self.reporter.note_recompilation(paths[0] if paths else None)
        if any(path[:1] == (IN_A_HELPER,) for path in paths):
            jax.clear_caches()  # jit, scan and remat keep a helper's trace, with its old values.

    def values(self) -> Values:
        """Returns the placed value of every leaf."""
        return self.graph.values() | self._others

    def state(self) -> State:
        return self.structure.names.replace(self.values())

    def train(self, fn: step.StepFunction, arg: Batch | Accumulator, donate: bool) -> StepMetrics:
        """Runs a function that updates the weights."""
        if donate and fn is step.train_step and self._buffers is None and not self.abstract:
            self._buffers = {n: _zeros(x) for n, x in self._buffer_shapes.items()}
        buffers = self._buffers if donate and fn is step.train_step else {}
        with self.structure.placement.context():
            jitted, flops = self._compile(fn, (arg,), buffers, trains=True, donate=donate)
            if donate:
                self._claim(arg.leaves if isinstance(arg, Batch) else [])
            scalars = {name: self._others[name] for name in self._scalars}
            with HeldInterrupts():
                (held, kept), (metrics, report) = self._call(jitted, (arg,), buffers)
                program.write_back(self._variables, held)
                self._seen[: self._donated] = held
                self._owned, self._owns_all = held if donate else [], donate
                self._buffers = kept or self._buffers
                flops += self._pending_flops
                self.discard_gradients()
                self.launches += 1
                batch = arg if isinstance(arg, Batch) else self._only_batch
                names, has_rate = self.structure.order, self.structure.learning_rate is not None
                launch = Launch(
                    metrics, report, batch, names, has_rate, self.objective, scalars, flops
                )
                self.reporter.expect(launch)
        return metrics

    def accumulate(self, batch: Batch, donate: bool) -> EvalMetrics:
        """Adds a batch to the pending gradients."""
        if (total := self.pending) is None:
            total = self.forward(step.zero_gradients)
            if self.structure.placement.mesh is None:  # Not yet committed, it would compile again.
                total = jax.device_put(total, self.shardings["step"])
        # Always all of the statistics, so that the first batch and later ones share a program.
        writes = {name: self._others[name] for name in self.structure.names.statistics}
        args = batch, writes | total.writes, total.with_(writes={})
        with self.structure.placement.context():
            jitted, flops = self._compile(
                step.forward_backward, args, {}, trains=False, donate=donate
            )
            with HeldInterrupts():
                _, (metrics, added) = self._call(jitted, args, {})
                self.pending = added.with_(writes=total.writes | added.writes, aux={})
                self.pending_aux.append(added.aux)
                self._pending_flops += flops
                self._only_batch = batch if len(self.pending_aux) == 1 else None
        return metrics

    def forward(self, fn: step.StepFunction, *args: PyTree) -> PyTree:
        """Runs a function that changes nothing."""
        with self.structure.placement.context():
            jitted, _ = self._compile(fn, args, {}, trains=False, donate=False)
            return self._call(jitted, args, {})[1]

    def lower(self, batch: Batch, donate: bool) -> tuple[jax.stages.Lowered, Values]:
        """Lowers `train_step`. Also returns the shapes of the buffers that it keeps."""
        buffers = self._buffer_shapes if donate else {}
        with self.structure.placement.context():
            traced = self._trace(step.train_step, (batch,), buffers, trains=True, donate=donate)
            return traced.lower(), buffers

    def _jit(
        self, fn: step.StepFunction, *, trains: bool, donate: bool
    ) -> tuple[program.Jitted, dict[object, _Facts]]:
        found = self._programs.pop((fn, donate), None)
        if found is None:
            jitted = program.jit(fn, self.structure, self._carrier, trains=trains, donate=donate)
            found = jitted, {}
            if len(self._programs) >= _KEPT_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        self._programs[fn, donate] = found  # The least recently used one is first.
        return found

    def _trace(
        self, fn: step.StepFunction, args: PyTree, buffers: PyTree, *, trains: bool, donate: bool
    ) -> PyTree:
        """Traces `fn`, and again with the loss scaled if it turns out to need that."""
        assert self._watch is not None
        jitted, _ = self._jit(fn, trains=trains, donate=donate)
        program.write_back([self._carrier], [(self._seen[: self._donated], buffers)])
        try:
            with out_of_reach(self.graph, self._watch.out_of_reach):
                traced = jitted.trace(list(self._others.values()), args[:-1], args[-1:])
        finally:
            program.write_back([self._carrier], [None])
        may_need_scaling = self.structure.may_scale_loss and fn in step.DIFFERENTIATING
        if not (may_need_scaling and computes_in_float16(traced.traced.jaxpr)):
            return traced
        if self.pending is not None:
            raise ValueError(
                "The loss computes in float16 for this batch, and did not for those that are "
                "pending. Build the engine with loss_scaling=True."
            )
        self._has_met_float16 = True
        self.structure, self._programs = self.structure.with_loss_scaling(), {}
        key, settings, _, _ = self._known.pop()
        self._known = [((*key[:-1], True), settings, self.structure, self._programs)]  # type: ignore[index]
        return self._trace(fn, args, buffers, trains=trains, donate=donate)

    def _compile(
        self, fn: step.StepFunction, args: PyTree, buffers: PyTree, *, trains: bool, donate: bool
    ) -> tuple[program.Jitted, float]:
        """Compiles ahead of the call, while Ctrl-C still works. Also returns the model's FLOPs."""
        if self.abstract:
            raise ValueError(
                "This engine holds shapes and no values, so it can only be lowered. "
                "Call restore() first, or build it outside nnx.eval_shape."
            )
        jitted, compiled_for = self._jit(fn, trains=trains, donate=donate)
        types = signature(args)
        if types not in compiled_for:
            facts = _Facts()
            if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
                traced = self._trace(fn, args, buffers, trains=trains, donate=donate)
                traced.lower().compile()
                if fn in step.DIFFERENTIATING:
                    facts.flops = count_flops(traced.traced.jaxpr.jaxpr)
            jitted, compiled_for = self._jit(fn, trains=trains, donate=donate)
            compiled_for[types] = facts
            assert self._watch is not None
            self._watch.reset()  # Tracing ran the user's code, which may keep a log.
            if self._is_in_eval_mode and trains:
                self.reporter.warn_once("eval mode", _IN_EVAL_MODE)
        facts = compiled_for[types]
        if args and isinstance(args[0], Batch) and args[0].overflowed:
            if facts.is_read is None:
                traced = self._trace(fn, args, buffers, trains=trains, donate=donate)
                facts.is_read = inputs_read(traced.traced.jaxpr.jaxpr)
            args[0].refuse_overflow(facts.is_read[-len(jax.tree.leaves(args)) :])
        return jitted, facts.flops

    def _call(self, jitted: program.Jitted, args: PyTree, buffers: PyTree) -> tuple[PyTree, PyTree]:
        """Returns the carrier's new values and the result. Stores the other values that changed."""
        held = self._seen[: self._donated]
        program.write_back([self._carrier], [(held, buffers)])
        try:
            with awaiting("a step to start"):
                jitted(list(self._others.values()), args[:-1], args[-1:])
            carried, changed, result = program.get_value(self._carrier)
        except Exception as error:
            if any(x.is_deleted() for x in jax.tree.leaves((held, buffers))):
                self.lose(error)
            raise
        finally:
            program.write_back([self._carrier], [None])
        self._others |= changed
        for name, value in changed.items():
            self._seen[index := self._index[name]] = value
            self._variables[index].set_raw_value(value)
        return carried, result

    def _claim(self, batch_leaves: list[PyTree]) -> None:
        """Copies each array to be donated that came from the user, or that is in use elsewhere."""
        arrays = (x for x in batch_leaves if isinstance(x, jax.Array))
        lent = {id(x) for x in arrays if x.shape in self._shapes}
        if self._owns_all and (not lent or lent.isdisjoint(map(id, self._owned))):
            return
        others = [read(self.graph.leaves[name]) for name in self._others]
        mine = _ids(self._owned) - lent - _ids(others)

        def own(x: jax.Array) -> jax.Array:
            if id(x) not in mine:
                return duplicate(x)
            mine.remove(id(x))  # A second Variable that holds this array gets a copy.
            return x

        for index in range(self._donated):  # One at a time, so each original can be freed.
            self._variables[index].set_raw_value(copy := jax.tree.map(own, self._seen[index]))
            self._seen[index] = copy
        self._owned = self._seen[: self._donated]

    @classmethod
    def donated_soon(cls) -> set[int]:
        """Returns the id of every array that some engine's next step will delete."""
        return _ids([runner._owned for runner in list(cls._all)])

    def discard_gradients(self) -> None:
        self.pending, self.pending_aux, self._pending_flops = None, [], 0.0

    def check_alive(self) -> None:
        if self.is_lost:
            raise RuntimeError(_LOST)

    def lose(self, error: BaseException) -> None:
        """Notes that a step failed on the device after it was given the state."""
        self.is_lost, self._buffers = True, None
        self.discard_gradients()
        self.reporter.forget()
        error.add_note(_LOST)

    def let_go(self) -> None:
        """Drops every array before a restore, so that each is freed as it is replaced."""
        self.reporter.drain()
        self.discard_gradients()
        self._seen, self._others, self._owned, self._buffers = [], {}, [], None
        self._watch, self.is_lost = None, True  # Until all have been replaced.

    def start_over(self, engine: Bindable, donate: bool) -> None:
        """Takes the restored arrays as its own."""
        self.is_lost = False
        if donate:
            self.bind(engine)
            self._claim([])


def _zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    with jax.set_mesh(None):
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)


def _ids(tree: PyTree) -> set[int]:
    return set(map(id, jax.tree.leaves(tree)))
