"""What an engine keeps on the host, and how it launches a program."""

import weakref
from collections.abc import Callable
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp

from maxengine._device import step
from maxengine._device.batch import Batch
from maxengine._device.graph import EngineLike, Graph, under_transform
from maxengine._device.plan import Outcome, Plan, StepFunction
from maxengine._host.arrays import place_batch
from maxengine._host.binding import Binding, Ownership, Variant
from maxengine._host.captures import warn_of_captured_state
from maxengine._host.program import Program
from maxengine._host.reporting import MANY_COMPILATIONS, Reporter, logger
from maxengine._host.signals import holding_interrupts
from maxengine._numerics.metrics import StepMetrics

_KEPT_PROGRAMS = 16
_LOST = (
    "The engine's state was lost when a step failed on the device. "
    "Call restore() with a checkpoint, or build a new engine."
)


class Host:
    """An engine's compiled programs, its unread reports and its pending gradients."""

    def __init__(self) -> None:
        self.reporter = Reporter()
        self.ownership = Ownership()
        self.pending: Any = None  # The gradients of forward_backward.
        self.lost = False
        self._binding: Binding | None = None
        self._variants: list[Variant] = []
        self._recompilations = 0
        weakref.finalize(self, _deliver_last_reports, self.reporter)

    def bind(self, engine: EngineLike) -> Binding:
        """Returns the engine as it is now, flattened and placed."""
        if self.lost:
            raise RuntimeError(_LOST)
        if self._binding is None or not self._binding.refresh():
            self._binding = None
            if not self._variants:
                warn_of_captured_state(engine.loss_fn or type(engine).loss)
            self._binding = Binding(engine, self._variants)
            self._recompilations += bool(cause := self._binding.recompiled_for)
            if cause and self._recompilations >= MANY_COMPILATIONS:
                self.reporter.warn_once(
                    "settings",
                    f"The step keeps compiling again, this time because {cause} changed. Keep "
                    "numbers that change in an nnx.Variable, and logs outside the engine.",
                )
        return self._binding

    def start_over(self, engine: EngineLike) -> None:
        """Forgets the steps before a restore, and takes the restored arrays as its own."""
        _deliver_last_reports(self.reporter)
        if self.lost:  # A failed step may have deleted the programs' buffers.
            self._variants.clear()
        self._binding, self.pending, self.lost = None, None, False
        if may_donate(engine):
            self.ownership.claim(self.bind(engine), [])

    def deliver(self, engine: EngineLike, *, leave: int = 0) -> None:
        """Logs the reports of all but the last `leave` steps, and raises if training stalled."""
        try:
            stall = self.reporter.deliver(engine.max_consecutive_skips, leave=leave)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            self._lose(error)
            raise
        if stall is not None:
            streak = engine.skip_state.streak
            streak.set_value(jnp.zeros_like(streak[...]))
            raise stall

    def wait(self, engine: EngineLike) -> None:
        if self.lost:
            raise RuntimeError(_LOST)
        self.deliver(engine)
        jax.block_until_ready(self.pending and self.pending.total)

    def _lose(self, error: BaseException) -> None:
        self.lost, self.pending = True, None
        self.reporter.reports.clear()
        error.add_note(_LOST)

    def launch(
        self,
        binding: Binding,
        program: Program,
        args: tuple[Any, ...],
        then: Callable[[Outcome], None] | None = None,
    ) -> Outcome:
        """Runs a program and stores its results. Ctrl-C waits until `then` has seen them."""
        if binding.abstract:
            raise ValueError(
                "This engine holds shapes and no values, so it can only be lowered. "
                "Call restore() first, or build it outside nnx.eval_shape."
            )
        inputs = list(binding.inputs.values())
        with binding.plan.placement.context():
            if program.compile(inputs, args):
                binding.watch.reset()  # Tracing ran the user's code, which may keep a log.
            if program.donates_state:
                self.ownership.claim(binding, jax.tree.leaves(args[:1]))
            with holding_interrupts():
                try:
                    outcome, changes = program(inputs, args)
                except Exception as error:
                    spent = jax.tree.leaves([*binding.bound.values(), program.buffers])
                    if any(x.is_deleted() for x in spent):
                        self._lose(error)
                    raise
                written = binding.commit(changes)
                if outcome.report is not None:
                    self.reporter.reports.append(outcome.report)
                    self.ownership.arrays = written if program.donates_state else []
                    binding.settled = program.donates_state
                if then is not None:
                    then(outcome)
        return outcome

    def train_step(self, engine: EngineLike, batch: Any) -> StepMetrics:
        if under_transform():
            return _inline(engine, step.train_step, batch, engine.num_microbatches).result
        self.refuse_pending("train_step")
        binding = self.bind(engine)
        flat = prepare(binding, batch, engine.num_microbatches)
        self.deliver(engine, leave=1)
        self.reporter.note_shapes(flat)
        return self.launch(binding, training_program(engine, binding), (flat,)).result

    def forward(self, engine: EngineLike, fn: StepFunction, batch: Any) -> Any:
        """Runs a step function that changes nothing."""
        if under_transform():
            return _inline(engine, fn, batch).result
        binding = self.bind(engine)
        return self.launch(binding, program_for(binding, fn), (prepare(binding, batch),)).result

    def lower(self, engine: EngineLike, batch: Any) -> Any:
        binding = self.bind(engine)
        args = (prepare(binding, batch, engine.num_microbatches),)
        with binding.plan.placement.context():
            return training_program(engine, binding).lower(list(binding.inputs.values()), args)

    def refuse_pending(self, method: str) -> None:
        if self.pending is not None:
            raise RuntimeError(
                f"{method}() was called with gradients from forward_backward() pending. "
                "Call update() to apply them, or discard_gradients() to drop them."
            )


def prepare(binding: Binding, batch: Any, num_microbatches: int = 1) -> Batch:
    """Returns the user's batch, checked and placed."""
    placement = binding.plan.placement
    flat = place_batch(placement, Batch.of(batch), binding.device)
    flat.check_rows(num_microbatches, placement.row_shards)
    return flat


def may_donate(engine: EngineLike) -> bool:
    # To find a NaN or an Inf, JAX runs the step again on the same arrays.
    config: Any = jax.config
    return engine.donate and not (config.jax_debug_nans or config.jax_debug_infs)


def program_for(binding: Binding, fn: StepFunction, **options: Any) -> Program:
    """Returns the program that runs `fn` on the binding. The options are `Program`'s."""
    programs, key = binding.programs, (fn, *options.values())
    program = programs.pop(key, None)
    if program is None:
        program = Program(binding.plan, fn, binding.bound, list(binding.inputs), **options)
        if len(programs) >= _KEPT_PROGRAMS:
            del programs[next(iter(programs))]
    programs[key] = program  # The least recently used one is first.
    return program


def training_program(engine: EngineLike, binding: Binding) -> Program:
    return program_for(
        binding, step.train_step, donate_state=may_donate(engine), keep_gradients=True
    )


def _inline(engine: EngineLike, fn: StepFunction, batch: Any, num_microbatches: int = 1) -> Outcome:
    """Runs a step function as part of the caller's own transform."""
    graph, flat = Graph.of(engine), Batch.of(batch)
    plan = Plan(graph)
    if plan.placement.mesh is not None:
        plan.placement.check_batch(flat)
    flat.check_rows(num_microbatches, plan.placement.row_shards)
    changes, outcome = plan.run(fn, graph.values(), flat)
    try:
        graph.assign(changes)
    except flax.errors.TraceContextError as error:
        error.add_note("Pass the engine to the transformed function, instead of closing over it.")
        raise
    return outcome


def _deliver_last_reports(reporter: Reporter) -> None:
    """Logs the unread reports where nothing should be raised, as when Python exits."""
    try:
        reporter.deliver(max_skips=None)
    except Exception:
        reporter.reports.clear()
        logger.exception("One of the last steps failed on the device.")
