"""An engine's state and the verbs of its step. Each says here what the host does, in order."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from maxengine._checkpoint.checkpointer import Checkpointer, Checkpointers
from maxengine._checkpoint.contents import Contents
from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.paths import PathLike
from maxengine._checkpoint.reading import Reader, first_that_loads, has_step
from maxengine._checkpoint.restoring import Restoration
from maxengine._device import staging, step
from maxengine._device.averaging import OnAverage
from maxengine._device.guards.skip_state import SkipState
from maxengine._device.loss import in_eval_mode
from maxengine._diagnosis.diagnosis import Diagnosis, diagnose
from maxengine._host import inspection, setup
from maxengine._host.binding import structure_of
from maxengine._host.causes import cause_of_skip
from maxengine._host.combining import combine_aux, exact_means
from maxengine._host.placing import shardings_of
from maxengine._host.runner import Runner
from maxengine._numerics.metrics import EvalMetrics, StepMetrics, html_table
from maxengine._numerics.norm import PyTree
from maxengine._numerics.spikes import SpikeRule
from maxengine._runtime.arrays import place_batch
from maxengine._runtime.batch import Batch, check_iterable
from maxengine._runtime.graph import Graph, refuse_transform, under_transform
from maxengine._runtime.mesh import Placement
from maxengine._runtime.options import ASSIGNABLE, Options
from maxengine._runtime.replicas import check_same_batch, evened
from maxengine._runtime.signals import HeldInterrupts
from maxengine._runtime.waiting import awaiting

M = TypeVar("M", bound=nnx.Pytree)

_FIXED = {"tx", "wrt", "batch_spec", "strategy", *Options.__annotations__} - set(ASSIGNABLE)
_USE_MICROBATCHES = "Use train_step with num_microbatches there."


class _Hosted:
    """Keeps what is not NNX state in slots, where NNX does not look, so a copy starts with none.

    In attributes it would travel with every copy, and one engine could train another. In a weak
    table it would keep alive any engine whose `loss_fn` refers back to it.
    """

    __slots__ = ("_checkpointers", "_constructors", "_host", "_session")
    _host: Runner
    _checkpointers: Checkpointers
    _session: Any  # What `fit` remembers from one call to the next.
    _constructors: list[object]  # Those of subclasses that are running.

    if not TYPE_CHECKING:  # A type checker would take this to allow any attribute.

        def __getattr__(self, name: str) -> object:
            make = {"_host": Runner, "_checkpointers": Checkpointers, "_constructors": list}
            if name in make:
                object.__setattr__(self, name, make[name]())
            return object.__getattribute__(self, name)


def _option(name: str) -> Any:
    return property(lambda self: getattr(self._options, name), doc=f"The option `{name}`.")


class Core(nnx.Pytree, _Hosted, Generic[M]):
    """All of `Engine` but `fit`. That class documents the arguments."""

    __slots__ = ()
    optimizer: nnx.Optimizer

    clip_norm: float | None = _option("clip_norm")
    skip_spikes: SpikeRule | None = _option("skip_spikes")
    max_consecutive_skips: int | None = _option("max_consecutive_skips")
    num_microbatches: int = _option("num_microbatches")
    grad_dtype: DTypeLike | None = _option("grad_dtype")
    donate: bool = _option("donate")

    def __init__(
        self,
        model: M,
        tx: optax.GradientTransformation,
        loss_fn: Callable[[M, PyTree], PyTree] | None = None,
        *,
        wrt: nnx.filterlib.Filter = nnx.Param,
        clip_norm: float | None = None,
        skip_spikes: bool | SpikeRule = False,
        max_consecutive_skips: int | None = 100,
        num_microbatches: int = 1,
        grad_dtype: DTypeLike | None = None,
        donate: bool = True,
        mesh: Mesh | None = None,
        batch_spec: PartitionSpec | None = None,
        strategy: str = "ddp",
        check_updates: bool = False,
        average_weights: float | optax.Schedule | None = None,
        stochastic_rounding: bool | None = None,
        loss_scaling: bool | None = None,
        reduce_once: bool = False,
        offload_optimizer: bool = False,
    ) -> None:
        setup.check_arguments(model, tx, loss_fn, type(self).loss is not Core.loss)
        self.model, self.loss_fn = model, loss_fn
        self._options = Options(
            clip_norm=clip_norm,
            skip_spikes=skip_spikes,  # type: ignore[arg-type]
            max_consecutive_skips=max_consecutive_skips,
            num_microbatches=num_microbatches,
            grad_dtype=grad_dtype,
            donate=donate,
            check_updates=check_updates,
            average_weights=average_weights,
            stochastic_rounding=stochastic_rounding,
            loss_scaling=loss_scaling,
            reduce_once=reduce_once,
            offload_optimizer=offload_optimizer,
        )
        self._placement = Placement.create(mesh, batch_spec, strategy)
        self.step = nnx.Variable(jnp.zeros((), jnp.int32))
        self.skip_state = SkipState(self._options, has_batch_stats=setup.has_batch_stats(model))
        setup.attach_optimizer(self, tx, wrt)

    def __init_subclass__(cls, **options: Any) -> None:
        """Notes when a subclass's constructor runs: there, it may take any name for its own."""
        super().__init_subclass__(**options)
        construct = vars(cls).get("__init__")
        if construct is None:
            return

        @functools.wraps(construct)
        def noted(self: Core, *args: Any, **kwargs: Any) -> None:
            self._constructors.append(cls)
            try:
                construct(self, *args, **kwargs)
            finally:
                self._constructors.pop()

        cls.__init__ = noted  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ASSIGNABLE:
            self._options = dataclasses.replace(self._options, **{name: value})
            self.skip_state.resize(self._options)
            return
        is_subclasses = name in vars(self) or hasattr(type(self), name) or self._constructors
        if name == "mesh" or (name in _FIXED and not is_subclasses):
            raise AttributeError(f"{name} is fixed when an engine is built. Build a new Engine.")
        replaces_variable = isinstance(vars(self).get(name), nnx.Variable)
        if replaces_variable and not isinstance(value, nnx.Variable | dataclasses.Field):
            raise TypeError(
                f"engine.{name} is an nnx.Variable, which assigning would replace. "
                f"Write `engine.{name}[...] = value` instead."
            )
        super().__setattr__(name, value)
        if isinstance(value, nnx.Module) and "optimizer" in vars(self) and under_transform():
            setup.note_shared_arrays(self)

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that the engine trains on, or None for one device."""
        return self._placement.mesh

    @property
    def data_shard(self) -> tuple[int, int]:
        """Which part of the data this process loads, as `(index, count)`.

        Processes whose devices are replicas of each other's rows get the same index.
        """
        return self._placement.data_shard

    @property
    def averaged_model(self) -> M:
        """A copy of the model in eval mode, with the averaged weights: a target for `loss`."""
        return in_eval_mode(inspection.copy_model(self, self._host, averaged=True))

    def loss(self, model: M, batch: PyTree) -> PyTree:
        """Computes the loss of a batch. It calls `loss_fn`, unless a subclass overrides it.

        Other state on `self` gets no gradient, may be changed, and rolls back on a skip.

        >>> class Decayed(Engine[nnx.Linear]):
        ...     def loss(self, model, batch):
        ...         size = jnp.sum(model.kernel[...] ** 2)
        ...         return jnp.mean(model(batch) ** 2) + 0.1 * size, {"size": size}
        >>> list(Decayed(model, optax.sgd(0.1)).train_step(batch).aux)
        ['size']

        Args:
          model: The model to differentiate. In here `self.model is model`.
          batch: One batch or microbatch, in the containers that it was passed in.

        Returns:
          A scalar or a `Mean`, alone or as `(loss, aux_dict)`. A scalar is a mean over the rows.
        """
        assert self.loss_fn is not None, "This engine has no loss_fn for Engine.loss to call."
        return self.loss_fn(model, batch)

    def check_batch(self, batch: PyTree) -> None:
        """Lets a subclass refuse, on the host, values that a traced loss could only get wrong.

        Reading an array that is on the device makes the host wait for it.

        >>> class Bounded(Engine[nnx.Linear]):
        ...     def check_batch(self, batch):
        ...         if abs(batch).max() > 1:
        ...             raise ValueError("Divide the images by 255.")

        Args:
          batch: This process's rows, before any method computes on them. Of a block that is on
            the device, only the first step is shown.
        """

    def explain_skip(self, batch: PyTree) -> str | None:
        """Lets a subclass say why a step was not finite.

        >>> engine.explain_skip(batch) is None
        True

        Args:
          batch: This process's rows of that step, as NumPy arrays.

        Returns:
          A sentence for the warning, or None to have the batch searched for a NaN.
        """
        return None

    def loaded_modules(self) -> list[nnx.Pytree]:
        """Lets a subclass say whose frozen weights `include_frozen=False` leaves out.

        >>> engine.loaded_modules() == [engine.model]
        True

        Returns:
          The modules that the script loads by itself on every start, such as a teacher.
        """
        return [self.model]

    def train_step(self, batch: PyTree) -> StepMetrics:
        """Takes one guarded step, and returns without waiting for it.

        >>> metrics = engine.train_step(batch)
        >>> int(metrics.step), bool(metrics.skipped)
        (1, False)

        Args:
          batch: Any nest of scalars and of arrays that share their first axis, the rows.

        Returns:
          The step's metrics. Reading one waits for the step.

        Raises:
          TrainingStalled: If the step before last reached `max_consecutive_skips`. This batch
            has not been used then.
        """
        return self._train(step.train_step, batch, stacked=False)

    def train_steps(self, batches: PyTree) -> StepMetrics:
        """Takes the steps that `train_step` would, in one call. Small models run far faster so.

        >>> engine.train_steps(jnp.stack([batch, batch * jnp.nan, batch])).skipped.tolist()
        [False, True, False]

        Args:
          batches: A batch whose every leaf has a leading axis of steps.

        Returns:
          The steps' metrics, each with that leading axis.

        Raises:
          TrainingStalled: If a step of the call before last reached `max_consecutive_skips`.
            That call ran to its end, and these batches have not been used.
        """
        return self._train(step.train_steps, batches, stacked=True)

    def forward_backward(self, batch: PyTree) -> EvalMetrics:
        """Adds the gradients of a batch to those that `update` will apply.

        >>> float(engine.forward_backward(batch[:3]).weight)
        3.0

        Args:
          batch: As for `train_step`. Its shape may differ from that of the batches before it.

        Returns:
          The loss of this batch alone.
        """
        refuse_transform("forward_backward", _USE_MICROBATCHES)
        flat = self._prepare(batch, 1)
        self._host.reporter.note_shapes(flat)
        return self._host.accumulate(flat, self._may_donate())

    def update(self) -> StepMetrics:
        """Takes one guarded step over all that `forward_backward` has added.

        >>> _ = engine.forward_backward(batch[:1]), engine.forward_backward(batch)
        >>> float(engine.update().weight)
        5.0

        Returns:
          The metrics of those batches together.
        """
        refuse_transform("update", _USE_MICROBATCHES)
        runner = self._host
        runner.bind(self)
        if runner.pending is None:
            raise RuntimeError("update() has no gradients to apply. Call forward_backward() first.")
        self._deliver(leave=1)
        with self._placement.context():
            aux = combine_aux(runner.pending_aux)
        metrics = runner.train(step.apply_gradients, runner.pending, self._may_donate())
        return dataclasses.replace(metrics, aux=aux)

    def discard_gradients(self) -> None:
        """Drops what `forward_backward` has added, batch statistics included.

        >>> _ = engine.forward_backward(batch * jnp.nan)
        >>> engine.discard_gradients()
        >>> bool(engine.train_step(batch).skipped)
        False
        """
        self._host.discard_gradients()

    def eval_step(self, batch: PyTree, *, averaged: bool = False) -> EvalMetrics:
        """Computes the loss of a batch in eval mode. Changes nothing.

        >>> float(engine.eval_step(0 * batch).loss)
        0.0

        Args:
          batch: As for `train_step`. Its rows need not divide by anything.
          averaged: Whether to use the average that `average_weights` keeps.

        Returns:
          The loss, its weight and its aux.
        """
        return self._forward(step.eval_step, batch, np.uint32(0), averaged=averaged)[0]

    def evaluate(self, batches: Iterable[PyTree], *, averaged: bool = False) -> dict[str, PyTree]:
        """Computes the loss over many batches in eval mode. Changes nothing.

        >>> engine.evaluate([0 * batch, 0 * batch[:1]])
        {'loss': 0.0}

        Args:
          batches: Any iterable of batches. Each gets its own noise, and the same every time.
          averaged: As for `eval_step`.

        Returns:
          The exactly weighted mean of the loss, and of each averaged aux value: floats, or
          NumPy arrays for Means that are arrays.
        """
        refuse_transform("evaluate", "Use eval_step there.")
        check_iterable("batches", batches)
        if self._placement.spans_processes:
            batches = evened(self._placement, batches)
        return exact_means(
            self._forward(step.eval_step, batch, np.uint32(index), averaged=averaged)[1]
            for index, batch in enumerate(batches)
        )

    def predict(
        self, fn: Callable[[Self, PyTree], PyTree], batch: PyTree, *, averaged: bool = False
    ) -> PyTree:
        """Runs a function as `eval_step` runs the loss: compiled, sharded and in eval mode.

        >>> def outputs(engine, x):
        ...     return engine.model(x)
        >>> engine.predict(outputs, batch).shape
        (4, 1)

        Args:
          fn: A function of `(engine, batch)` that returns arrays with one row per row of the
            batch. Each is compiled once, so pass the same function every time, not a new lambda.
          batch: As for `eval_step`.
          averaged: As for `eval_step`.

        Returns:
          What `fn` returned, for all the rows.
        """
        return self._forward(step.Predict(fn), batch, averaged=averaged)

    def diagnose(self, batch: PyTree = None) -> Diagnosis:
        """Finds the rows, the weights and the operation behind a bad batch. Changes nothing.

        It uses the weights as they are now, compiles programs of its own, and runs each row alone.

        >>> _ = engine.train_step(batch.at[2, 0].set(jnp.nan))
        >>> engine.diagnose().rows
        [2]

        Args:
          batch: By default the batch of the last skipped step. A healthy one gives the gradient
            norm of each parameter.

        Returns:
          What was found, which prints well.
        """
        refuse_transform("diagnose")
        if batch is None:
            self._report()  # A stall is left for the next step, or its skips could not be examined.
            skipped = self._host.reporter.last_skipped
            if skipped is None and self._host.reporter.has_skipped:
                raise ValueError(
                    "The last skipped step was an update() over several batches, which are not "
                    "kept. Pass each of them to diagnose."
                )
            if skipped is None:
                raise ValueError(
                    "No step has been skipped, so there is no batch to look at. Pass one."
                )
            batch = skipped.unpack()
        return diagnose(self._host, self._prepare(batch, 1), self._cause_of_skip)

    def copy_model(self, *, averaged: bool = False) -> M:
        """Copies the model, so that it outlives later steps.

        >>> before = engine.copy_model()
        >>> _ = engine.train_step(batch)
        >>> bool(before(batch)[0, 0] == engine.model(batch)[0, 0])
        False

        Args:
          averaged: Whether it gets the average that `average_weights` keeps.

        Returns:
          A model in the same mode, which shares only frozen arrays with the engine's.
        """
        return inspection.copy_model(self, self._host, averaged)

    def lower(self, batch: PyTree) -> jax.stages.Lowered:
        """Lowers `train_step`, as `jax.jit(...).lower` does.

        >>> "train_step" in engine.lower(batch).compile().as_text()
        True

        Args:
          batch: A batch, or `jax.ShapeDtypeStruct`s in its place.

        Returns:
          The lowered program.
        """
        flat = self._place(Batch.of(batch), self.num_microbatches)
        return self._host.lower(flat, self._may_donate())[0]

    def memory_report(self, batch: PyTree) -> dict[str, int]:
        """Compiles `train_step`, and finds the bytes that it needs on each device.

        On an engine built under `nnx.eval_shape`, nothing is allocated.

        >>> engine.memory_report(batch)["parameters"]
        12

        Args:
          batch: A batch, or `jax.ShapeDtypeStruct`s in its place.

        Returns:
          The bytes of "parameters", "optimizer_state", "other_state", "temporaries" and "total".
          With `offload_optimizer`, "host" has those in the host's memory, which are in no other.
        """
        flat = self._place(Batch.of(batch), self.num_microbatches)
        lowered, buffers = self._host.lower(flat, self._may_donate())
        return inspection.memory_report(self._host, lowered.compile(), buffers)

    def wait(self) -> None:
        """Finishes all steps and saves, and delivers their warnings and errors.

        >>> _ = engine.train_step(batch)
        >>> engine.wait()
        """
        self._checkpointers.wait()
        self._host.check_alive()
        self._deliver()
        jax.block_until_ready(self._host.pending)

    def save(
        self,
        directory: PathLike,
        *,
        extra: PyTree = None,
        keep: int | None = None,
        include_frozen: bool = True,
        overwrite: bool = False,
    ) -> None:
        """Starts to save all of the engine's state as `directory/<step>`, atomically.

        If the write fails, the next `save`, `restore` or `wait` raises `CheckpointError`.

        >>> engine.save("run", keep=3)
        >>> engine.wait()

        Args:
          directory: A path on a local or shared file system, or a gs:// URL.
          extra: JSON data for `restore` to return.
          keep: How many of the latest checkpoints to keep. By default all.
          include_frozen: False leaves the model's frozen weights out, such as the base under LoRA.
          overwrite: Whether to delete later steps, and another run's copy of this one.
        """
        refuse_transform("save")
        self._refuse_pending("save")
        checkpointer = self._checkpointers[directory]
        self._checkpointers.wait()
        labels = {"extra": extra, "run": None}
        if checkpointer.run is not None:
            labels["run"] = checkpointer.run.describe()
            if labels["run"] is None:
                return
        contents = self._contents(include_frozen)
        checkpointer.save(int(self.step[...]), contents, labels, keep, overwrite)

    def restore(
        self, directory: PathLike, *, step: int | None = None, missing_ok: bool = False
    ) -> PyTree:
        """Loads a checkpoint onto this engine's devices. On an error the engine is unchanged.

        >>> engine.save("run", extra={"epoch": 3})
        >>> engine.restore("run")
        {'epoch': 3}

        Args:
          directory: What was given to `save`.
          step: By default the latest that is undamaged.
          missing_ok: Whether to return None, and not raise, if there is no such checkpoint.

        Returns:
          The checkpoint's `extra`.
        """
        refuse_transform("restore")
        self._checkpointers.wait()
        checkpointer = self._checkpointers[directory]
        if missing_ok and not has_step(checkpointer.store, step):
            return None
        restoration = self._verify(checkpointer, step)
        self._become(checkpointer, restoration)
        return restoration.manifest["extra"]

    def __repr__(self) -> str:
        lines = "".join(f"\n  {key}: {text}" for key, text in inspection.summary(self).items())
        return f"{type(self).__name__}({lines}\n)"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return html_table(type(self).__name__, inspection.summary(self))

    def _train(self, fn: step.StepFunction, batch: PyTree, *, stacked: bool) -> StepMetrics:
        count = self._options.num_microbatches
        if under_transform():
            return self._inline(fn, Batch.of(batch, stacked), count=count)[0]
        self._refuse_pending(fn.__name__)
        flat = self._prepare(batch, count, stacked)
        self._deliver(leave=1)
        self._host.reporter.note_shapes(flat)
        return self._host.train(fn, flat, self._may_donate())

    def _forward(
        self, fn: step.StepFunction, batch: PyTree, *args: PyTree, averaged: bool
    ) -> PyTree:
        """Runs a step function that changes nothing."""
        if averaged:
            fn = OnAverage(fn)
        if under_transform():
            return self._inline(fn, Batch.of(batch), *args)
        return self._host.forward(fn, self._prepare(batch), *args)

    def _prepare(self, batch: PyTree, count: int | None = None, stacked: bool = False) -> Batch:
        """Brings the runner up to date with the engine. Returns the batch, checked and placed.

        To train, its rows must divide among the devices and into `count` microbatches.
        """
        runner, placement = self._host, self._placement
        flat = Batch.of(batch, stacked)
        has_hook = type(self).check_batch is not Core.check_batch
        is_first_of_many = placement.spans_processes and not (runner.launches or runner.pending)
        if (has_hook or is_first_of_many) and not flat.is_abstract:
            if is_first_of_many:
                check_same_batch(placement, flat)
            for each in flat.steps() if has_hook else ():
                self.check_batch(each.unpack())
        return self._place(flat, count)  # Only now, since the hook may have changed the engine.

    def _place(self, flat: Batch, count: int | None) -> Batch:
        runner, placement = self._host, self._placement
        runner.bind(self)
        flat = place_batch(placement, flat, runner.shardings["step"], ragged=count is None)
        flat.check_rows(count or 1, placement.row_shards if count else 1)
        return flat

    def _inline(
        self, fn: step.StepFunction, batch: Batch, *args: PyTree, count: int | None = None
    ) -> PyTree:
        """Runs a step function as part of the caller's own transform."""
        graph, placement = Graph.of(self), self._placement
        if placement.mesh is not None:
            placement.check_batch(batch, ragged=count is None)
        batch.check_rows(count or 1, placement.row_shards if count else 1)
        batch.refuse_overflow([True] * len(batch.leaves))
        changed, result = staging.run_inline(
            fn, structure_of(self, graph), graph.values(), batch, *args
        )
        try:
            graph.assign(changed)
        except flax.errors.TraceContextError as error:
            error.add_note(
                "Pass the engine to the transformed function, instead of closing over it."
            )
            raise
        return result

    def _report(self, leave: int = 0) -> None:
        """Logs the skips of all but the last `leave` calls."""
        runner = self._host
        try:
            with awaiting("a training step"):
                runner.reporter.wait(leave)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            runner.lose(error)
            raise
        limit = self._options.max_consecutive_skips
        runner.reporter.deliver(self._cause_of_skip, limit, leave=leave)

    def _deliver(self, leave: int = 0) -> None:
        """As `_report`, and raises if training has stalled."""
        self._report(leave)
        reporter = self._host.reporter
        if reporter.stall is not None:
            stall, reporter.stall = reporter.stall, None
            self.skip_state.restart_streak()
            raise stall

    def _cause_of_skip(self, batch: Batch | None) -> str | None:
        self._host.bind(self)
        return cause_of_skip(self._host, self.explain_skip, batch)

    def _may_donate(self) -> bool:
        # To find a NaN or an Inf, JAX runs the step again on the same arrays.
        debugging = jax.config.jax_debug_nans or jax.config.jax_debug_infs  # type: ignore[attr-defined]
        return self._options.donate and not debugging

    def _refuse_pending(self, method: str) -> None:
        if self._host.pending is not None:
            raise RuntimeError(
                f"{method}() was called with gradients from forward_backward() pending. "
                "Call update() to apply them, or discard_gradients() to drop them."
            )

    def _contents(self, include_frozen: bool) -> Contents:
        runner = self._host
        runner.bind(self)
        if runner.abstract:
            raise CheckpointError("This engine holds shapes and no values. Restore it first.")
        if jax.process_count() > 1 and self.mesh is None:
            raise CheckpointError("With several processes, only an engine with a mesh can save.")
        names = runner.structure.names
        in_model = {name for name, path in runner.graph.paths.items() if path[0] == "model"}
        omitted: set[str] = set()
        if not include_frozen:
            loaded = set(map(id, Graph(None, self.loaded_modules()).leaves.values()))
            omitted = {name for name in names.frozen if id(runner.graph.leaves[name]) in loaded}
        learned = in_model | names.optimizer.keys()
        values = runner.values()
        return Contents(runner.graph, values, names.weights, learned, names.frozen, omitted)

    def _verify(self, checkpointer: Checkpointer, step: int | None) -> Restoration:
        """Reads a step, or the latest that is undamaged, and changes nothing yet."""
        graph = Graph.of(self)
        shardings = shardings_of(structure_of(self, graph), graph)
        memories = {"": self.skip_state.initial_memories(self._options)}

        def verify(reader: Reader) -> Restoration:
            return Restoration(reader, graph, shardings, memories)

        return first_that_loads(checkpointer.store, step, verify, checkpointer.damaged)

    def _become(self, checkpointer: Checkpointer, restoration: Restoration) -> None:
        with HeldInterrupts():
            self._host.let_go()
            restoration.apply()
            self._start_over()
            self._checkpointers.leave_all_but(checkpointer)
            checkpointer.held, checkpointer.run = restoration.manifest, None

    def _start_over(self) -> None:
        is_single = not self.step.ndim  # An engine built under vmap only steps under vmap.
        self._host.start_over(self, is_single and self._may_donate())
