"""The engine: it owns the state, and hands each call to the part that does the work."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from maxengine._checkpoint.restoring import restore_engine
from maxengine._checkpoint.saving import Saver, contents_of
from maxengine._checkpoint.store import PathLike
from maxengine._device import step
from maxengine._device.graph import under_transform
from maxengine._device.guards.skip_state import SkipState
from maxengine._device.mesh import Placement
from maxengine._device.options import FixedOptions
from maxengine._diagnosis.diagnosis import Diagnosis, diagnose
from maxengine._host import calls, inspection, setup
from maxengine._host.runner import Runner
from maxengine._loop.fit import Loop
from maxengine._loop.history import History
from maxengine._loop.plan import Plan
from maxengine._loop.resume import Checkpoints, Run
from maxengine._numerics.metrics import EvalMetrics, StepMetrics, html_table
from maxengine._numerics.norm import PyTree
from maxengine._numerics.spikes import SpikeRule

M = TypeVar("M", bound=nnx.Pytree)
T = TypeVar("T")


class _Computed(Generic[T]):
    """A property that a subclass may overwrite, as one written before it existed might."""

    def __init__(self, compute: Callable[[PyTree], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, engine: object, owner: type | None = None) -> T:
        return self if engine is None else self._compute(engine)  # type: ignore[return-value]


class _Hosted:
    """Keeps what is not NNX state in slots, where NNX does not look, so a copy starts with none.

    In attributes it would travel with every copy, and one engine could train another. In a weak
    table it would keep alive any engine whose `loss_fn` refers back to it.
    """

    __slots__ = ("_host", "_last_run", "_saver")
    _host: Runner
    _saver: Saver
    _last_run: Run

    if not TYPE_CHECKING:  # A type checker would take this to allow any attribute.

        def __getattr__(self, name: str) -> object:
            make = {"_host": Runner, "_saver": Saver, "_last_run": Run}.get(name)
            if make is not None:
                object.__setattr__(self, name, make())
            return object.__getattribute__(self, name)


class Engine(nnx.Pytree, _Hosted, Generic[M]):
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
      wrt: An NNX filter for the model's variables to train.
      clip_norm: The global gradient norm to clip to.
      skip_spikes: True or a `SpikeRule`, to skip spikes in the loss, the gradient norm and the
        batch statistics.
      max_consecutive_skips: After this many skips in a row, `TrainingStalled` is raised.
      num_microbatches: How many parts each batch is split into, to save memory.
      grad_dtype: The dtype in which gradients are summed. By default at least float32.
      donate: Whether a step reuses the memory of the weights and the optimizer's state.
      mesh: The devices to train on. By default the mesh of `jax.set_mesh`, else one device.
      batch_spec: How batches are split over the mesh. By default rows over its first axis.
      strategy: For state with no layout of its own: "ddp" replicates it, "zero1" shards the
        optimizer's, and "fsdp" shards the weights too.
      check_updates: Whether to skip a step that would leave a weight or a moment non-finite.
      average_weights: The decay of an exponential average of the weights, such as 0.999.
      stochastic_rounding: Whether half-precision weights and moments round up or down at random,
        so that small updates add up.
      loss_scaling: Whether to scale the loss dynamically, so that float16 gradients survive.
      reduce_once: Whether gradients cross devices once a step, and not once a microbatch. Each
        batch shard is then a microbatch of its own.
      offload_optimizer: Whether the optimizer's state lives in the host's memory between steps.
    """

    __slots__ = ()
    optimizer: nnx.Optimizer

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
        average_weights: float | None = None,
        stochastic_rounding: bool = False,
        loss_scaling: bool = False,
        reduce_once: bool = False,
        offload_optimizer: bool = False,
    ) -> None:
        setup.check_arguments(model, tx, loss_fn, type(self).loss is not Engine.loss)
        self.model, self.loss_fn = model, loss_fn
        self.clip_norm, self.max_consecutive_skips = clip_norm, max_consecutive_skips
        self.num_microbatches, self.grad_dtype, self.donate = num_microbatches, grad_dtype, donate
        self._placement = Placement.create(mesh, batch_spec, strategy)
        self.step = nnx.Variable(jnp.zeros((), jnp.int32))
        self._fixed_options = FixedOptions(
            check_updates=check_updates,
            average_weights=average_weights,
            stochastic_rounding=stochastic_rounding,
            loss_scaling=loss_scaling,
            reduce_once=reduce_once,
            offload_optimizer=offload_optimizer,
        )
        rule, has_batch_stats = setup.spike_rule(skip_spikes), setup.has_batch_stats(model)
        self.skip_state = SkipState(rule, scales_loss=loss_scaling, has_batch_stats=has_batch_stats)
        setup.attach_optimizer(self, tx, wrt)

    def __setattr__(self, name: str, value: object) -> None:
        replaces_variable = isinstance(vars(self).get(name), nnx.Variable)
        if replaces_variable and not isinstance(value, nnx.Variable | dataclasses.Field):
            raise TypeError(
                f"engine.{name} is an nnx.Variable, which assigning would replace. "
                f"Write `engine.{name}[...] = value` instead."
            )
        super().__setattr__(name, setup.checked_option(self, name, value))
        if isinstance(value, nnx.Module) and "optimizer" in vars(self) and under_transform():
            setup.note_shared_arrays(self)

    @property
    def skip_spikes(self) -> SpikeRule | None:
        """The rule in force. Assigning one with another interval empties the window."""
        return self.skip_state.rule

    @skip_spikes.setter
    def skip_spikes(self, value: bool | SpikeRule | None) -> None:
        self.skip_state.rule = setup.spike_rule(value)

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that the engine trains on, or None for one device."""
        return self._placement.mesh

    @_Computed
    def data_shard(self) -> tuple[int, int]:
        """Which part of the data this process loads, as `(index, count)`.

        Processes whose devices are replicas of each other's rows get the same index.
        """
        return self._placement.data_shard

    @_Computed
    def averaged_model(self) -> M:
        """A copy of the model with the averaged weights. In `loss` it is a target network."""
        return inspection.copy_model(self, averaged=True)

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
        return calls.train(self, batch, stacked=False)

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
        return calls.train(self, batches, stacked=True)

    def forward_backward(self, batch: PyTree) -> EvalMetrics:
        """Adds the gradients of a batch to those that `update` will apply.

        >>> float(engine.forward_backward(batch[:3]).weight)
        3.0

        Args:
          batch: As for `train_step`. Its shape may differ from that of the batches before it.

        Returns:
          The loss of this batch alone.
        """
        return calls.forward_backward(self, batch)

    def update(self) -> StepMetrics:
        """Takes one guarded step over all that `forward_backward` has added.

        >>> _ = engine.forward_backward(batch[:1]), engine.forward_backward(batch)
        >>> float(engine.update().weight)
        5.0

        Returns:
          The metrics of those batches together.
        """
        return calls.update(self)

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
        return calls.forward(self, step.eval_step, batch, np.uint32(0), averaged=averaged)[0]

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
        return calls.evaluate(self, batches, averaged)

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
        return calls.forward(self, step.Predict(fn), batch, averaged=averaged)  # type: ignore[arg-type]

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
        return diagnose(self, batch)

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
        return inspection.copy_model(self, averaged)

    def lower(self, batch: PyTree) -> jax.stages.Lowered:
        """Lowers `train_step`, as `jax.jit(...).lower` does.

        >>> "train_step" in engine.lower(batch).compile().as_text()
        True

        Args:
          batch: A batch, or `jax.ShapeDtypeStruct`s in its place.

        Returns:
          The lowered program.
        """
        return calls.lower(self, batch)[0]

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
        lowered, buffers = calls.lower(self, batch)
        return inspection.memory_report(self._host, lowered.compile(), buffers)

    def wait(self) -> None:
        """Finishes all steps and saves, and delivers their warnings and errors.

        >>> _ = engine.train_step(batch)
        >>> engine.wait()
        """
        self._saver.wait()
        calls.wait(self)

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
        contents = contents_of(self, include_frozen)
        self._saver.save(directory, int(self.step[...]), contents, extra, keep, overwrite)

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
        return restore_engine(self, directory, step, missing_ok)

    def fit(
        self,
        batches: Iterable[PyTree],
        *,
        until_step: int | None = None,
        checkpoints: Checkpoints | None = None,
        eval_batches: Iterable[PyTree] | Mapping[str, Iterable[PyTree]] | None = None,
        eval_every: int | None = None,
        callbacks: Iterable[Callable[[Self, StepMetrics], object]] = (),
        progress: bool = True,
        steps_per_call: int = 1,
    ) -> History:
        """Takes a step on each batch.

        >>> history = engine.fit([batch] * 5, progress=False)
        >>> history["step"].tolist()
        [1, 2, 3, 4, 5]

        Args:
          batches: Any iterable of batches.
          until_step: Stops when `engine.step` gets here, if the batches last that long.
          checkpoints: Saves the run, resumes it, rolls it back, and stops it on SIGTERM.
          eval_batches: Batches to evaluate, or a dict of named sets of them. The results join
            `metrics.aux` as "eval/loss" and so on, or as "eval/<name>/loss".
          eval_every: The number of steps between evaluations. The last step is evaluated too.
          callbacks: Functions of `(engine, metrics)` to call after each step.
          progress: Whether to show a progress bar.
          steps_per_call: How many steps to take in one `train_steps`. Callbacks are still called
            for each step, but see the engine as it is after all of them.

        Returns:
          The metrics of these steps.
        """
        calls.refuse_transform("fit", "Use train_step there.")
        options = until_step, checkpoints, eval_batches, eval_every, callbacks, steps_per_call
        return Loop(self, Plan(batches, *options)).fit(progress)

    @property
    def last_history(self) -> History | None:
        """The history of the latest `fit`, even one that Ctrl-C or an error cut short."""
        return self._last_run.history

    def _refuse_unfit_batch(self, batch: PyTree) -> None:
        """Lets `post_training` raise on values that a traced loss could only get wrong."""

    def _fault_in_batch(self, batch: PyTree) -> str | None:
        """Lets `post_training` say, from this process's rows, why a step was not finite."""
        return None

    def __repr__(self) -> str:
        lines = "".join(f"\n  {key}: {text}" for key, text in inspection.summary(self).items())
        return f"{type(self).__name__}({lines}\n)"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return html_table(type(self).__name__, inspection.summary(self))
