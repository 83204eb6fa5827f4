"""Runs step functions on a live engine: compiles them, donates arrays, and stores the results.

A user may change the engine between any two calls, so each call starts with `Runner.bind`.
"""

import contextlib
import contextvars
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from maxengine._host import binding, program
from maxengine._host.cache import Program, Programs
from maxengine._host.flops import count_flops
from maxengine._host.misuse import out_of_reach
from maxengine._host.out_of_memory import Need, fits, ran_out
from maxengine._host.reporting import Launch, Reporter
from maxengine._host.signals import HeldInterrupts
from maxengine._host.watch import OUTSIDE, Watch, changed_settings, same_objects
from maxengine._numerics.metrics import EvalMetrics, StepMetrics
from maxengine._numerics.norm import PyTree
from maxengine._sharding.mesh import Placement
from maxengine._sharding.placing import duplicate
from maxengine._sharding.processes import awaiting
from maxengine._state.batch import Batch
from maxengine._state.graph import Graph, Values, is_abstract, read, signature
from maxengine._state.options import Options
from maxengine._state.parts import Budget
from maxengine._state.state import State
from maxengine._step import step
from maxengine._step.accumulator import Accumulator
from maxengine._step.jaxprs import computes_in_float16, inputs_read
from maxengine._step.loss import Aux

_KEPT_STRUCTURES = 4  # Enough to switch between train and eval mode without compiling again.
_LOST = (
    "The engine's state was lost when a step failed on the device, or a restore half-way. "
    "Call restore() with a checkpoint, or build a new engine."
)
_IN_EVAL_MODE = (
    "The model is being trained in eval mode: dropout is off, and batch statistics stay as they "
    "are. Call model.train() first, unless that is meant."
)


_refusals: contextvars.ContextVar[PyTree] = contextvars.ContextVar("refusals", default=())


@contextlib.contextmanager
def refusing_steps(runners: Iterable["Runner"], error: Exception) -> Iterator[None]:
    """Returns a context in which these runners raise `error` in place of taking a step."""
    token = _refusals.set((*_refusals.get(), (weakref.WeakSet(runners), error)))
    try:
        yield
    finally:
        _refusals.reset(token)


class _TryAgain(Exception):
    """A step found no memory before it had changed anything, and now has a smaller plan."""


class Runner:
    """An engine's compiled programs, and the arrays that they run on.

    Attributes:
      structure, graph, shardings: The engine as `bind` last found it.
      abstract: Whether the engine holds shapes and no values.
      accepted_sources: The source of batches that the engine checked last, if any.
      pending: What `forward_backward` has added since the last update.
      is_lost: Whether the engine's arrays were deleted by a failed step. A restore clears it.
      launches: How many training calls have been made, including those that were skipped.
      forward_calls: Counts the calls of `predict` and `eval_step` since the last step, so that
        each draws different random numbers.
      was_edited: Set when `bind` finds that the user has changed the engine. `fit` clears it.
      loss_was_edited: Set when such a change can move the loss, as new weights do.
    """

    everyone: ClassVar[weakref.WeakSet["Runner"]] = weakref.WeakSet()

    abstract: bool
    _variables: list[nnx.Variable]
    pending: Accumulator | None
    pending_aux: list[Aux]  # The aux of each pending batch.
    _pending_flops: float
    _only_batch: Batch | None  # The pending batch, if there is only one.
    _nested: set[str]  # The Variables that hold a dict or a list, which can change in place.
    _moving_the_loss: set[str]  # If the user edits one of these, a jump in the loss is expected.
    _others: Values  # The placed value of each leaf that is not donated.

    def __init__(self) -> None:
        self.discard_gradients()
        self.launches = self.forward_calls = 0
        self.is_lost = self.was_edited = self.loss_was_edited = self._has_met_float16 = False
        self.reporter, self.accepted_sources = Reporter(), weakref.WeakSet[object]()
        self._need = Need()  # The memory of the last program, for out-of-memory errors.
        self._names: list[str] = []  # The Variables' names. The first `_donated` are donated.
        self._seen: list[PyTree] = []  # What each Variable held after the last call.
        self._owned: list[PyTree] = []  # The arrays that the engine made itself, and so may delete.
        # Carries the donated values into a program, and its results out. See `program.jit`.
        self._holder: nnx.Variable = nnx.Variable(None, hijax=False, ref=False)
        self._watch: PyTree = None  # A `Watch`, once `bind` has succeeded.
        self._known: list[Programs] = []  # For recent structures. The last is in use.
        self._buffers: Values | None = None  # On a CPU, reused memory for large gradients.
        self.everyone.add(self)
        weakref.finalize(self, self.reporter.drain)

    def bind(self, engine: PyTree, placement: Placement, options: Options) -> None:
        """Catches up with the user's changes to the engine since the last call.

        Usually there are none, or only new values of the same shapes. Any other change flattens the
        engine again, and may need other programs.
        """
        self.check_alive()
        if self._seen:
            now = list(map(program.get_value, self._variables))
            is_same = self._watch is not None and not self._watch.changed()
            if is_same and same_objects(now, self._seen) and not self._nested:
                return
            pairs = zip(self._names, now, self._seen, strict=True)
            assigned = [name for name, x, seen in pairs if x is not seen]
            self.was_edited |= bool(assigned)
            self.loss_was_edited |= not self._moving_the_loss.isdisjoint(assigned)
            assigned += self._nested
            if is_same and not self.abstract and all(map(self._still_fits, assigned)):
                self._place(assigned)
                return
        self._watch, self._seen = None, []  # If the rest raises, the next call starts over.
        self.graph = Graph.of(engine)
        self.structure = binding.structure_of(engine.optimizer, self.graph, placement, options)
        if self._has_met_float16:
            self.structure = self.structure.with_loss_scaling()
        self._is_in_eval_mode = binding.is_in_eval_mode(engine.model)
        self.shardings = binding.shardings_of(self.structure, self.graph)
        donated, others = program.donated_names(self.structure), program.other_names(self.structure)
        leaves, self._donated = self.graph.leaves, len(donated)
        self._names = [n for n in donated + others if isinstance(leaves[n], nnx.Variable)]
        self._variables = [leaves[n] for n in self._names]  # type: ignore[misc]
        self._index = {name: index for index, name in enumerate(self._names)}
        self._others = dict.fromkeys(others)
        self._place(list(leaves))
        self._describe_values()
        self._choose_programs(Watch(engine, self.graph, self.structure))

    def _still_fits(self, name: str) -> bool:
        """Returns whether a leaf's new value has the shape and the layout that are compiled in."""
        value = read(self.graph.leaves[name])
        same_type = signature(value) == self._signatures[name]
        return same_type and binding.fits_layout(self.structure, value, self.shardings[name])

    def _place(self, names: list[str]) -> None:
        placed = binding.place_leaves(self.structure, self.graph, self.shardings, names)
        self._others.update((name, x) for name, x in placed.items() if name in self._others)
        self._seen = list(map(program.get_value, self._variables))
        self._owns_all = False

    def _describe_values(self) -> None:
        """Records the leaves' shapes, against which later calls compare new values."""
        values, names = self.values(), self.structure.names
        self.abstract = is_abstract(values)
        self._signatures = {name: signature(value) for name, value in values.items()}
        self._shapes = {getattr(x, "shape", ()) for x in jax.tree.leaves(values)}
        self._nested = {name for name in self._names if not hasattr(values[name], "shape")}
        # Scalars are left out. A callback may set a coefficient at every step, and `fit` would
        # then never see enough steps between two edits to detect a rising loss.
        tables = {name for name in names.statistics if getattr(values[name], "size", 0) > 1}
        batch_stats = set(self.structure.batch_stats)
        self._moving_the_loss = {*names.weights, *names.frozen, *tables} - batch_stats
        self._buffer_shapes, self._buffers = program.gradient_buffers(self.structure, values), None

    def _choose_programs(self, watch: Watch) -> None:
        """Finds the programs for the engine's present structure, or starts a set of them."""
        new, previous = self.structure, self._known[-1] if self._known else None
        key = self._signatures, self.shardings, new.names, new.branches, new.graphdef
        for found in self._known:
            if not list(changed_settings(found.settings, watch.settings)) and found.key == key:
                self._known.remove(found)
                break
        else:
            found = Programs(key, watch.settings, new)
        if previous is not None and found is not previous:
            self.was_edited = self.loss_was_edited = True
            paths = list(changed_settings(previous.settings, watch.settings))
            if any(path[:1] == (OUTSIDE,) for path in paths):
                program.forget_traces_of_helpers()
            if found.is_empty:
                self.reporter.note_recompilation(paths[0] if paths else None)
        self._known = [*self._known, found][-_KEPT_STRUCTURES:]
        self.structure, self._watch = found.structure, watch
        watch.lock(found.read)

    def place_unlocked(self) -> None:
        """Copies the writable NumPy arrays to the devices again, since they may have changed."""
        names = self._watch.unlocked
        self._others |= binding.place_leaves(self.structure, self.graph, self.shardings, names)

    def _lock_what_is_read(self, traced: PyTree, args: PyTree) -> None:
        """Makes the NumPy arrays that a program reads read-only, so no write can go unnoticed."""
        names = [name for name, x in self._others.items() for _ in jax.tree.leaves(x)]
        is_read = inputs_read(traced.traced.jaxpr.jaxpr)[-len(names + jax.tree.leaves(args)) :]
        self._known[-1].read.update(itertools.compress(names, is_read))
        self.place_unlocked()
        self._watch.lock(self._known[-1].read)

    def values(self) -> Values:
        """Returns the placed value of every leaf."""
        return self.graph.values() | self._others

    def state(self) -> State:
        return self.structure.names.replace(self.values())

    def train(self, fn: step.StepFunction, arg: Batch | Accumulator, donate: bool) -> StepMetrics:
        """Runs a function that updates the weights."""
        while True:
            with contextlib.suppress(_TryAgain):
                return self._train(fn, arg, donate)

    def _train(self, fn: step.StepFunction, arg: Batch | Accumulator, donate: bool) -> StepMetrics:
        for runners, error in _refusals.get():
            if self in runners:
                raise error
        if donate and fn is step.train_step and self._buffers is None and not self.abstract:
            self._buffers = {n: _zeros(x) for n, x in self._buffer_shapes.items()}
        buffers = self._buffers if donate and fn is step.train_step else {}
        with self.structure.placement.context():
            compiled = self._compile(fn, (arg,), buffers, trains=True, donate=donate)
            if donate:
                self.claim(arg.leaves if isinstance(arg, Batch) else [])
            with HeldInterrupts():
                try:
                    (held, kept), (metrics, report) = self._call(compiled.jitted, (arg,), buffers)
                except Exception as error:  # Something else may have filled the card since.
                    if not self._next_plan_may_help(compiled, error):
                        raise
                    compiled.take_next_plan()
                    raise _TryAgain from None
                program.write_back(self._variables, held)
                self._seen[: self._donated] = held
                self._owned, self._owns_all = held if donate else [], donate
                self._buffers = kept or self._buffers
                self.launches, self.forward_calls = self.launches + 1, 0
                batch = arg if isinstance(arg, Batch) else self._only_batch
                names, has_rate = self.structure.order, self.structure.learning_rate is not None
                flops = compiled.flops + self._pending_flops
                self.reporter.expect(Launch(metrics, report, batch, names, has_rate, flops))
                self.discard_gradients()
        return metrics

    def accumulate(self, batch: Batch, donate: bool) -> EvalMetrics:
        """Adds a batch to the pending gradients."""
        if (total := self.pending) is None:
            total = self.forward(step.zero_gradients)
            if self.structure.placement.mesh is None:  # Uncommitted arrays would compile again.
                total = jax.device_put(total, self.shardings["step"])
        # Pass every statistic, written or not, so that the first batch compiles as later ones do.
        writes = {name: self._others[name] for name in self.structure.names.statistics}
        fn, args = step.forward_backward, (batch, writes | total.writes, total.with_(writes={}))
        with self.structure.placement.context():
            compiled = self._compile(fn, args, {}, trains=False, donate=donate)
            with HeldInterrupts():
                _, (metrics, added) = self._call(compiled.jitted, args, {})
                self.pending = added.with_(writes=total.writes | added.writes, aux={})
                self.pending_aux.append(added.aux)
                self._pending_flops += compiled.flops
                self._only_batch = batch if len(self.pending_aux) == 1 else None
        return metrics

    def forward(self, fn: step.StepFunction, *args: PyTree) -> PyTree:
        """Runs a function that changes nothing."""
        with self.structure.placement.context():
            compiled = self._compile(fn, args, {}, trains=False, donate=False)
            return self._call(compiled.jitted, args, {})[1]

    def lower(self, batch: Batch, donate: bool) -> jax.stages.Lowered:
        buffers = self._buffer_shapes if donate else {}
        with self.structure.placement.context():
            return self._trace(
                step.train_step, (batch,), buffers, trains=True, donate=donate
            ).lower()

    def compiled(self, batch: Batch, donate: bool) -> tuple[jax.stages.Compiled, Values]:
        """Returns `train_step` as it would run, and the shapes of the buffers that it keeps."""
        buffers = self._buffer_shapes if donate else {}
        with self.structure.placement.context():
            fitted = self._fitted(step.train_step, (batch,), buffers, trains=True, donate=donate)
        return fitted[1], buffers

    def _program(
        self, fn: step.StepFunction, args: PyTree, *, trains: bool, donate: bool
    ) -> Program:
        def make() -> Program:
            how: PyTree = {"trains": trains, "donate": donate}
            jit = functools.partial(program.jit, fn, self.structure, self._holder, **how)
            held = program.held_bytes(self.structure, self.values(), self.shardings)
            return Program(jit, Budget.of(held))

        return self._known[-1].get((fn, donate), signature(args), make)

    def _fitted(self, fn: step.StepFunction, args: PyTree, buffers: PyTree, **how: bool) -> PyTree:
        """Returns `fn` traced and compiled, under the first of the model's plans that fits."""
        refused = None
        while True:
            traced = self._trace(fn, args, buffers, **how)
            found = self._program(fn, args, **how)  # Loss scaling may have replaced all programs.
            lowered, is_final = (
                traced.lower(),
                found.is_compiled or not found.budget.could_take_less,
            )
            # With no backward pass, several plans give one program.
            if is_final or refused is None or lowered.as_text() != refused.as_text():
                try:
                    compiled = lowered.compile()
                except Exception as error:
                    found.need.explain(error)
                    if not self._next_plan_may_help(found, error):
                        raise
                else:
                    if is_final or self._fits(compiled, found.budget):
                        return traced, compiled
            refused = lowered
            found.take_next_plan()

    def _fits(self, compiled: jax.stages.Compiled, budget: Budget) -> bool:
        self.wait(leave=0)  # Or a step that is still running would count as memory in use.
        return fits(compiled, self.shardings["step"], budget.held)

    def _next_plan_may_help(self, found: Program, error: Exception) -> bool:
        is_alone = self.shardings["step"].is_fully_addressable  # Other hosts would not follow.
        return is_alone and not self.is_lost and found.budget.could_take_less and ran_out(error)

    def _trace(
        self, fn: step.StepFunction, args: PyTree, buffers: PyTree, *, trains: bool, donate: bool
    ) -> PyTree:
        """Traces `fn`. If it computes in float16, traces it again with loss scaling."""
        jitted = self._program(fn, args, trains=trains, donate=donate).jitted
        program.write_back([self._holder], [(self._seen[: self._donated], buffers)])
        try:
            with out_of_reach(self.graph, self._watch.out_of_reach):
                traced = jitted.trace(list(self._others.values()), args[:-1], args[-1:])
        finally:
            program.write_back([self._holder], [None])
        may_need_scaling = self.structure.may_scale_loss and fn in step.DIFFERENTIATING
        if not (may_need_scaling and computes_in_float16(traced.traced.jaxpr)):
            return traced
        if self.pending is not None:
            raise ValueError(
                "The loss computes in float16 for this batch, and did not for those that are "
                "pending. Build the engine with loss_scaling=True."
            )
        self._has_met_float16 = True
        self.structure, unscaled = self.structure.with_loss_scaling(), self._known[-1]
        self._known = [Programs(unscaled.key, unscaled.settings, self.structure)]
        return self._trace(fn, args, buffers, trains=trains, donate=donate)

    def _compile(
        self, fn: step.StepFunction, args: PyTree, buffers: PyTree, *, trains: bool, donate: bool
    ) -> Program:
        """Returns the program for these arguments, compiled now, while Ctrl-C still works."""
        if self.abstract:
            raise ValueError(
                "This engine holds shapes and no values, so it can only be lowered. "
                "Call restore() first, or build it outside nnx.eval_shape."
            )
        found = self._program(fn, args, trains=trains, donate=donate)
        batch = args[0] if args and isinstance(args[0], Batch) else None

        def fields_read() -> list[bool]:
            if found.is_read is None:
                traced = self._trace(fn, args, buffers, trains=trains, donate=donate)
                found.is_read = inputs_read(traced.traced.jaxpr.jaxpr)
            return found.is_read[-len(jax.tree.leaves(args)) :]

        if not found.is_compiled:
            if batch is not None and step.calls_loss(fn):
                for index, key in batch.required_fields().items():
                    if not fields_read()[index]:
                        raise ValueError(f"The loss does not read {batch.name(index)}. {key.why}")
            if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
                self._watch.lock(list(self._watch.unlocked))
            else:
                traced, compiled = self._fitted(fn, args, buffers, trains=trains, donate=donate)
                found = self._program(fn, args, trains=trains, donate=donate)
                if self._watch.unlocked:
                    self._lock_what_is_read(traced, args)
                found.need = Need.of_step(compiled, self.shardings["step"])
                found.need.check_host()
                if fn in step.DIFFERENTIATING:
                    found.flops = count_flops(traced.traced.jaxpr.jaxpr)
            found.is_compiled = True
            self._watch.reset()  # Tracing ran the user's code, which may change its own state.
            if self._is_in_eval_mode and trains:
                self.reporter.warn_once("eval mode", _IN_EVAL_MODE)
        self._need = found.need
        if batch is not None and batch.overflowed:
            batch.refuse_overflow(fields_read())
        return found

    def _call(self, jitted: PyTree, args: PyTree, buffers: PyTree) -> tuple[PyTree, PyTree]:
        """Returns the holder's new values and the result. Stores the other values that changed."""
        held = self._seen[: self._donated]
        program.write_back([self._holder], [(held, buffers)])
        try:
            with awaiting("a step to start"):
                jitted(list(self._others.values()), args[:-1], args[-1:])
            carried, changed, result = program.get_value(self._holder)
        except Exception as error:
            self._need.explain(error)
            if any(x.is_deleted() for x in jax.tree.leaves((held, buffers))):
                self.lose(error)
            raise
        finally:
            program.write_back([self._holder], [None])
        self._others |= changed
        for name, value in changed.items():
            self._seen[index := self._index[name]] = value
            self._variables[index].set_raw_value(value)
        return carried, result

    def claim(self, batch_leaves: list[PyTree]) -> None:
        """Makes the arrays safe to donate, by copying each that anything else may still read.

        Those are the arrays that the user assigned, and those that the batch or another leaf holds.
        """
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
        return _ids([runner._owned for runner in list(cls.everyone)])

    def discard_gradients(self) -> None:
        self.pending, self.pending_aux = None, []
        self._pending_flops, self._only_batch = 0.0, None

    def wait(self, leave: int) -> None:
        """Waits for all but the newest `leave` launches, and raises if one failed on the device."""
        try:
            with awaiting("a training step"):
                for index in range(len(self.reporter.unread) - leave):
                    _ = self.reporter.unread[index].reports
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            self._need.explain(error)
            self.lose(error)
            raise

    def refuse_pending(self, method: str) -> None:
        if self.pending is not None:
            raise RuntimeError(
                f"{method}() was called with gradients from forward_backward() pending. "
                "Call update() to apply them, or discard_gradients() to drop them."
            )

    def check_alive(self) -> None:
        if self.is_lost:
            raise RuntimeError(_LOST)

    def lose(self, error: BaseException) -> None:
        """Records that a step failed on the device after the state was donated to it."""
        self.is_lost, self._buffers = True, None
        self.discard_gradients()
        self.reporter.unread.clear()
        error.add_note(_LOST)

    def let_go(self) -> None:
        """Drops every array before a restore, so that each is freed as it is replaced."""
        self.reporter.drain()
        self.discard_gradients()
        self._seen, self._others, self._owned, self._buffers = [], {}, [], None
        self._watch, self.is_lost = None, True  # The engine is unusable until the restore ends.


def _zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    with jax.set_mesh(None):
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)


def _ids(tree: PyTree) -> set[int]:
    return set(map(id, jax.tree.leaves(tree)))
