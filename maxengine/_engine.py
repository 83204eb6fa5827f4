"""The engine: its state, and what the host does for each of its methods."""

import dataclasses
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from maxengine._checkpoint.saving import Saveable, wait_for_saves
from maxengine._checkpoint.store import PathLike
from maxengine._diagnosis.diagnosis import Diagnosis, diagnose
from maxengine._fit.callbacks import Callbacks
from maxengine._fit.fit import fit
from maxengine._fit.plan import Checkpoints, Plan
from maxengine._history.history import History
from maxengine._host import inspection, out_of_memory, setup
from maxengine._host.interface import EngineBase, Handle
from maxengine._host.misuse import ModuleIds, refuse_split_modules
from maxengine._host.totals import combine_aux, combine_evaluations
from maxengine._numerics.metrics import EvalMetrics, StepMetrics, html_table
from maxengine._numerics.norm import PyTree
from maxengine._numerics.spikes import SpikeRule
from maxengine._sharding.mesh import Placement
from maxengine._sharding.placing import place_batch
from maxengine._sharding.replicas import check_same_batch, evened
from maxengine._state.batch import Batch, check_iterable
from maxengine._state.graph import Graph, is_abstract, notes_on, refuse_transform, under_transform
from maxengine._state.options import ASSIGNABLE, Options
from maxengine._state.parts import TRAINABLE, parts_of, source_of
from maxengine._state.sampled import Sampled
from maxengine._step import staging, step
from maxengine._step.averaging import OnAverage
from maxengine._step.loss import in_eval_mode
from maxengine._step.skip_state import SkipState

M = TypeVar("M", bound=nnx.Pytree)

_FIXED = {"tx", "wrt", "batch_spec", "strategy", *Options.__annotations__} - set(ASSIGNABLE)
_USE_MICROBATCHES = "Use train_step with num_microbatches there."


def _option(name: str) -> Any:
    return property(lambda self: getattr(self._options, name), doc=f"The option `{name}`.")


class Engine(nnx.Pytree, EngineBase, Generic[M]):
    """Trains a model with a step that leaves no trace of a batch whose loss or gradient is bad.

    Each step deletes the trainable arrays of the one before. Take snapshots with `copy_model`,
    or pass `donate=False`. The methods' examples go on from this one:

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> engine = Engine(model, optax.adam(0.1), lambda model, x: jnp.mean(model(x) ** 2))
    >>> batch = jnp.ones((4, 2))
    >>> bool(engine.train_step(batch * jnp.nan).skipped)
    True

    Args:
      model: The NNX module to train, in place.
      tx: An optax transformation. It sees weights and gradients in at least float32.
      loss_fn: A function of `(model, batch)`; see `loss`. A subclass may override that instead.
      wrt: An NNX filter for the variables to train. By default every `nnx.Param` of the model,
        except a base that `load` has put adapters on.
      clip_norm: The global gradient norm to clip to.
      skip_spikes: True or a `SpikeRule`, to skip spikes in the loss, the gradient norm and the
        batch statistics. Statistics that would be wrecked are skipped regardless.
      max_consecutive_skips: After this many skips in a row, `TrainingStalled` is raised.
      num_microbatches: How many parts each batch is split into, to save memory.
      grad_dtype: The dtype in which gradients are summed. By default at least float32.
      donate: Whether a step reuses the memory of the weights and the optimizer's state.
      mesh: The devices to train on. By default that of `load` or `jax.set_mesh`, else one device.
      batch_spec: How batches are split over the mesh. By default rows over all axes but "model".
      strategy: For state with no layout of its own: "ddp" replicates it, "zero1" shards the
        optimizer's, and "fsdp" shards the weights too.
      check_updates: Whether to skip a step that would leave a weight or a moment non-finite.
      average_weights: The decay of an exponential moving average (EMA) of the weights, such
        as 0.999, or an optax schedule of it.
      stochastic_rounding: Whether half-precision weights and moments round up or down at random,
        so that small updates add up. By default, only if a trained weight is in half precision.
      loss_scaling: Whether to scale the loss dynamically, so that float16 gradients survive.
        By default, only if the step computes in float16.
      reduce_once: Whether gradients cross devices once a step, and not once a microbatch. Each
        batch shard is then a microbatch of its own.
      offload_optimizer: Whether the optimizer's state lives in the host's memory between steps.

    Attributes:
      traced_methods: The methods that a step calls. Redefining one compiles the step again.
    """

    __slots__ = ()
    model: M
    traced_methods: ClassVar[tuple[str, ...]] = ("loss",)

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
        wrt: nnx.filterlib.Filter = TRAINABLE,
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
        setup.check_arguments(model, tx, loss_fn, type(self).loss is not Engine.loss)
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
        mesh = mesh or next((x.mesh for x in parts_of(model).values() if x.mesh), None)
        self._placement = Placement.create(mesh, batch_spec, strategy)
        self.step = nnx.Variable(jnp.zeros((), jnp.int32))
        has_batch_stats = any(isinstance(x, nnx.BatchStat) for x in Graph(model).leaves.values())
        self.skip_state = SkipState(self._options, has_batch_stats=has_batch_stats)
        self._module_ids = ModuleIds(model)
        with out_of_memory.explained(out_of_memory.OF_AN_OPTIMIZER):
            setup.attach_optimizer(Handle(self), tx, wrt)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in EngineBase.__slots__:
            return object.__setattr__(self, name, value)
        if name == "mesh" or (name in ASSIGNABLE and "skip_state" not in vars(self)):
            raise AttributeError(
                f"{name} cannot be assigned here. Pass it to Engine or super().__init__, as "
                f"{name}=..., or give an attribute of your own another name."
            )
        if name in ASSIGNABLE:
            self._options = dataclasses.replace(self._options, **{name: value})
            self.skip_state.resize(self._options)
            return
        is_taken = "optimizer" not in vars(self) or name in vars(self) or hasattr(type(self), name)
        if name in _FIXED and not is_taken:
            raise AttributeError(
                f"{name} is fixed when an engine is built. Build a new Engine. A subclass that "
                "wants this name for itself must set it before it calls super().__init__."
            )
        replaces_variable = isinstance(vars(self).get(name), nnx.Variable)
        if replaces_variable and not isinstance(value, nnx.Variable | dataclasses.Field):
            raise TypeError(
                f"engine.{name} is an nnx.Variable, which assigning would replace. "
                f"Write `engine.{name}[...] = value` instead."
            )
        super().__setattr__(name, value)
        if isinstance(value, nnx.Module) and "optimizer" in vars(self) and under_transform():
            setup.note_shared_arrays(Handle(self))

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
        return in_eval_mode(inspection.copy_model(Handle(self), averaged=True))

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

    def check_data_source(self, source: object, trains: bool) -> None:
        """Refuses data that was made for another model or engine. A subclass may add to that.

        >>> engine.check_data_source([batch], trains=True)

        Args:
          source: What was given to `fit` or `evaluate`. In a loop of your own it is what made the
            batch, if that is `chat_batches`, `text_batches` or `rollouts`.
          trains: False if it is only evaluated.
        """
        if isinstance(source, Sampled) and source.engine is not self:
            raise ValueError(
                "These rollouts were made for another engine, whose model and temperature they "
                "sample. Call rollouts again with this one. To use the other's answers on purpose, "
                "copy each batch with jax.tree.map(np.array, batch)."
            )
        if len(parts := parts_of(self.model)) == 1:  # Of several, the data may be for any.
            next(iter(parts.values())).accept_data(source, trains)

    def batch_for_loss(self, batch: PyTree, stacked: bool) -> PyTree:
        """Lets a subclass rearrange a batch on the host, as by padding it to one of a few shapes.

        >>> engine.batch_for_loss(batch, stacked=False) is batch
        True

        Args:
          batch: This process's rows, after `check_batch`. `predict` does not call this.
          stacked: Whether every array has a leading axis of steps, as in `train_steps`.

        Returns:
          The batch that `loss` is given. By default this one.
        """
        return batch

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
          batch: Any tree of scalars, and of arrays whose first axis counts rows.

        Returns:
          The step's metrics. Reading one waits for the step.

        Raises:
          TrainingStalled: If the step before last reached `max_consecutive_skips`. This batch
            has not been used then.
        """
        return self._train(step.train_step, batch, stacked=False)

    def train_steps(self, batches: PyTree) -> StepMetrics:
        """Takes the steps that `train_step` would, in one call. That speeds up small models.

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
        return self._host.accumulate(flat, self._options.may_donate)

    def update(self) -> StepMetrics:
        """Takes one guarded step over all that `forward_backward` has added.

        >>> _ = engine.forward_backward(batch[:1]), engine.forward_backward(batch)
        >>> float(engine.update().weight)
        5.0

        Returns:
          The metrics of those batches together.
        """
        refuse_transform("update", _USE_MICROBATCHES)
        runner = Handle(self).bind()
        if runner.pending is None:
            raise RuntimeError("update() has no gradients to apply. Call forward_backward() first.")
        self._deliver(leave=1)
        with self._placement.context():
            aux = combine_aux(runner.pending_aux)
        metrics = runner.train(step.apply_gradients, runner.pending, self._options.may_donate)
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
        """Computes the loss of a batch in eval mode, with new noise in each call. Changes nothing.

        >>> float(engine.eval_step(0 * batch).loss)
        0.0

        Args:
          batch: As for `train_step`. Its rows need not divide by anything.
          averaged: Whether to use the average that `average_weights` keeps.

        Returns:
          The loss, its weight and its aux.
        """
        return self._forward(step.eval_step, batch, averaged)[0]

    def evaluate(self, batches: Iterable[PyTree], *, averaged: bool = False) -> dict[str, PyTree]:
        """Computes the loss over many batches in eval mode. Changes nothing.

        >>> engine.evaluate([0 * batch, 0 * batch[:1]])
        {'loss': 0.0}

        Args:
          batches: Any iterable of batches. Each gets its own noise, and the same every time.
          averaged: As for `eval_step`.

        Returns:
          The loss, and each aux value that is not per row, combined exactly over all batches.
        """
        refuse_transform("evaluate", "Use eval_step there.")
        check_iterable("batches", batches)
        self.check_data_source(batches, trains=False)
        if isinstance(batches, Sampled):
            batches = batches.for_evaluation(averaged)
        if self._placement.spans_processes:
            batches = evened(self._placement, batches)
        results = (self._forward(step.eval_step, x, averaged, i) for i, x in enumerate(batches))
        return combine_evaluations(reductions for _, reductions in results)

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
        return self._forward(step.Predict(fn), batch, averaged)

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
        handle = Handle(self)
        if batch is not None:
            flat = self._prepare(batch, 1)
        else:
            handle.report()  # Any stall is left for the next step to raise.
            if (last := self._host.reporter.last_skipped) is None:
                raise ValueError(
                    "No step has been skipped, so there is no batch to look at. Pass one."
                )
            if (skipped := last[0].batch_at(last[1])) is None:
                raise ValueError(
                    "The last skipped step was an update() over several batches, which are not "
                    "kept. Pass each of them to diagnose."
                )
            flat = self._place(skipped, 1)
        return diagnose(self._host, flat, handle.cause_of_skip)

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
        return inspection.copy_model(Handle(self), averaged)

    def lower(self, batch: PyTree) -> jax.stages.Lowered:
        """Lowers `train_step`, as `jax.jit(...).lower` does.

        >>> "train_step" in engine.lower(batch).compile().as_text()
        True

        Args:
          batch: A batch, or `jax.ShapeDtypeStruct`s in its place.

        Returns:
          The lowered program.
        """
        flat = self._place(self._rearranged(Batch.of(batch)), self.num_microbatches)
        return self._host.lower(flat, self._options.may_donate)

    def memory_report(self, batch: PyTree) -> dict[str, int]:
        """Compiles `train_step`, and finds the bytes that it needs on each device.

        On an engine built under `nnx.eval_shape`, nothing is allocated.

        >>> engine.memory_report(batch)["parameters"]
        12

        Args:
          batch: A batch, or `jax.ShapeDtypeStruct`s in its place.

        Returns:
          The bytes of "parameters", "optimizer_state", "other_state", "temporaries" and "total".
          If anything is offloaded, "host" has those in the host's memory, which are in no other.
        """
        flat = self._place(self._rearranged(Batch.of(batch)), self.num_microbatches)
        compiled, buffers = self._host.compiled(flat, self._options.may_donate)
        return inspection.memory_report(self._host, compiled, buffers)

    def wait(self) -> None:
        """Finishes all steps and saves, and delivers their warnings and errors.

        >>> _ = engine.train_step(batch)
        >>> engine.wait()
        """
        wait_for_saves(self)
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
          directory: A path on a local or shared file system, or a gs:// URL. Not that of a run.
          extra: JSON data for `restore` to return.
          keep: How many of the latest checkpoints to keep. By default all.
          include_frozen: False leaves the model's frozen weights out, such as the base under LoRA.
          overwrite: Whether to delete later steps, and another run's copy of this one.
        """
        refuse_transform("save")
        options = {"keep": keep, "overwrite": overwrite}
        step = Handle(self).current_step()
        Saveable(self).save(directory, step, extra, include_frozen, **options)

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
        return Saveable(self).restore(directory, step, missing_ok)

    def fit(
        self,
        batches: Iterable[PyTree] | Callable[[int], Iterable[PyTree]],
        *,
        epochs: int | types.EllipsisType | None = ...,
        until_step: int | None = None,
        checkpoints: Checkpoints | None = None,
        eval_batches: Iterable[PyTree] | Mapping[str, Iterable[PyTree]] | None = None,
        eval_every: int | None = None,
        callbacks: Iterable[Callable[[Self, StepMetrics], object]] = (),
        progress: bool = True,
        steps_per_call: int = 1,
        on_damage: Literal["warn", "rollback", "raise"] | None = None,
    ) -> History:
        """Takes a step on each batch of each epoch.

        >>> history = engine.fit([batch] * 2, epochs=2, progress=False)
        >>> history["step"].tolist(), history["epoch"].tolist()
        ([1, 2, 3, 4], [0, 0, 1, 1])

        Args:
          batches: Any iterable of batches, or a function of the epoch (from 0) that returns one.
          epochs: How many passes the run makes in all, or None for no limit. By default 1, or no
            limit if `until_step` is given and the data can be read again.
          until_step: Stops when `engine.step` gets here, if the epochs last that long.
          checkpoints: Saves the run, resumes it, rolls it back, and stops it on SIGTERM.
          eval_batches: Batches to evaluate, or a dict of named sets of them. The results join
            `metrics.aux` as "eval/loss" and so on, or as "eval/<name>/loss".
          eval_every: The number of steps between evaluations. By default each epoch ends with
            one. The last step is always evaluated.
          callbacks: Functions of `(engine, metrics)` to call after each step.
          progress: Whether to show a progress bar.
          steps_per_call: How many steps to take in one `train_steps`. Callbacks are still called
            for each step, but see the engine as it is after all of them.
          on_damage: What to do when a finite loss rises far above its level. By default "warn".

        Returns:
          The metrics and the events of this call, or of the whole run if it was restored.

        Raises:
          SystemExit: With status 143 on SIGTERM, once the run has been saved.
        """
        refuse_transform("fit", "Use train_step there.")
        self._host.refuse_pending("fit")
        plan = Plan(
            engine=self,
            batches=batches,
            epochs=epochs,
            until_step=until_step,
            checkpoints=checkpoints,
            eval_batches=eval_batches,
            eval_every=eval_every,
            callbacks=Callbacks(callbacks),
            steps_per_call=steps_per_call,
            on_damage="warn" if on_damage is None else on_damage,
        )
        for held_out in plan.eval_sets.values():
            self.check_data_source(held_out, trains=False)
        self.check_data_source(batches, trains=True)
        return fit(plan, progress)

    @property
    def last_history(self) -> History | None:
        """The history of the latest `fit`, even one that Ctrl-C or an error cut short."""
        return notes_on(self).get("history")

    def __repr__(self) -> str:
        summary = inspection.summary(Handle(self))
        lines = "".join(f"\n  {key}: {text}" for key, text in summary.items())
        return f"{type(self).__name__}({lines}\n)"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return html_table(type(self).__name__, inspection.summary(Handle(self)))

    def _train(self, fn: step.StepFunction, batch: PyTree, *, stacked: bool) -> StepMetrics:
        count = self._options.num_microbatches
        if under_transform():
            return self._inline(fn, self._rearranged(Batch.of(batch, stacked)), count=count)[0]
        self._host.refuse_pending(fn.__name__)
        flat = self._prepare(batch, count, stacked)
        self._deliver(leave=1)
        self._host.reporter.note_shapes(flat)
        return self._host.train(fn, flat, self._options.may_donate)

    def _forward(
        self, fn: step.StepFunction, batch: PyTree, averaged: bool, index: int | None = None
    ) -> PyTree:
        """Runs a step function that changes nothing. Equal indices get equal noise."""
        if index is None:
            self._host.forward_calls += 1
        seed = np.uint32([1, self._host.forward_calls] if index is None else [0, index])
        fn = OnAverage(fn) if averaged else fn
        flat = Batch.of(batch) if under_transform() else self._checked_batch(batch)
        flat = self._rearranged(flat) if step.calls_loss(fn) else flat
        if under_transform():
            return self._inline(fn, flat, seed)
        return self._host.forward(fn, self._place(flat, None), seed)

    def _prepare(self, batch: PyTree, count: int, stacked: bool = False) -> Batch:
        """Returns a training batch, checked and placed. Its rows must split into `count` parts."""
        source = source_of(batch)
        if source is not None and source not in self._host.accepted_sources:
            self.check_data_source(source, trains=True)
            self._host.accepted_sources = weakref.WeakSet([source])
        return self._place(self._rearranged(self._checked_batch(batch, stacked)), count)

    def _checked_batch(self, batch: PyTree, stacked: bool = False) -> Batch:
        runner, placement, flat = self._host, self._placement, Batch.of(batch, stacked)
        has_hook = type(self).check_batch is not Engine.check_batch
        is_first_of_many = placement.spans_processes and not (runner.launches or runner.pending)
        if (has_hook or is_first_of_many) and not is_abstract(flat):
            if is_first_of_many:
                check_same_batch(placement, flat)
            for each in flat.steps() if has_hook else ():
                self.check_batch(each.unpack())
        return flat

    def _rearranged(self, flat: Batch) -> Batch:
        if type(self).batch_for_loss is Engine.batch_for_loss:
            return flat
        return flat.rearranged(self.batch_for_loss(flat.unpack(), flat.stacked))

    def _place(self, flat: Batch, count: int | None) -> Batch:
        runner, placement = Handle(self).bind(), self._placement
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
        if count is not None:
            refuse_split_modules(self._module_ids, graph)
        structure = Handle(self).structure(graph)
        changed, result = staging.run_inline(fn, structure, graph.values(), batch, *args)
        try:
            graph.assign(changed)
        except flax.errors.TraceContextError as error:
            error.add_note(
                "Pass the engine to the transformed function, instead of closing over it."
            )
            raise
        return result

    def _deliver(self, leave: int = 0) -> None:
        """Logs the skips of all but the last `leave` calls, and raises if training has stalled."""
        Handle(self).report(leave)
        reporter = self._host.reporter
        if reporter.stall is not None:
            stall, reporter.stall = reporter.stall, None
            self.skip_state.restart_streak()
            raise stall
