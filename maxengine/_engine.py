"""The engine: it owns the state, and wires the parts together."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from maxengine._checkpoint.restoring import restore_engine
from maxengine._checkpoint.saving import Saver
from maxengine._checkpoint.store import PathLike
from maxengine._device.mesh import Placement
from maxengine._device.skip import SkipState
from maxengine._device.step import Predict, eval_step
from maxengine._host import accumulation, inspection, setup
from maxengine._host.host import Host, training_program
from maxengine._loop.fit import Loop, Record
from maxengine._loop.history import History
from maxengine._loop.resume import Checkpoints
from maxengine._numerics.metrics import EvalMetrics, StepMetrics, html_table
from maxengine._numerics.spikes import SpikeRule


class _Hosted:
    """Keeps what is not NNX state in slots, where NNX does not look, so a copy starts with none.

    In attributes it would travel with every copy, and one engine could train another. In a weak
    table it would keep alive any engine whose `loss_fn` refers back to it.
    """

    __slots__ = ("_host", "_last_run", "_saver")
    _host: Host
    _saver: Saver
    _last_run: Record

    if not TYPE_CHECKING:  # A type checker would take this to allow any attribute.

        def __getattr__(self, name: str) -> Any:
            make = {"_host": Host, "_saver": Saver, "_last_run": Record}.get(name)
            if make is not None:
                object.__setattr__(self, name, make())
            return object.__getattribute__(self, name)


class Engine(nnx.Pytree, _Hosted):
    """Trains a model with a step that no batch can corrupt.

    Each step deletes the trainable arrays of the one before. Take snapshots with `copy_model`,
    or pass `donate=False`.

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> engine = Engine(model, optax.adam(0.1), lambda model, x: jnp.mean(model(x) ** 2))
    >>> bool(engine.train_step(jnp.full((4, 2), jnp.nan)).skipped)
    True

    Args:
      model: The NNX module to train, in place.
      tx: An optax transformation. It sees weights and gradients in at least float32.
      loss_fn: A function of `(model, batch)`; see `loss`. A subclass may override that instead.
      wrt: An NNX filter for the model's variables to train.
      clip_norm: The global gradient norm to clip to.
      skip_spikes: True or a `SpikeRule`, to skip spikes in the loss and the gradient norm.
      max_consecutive_skips: After this many skips in a row, `TrainingStalled` is raised.
      num_microbatches: How many parts each batch is split into, to save memory.
      grad_dtype: The dtype in which gradients are summed. By default at least float32.
      donate: Whether a step reuses the memory of the weights and the optimizer's state.
      mesh: The devices to train on. By default the mesh of `jax.set_mesh`, else one device.
      batch_spec: How batches are split over the mesh. By default rows over its first axis.
      strategy: For state with no layout of its own: "ddp" replicates it, "zero1" shards the
        optimizer's, and "fsdp" shards the weights too.
    """

    __slots__ = ()
    optimizer: nnx.Optimizer

    def __init__(
        self,
        model: Any,
        tx: optax.GradientTransformation,
        loss_fn: Callable[[Any, Any], Any] | None = None,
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
    ) -> None:
        setup.check_arguments(model, tx, loss_fn, type(self).loss is not Engine.loss)
        self.model, self.loss_fn = model, loss_fn
        self.clip_norm, self.max_consecutive_skips = clip_norm, max_consecutive_skips
        self.num_microbatches, self.grad_dtype, self.donate = num_microbatches, grad_dtype, donate
        self._placement = Placement.create(mesh, batch_spec, strategy)
        self.step = nnx.Variable(jnp.zeros((), jnp.int32))
        self.skip_state = SkipState(setup.spike_rule(skip_spikes))
        setup.attach_optimizer(self, tx, wrt)

    def __setattr__(self, name: str, value: Any) -> None:
        replaces_variable = isinstance(vars(self).get(name), nnx.Variable)
        if replaces_variable and not isinstance(value, nnx.Variable | dataclasses.Field):
            raise TypeError(
                f"engine.{name} is an nnx.Variable, which assigning would replace. "
                f"Write `engine.{name}[...] = value` instead."
            )
        super().__setattr__(name, setup.checked_option(self, name, value))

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

    def loss(self, model: Any, batch: Any) -> Any:
        """Returns a scalar or a `Mean`, alone or as `(loss, aux_dict)`. Override it freely.

        A scalar is a mean over the batch's rows. In here `self.model is model`. Other state on
        `self` gets no gradient, may be changed, and rolls back when the step is skipped.
        """
        assert self.loss_fn is not None, "This engine has no loss_fn for Engine.loss to call."
        return self.loss_fn(model, batch)

    def train_step(self, batch: Any) -> StepMetrics:
        """Takes one guarded step, and returns without waiting for it.

        Raises:
          TrainingStalled: If the step before last reached `max_consecutive_skips`. This batch
            has not been used then.
        """
        return self._host.train_step(self, batch)

    def forward_backward(self, batch: Any) -> EvalMetrics:
        """Adds the gradients of a batch of any shape to those that `update` will apply."""
        return accumulation.forward_backward(self._host, self, batch)

    def update(self) -> StepMetrics:
        """Takes one guarded step over all that `forward_backward` has added."""
        return accumulation.update(self._host, self)

    def discard_gradients(self) -> None:
        """Drops what `forward_backward` has added, batch statistics included."""
        self._host.pending = None

    def eval_step(self, batch: Any) -> EvalMetrics:
        """Returns the loss of a batch in eval mode. Changes nothing."""
        return self._host.forward(self, eval_step, batch)[0]

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """Returns the exactly weighted mean of the loss, and of each averaged aux value."""
        return accumulation.evaluate(self._host, self, batches)

    def predict(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        """Returns the per-row arrays of `fn(engine, batch)`, run as `eval_step` runs the loss.

        Each `fn` is compiled once, so pass the same function every time, not a new lambda.
        """
        return self._host.forward(self, Predict(fn), batch)

    def copy_model(self) -> Any:
        """Returns a copy of the model that outlives later steps. It shares only frozen arrays."""
        return inspection.copy_model(self)

    def lower(self, batch: Any) -> Any:
        """Lowers `train_step`, as `jax.jit(...).lower` does. Takes ShapeDtypeStructs too."""
        return self._host.lower(self, batch)

    def memory_report(self, batch: Any) -> dict[str, int]:
        """Compiles `train_step`, and returns the bytes that it needs on each device.

        The keys are "parameters", "optimizer_state", "other_state", "temporaries" and "total".
        On an engine built under `nnx.eval_shape`, nothing is allocated.
        """
        compiled, binding = self.lower(batch).compile(), self._host.bind(self)
        return inspection.memory_report(binding, compiled, training_program(self, binding).buffers)

    def wait(self) -> None:
        """Finishes all steps and saves, and delivers their warnings and errors."""
        self._saver.wait()
        self._host.wait(self)

    def save(
        self,
        directory: PathLike,
        *,
        extra: Any = None,
        keep: int | None = None,
        include_frozen: bool = True,
        overwrite: bool = False,
    ) -> None:
        """Starts to save all of the engine's state as `directory/<step>`, atomically.

        If the write fails, the next `save`, `restore` or `wait` raises `CheckpointError`.

        Args:
          directory: A path on a local or shared file system.
          extra: JSON data for `restore` to return.
          keep: How many of the latest checkpoints to keep. By default all.
          include_frozen: False leaves frozen weights out, such as the base under LoRA.
          overwrite: Whether to delete later steps, and another run's copy of this one.
        """
        accumulation.refuse_transform("save", "Call it outside.")
        self._host.refuse_pending("save")
        binding = self._host.bind(self)
        self._saver.save(binding, directory, extra, keep, include_frozen, overwrite)

    def restore(
        self, directory: PathLike, *, step: int | None = None, missing_ok: bool = False
    ) -> Any:
        """Loads a checkpoint onto this engine's devices, and returns its `extra`.

        By default the step is the latest that is undamaged. With `missing_ok`, finding no such
        checkpoint returns None. On `CheckpointError` the engine is unchanged.
        """
        accumulation.refuse_transform("restore", "Call it outside.")
        return restore_engine(self._host, self._saver, self, directory, step, missing_ok)

    def fit(
        self,
        batches: Iterable[Any],
        *,
        until_step: int | None = None,
        checkpoints: Checkpoints | None = None,
        eval_batches: Iterable[Any] | None = None,
        eval_every: int | None = None,
        callbacks: Iterable[Callable[[Any, StepMetrics], Any]] = (),
        progress: bool = True,
    ) -> History:
        """Calls `train_step` on each batch, and returns the metrics of these steps.

        Args:
          batches: Any iterable of batches.
          until_step: Stops when `engine.step` gets here, if the batches last that long.
          checkpoints: Saves the run, resumes it if it was saved before, and stops on SIGTERM.
          eval_batches: Batches to evaluate. The results join `metrics.aux` as "eval/...".
          eval_every: The number of steps between evaluations. By default, once at the end.
          callbacks: Functions of `(engine, metrics)` to call after each step.
          progress: Whether to show a progress bar.
        """
        accumulation.refuse_transform("fit", "Use train_step there.")
        loop = Loop(self, batches, until_step, checkpoints, eval_batches, eval_every, callbacks)
        return loop.run(self._last_run, progress)

    @property
    def last_history(self) -> History | None:
        """The history of the latest `fit`, even one that Ctrl-C or an error cut short."""
        return self._last_run.history

    def __repr__(self) -> str:
        lines = "".join(f"\n  {key}: {text}" for key, text in inspection.summary(self).items())
        return f"{type(self).__name__}({lines}\n)"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return html_table(type(self).__name__, inspection.summary(self))
