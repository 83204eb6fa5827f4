"""The engine: its core, and `fit`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, Self

from maxengine._core import Core, M
from maxengine._loop.fit import fit
from maxengine._loop.history import History
from maxengine._loop.plan import Checkpoints, Plan
from maxengine._loop.run import Session
from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree
from maxengine._runtime.graph import refuse_transform


class Engine(Core[M]):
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
        batch statistics. Statistics that would be wrecked are skipped regardless.
      max_consecutive_skips: After this many skips in a row, `TrainingStalled` is raised.
      num_microbatches: How many parts each batch is split into, to save memory.
      grad_dtype: The dtype in which gradients are summed. By default at least float32.
      donate: Whether a step reuses the memory of the weights and the optimizer's state.
      mesh: The devices to train on. By default the mesh of `jax.set_mesh`, else one device.
      batch_spec: How batches are split over the mesh. By default rows over its first axis.
      strategy: For state with no layout of its own: "ddp" replicates it, "zero1" shards the
        optimizer's, and "fsdp" shards the weights too.
      check_updates: Whether to skip a step that would leave a weight or a moment non-finite.
      average_weights: The decay of an exponential average of the weights, such as 0.999, or an
        optax schedule of it.
      stochastic_rounding: Whether half-precision weights and moments round up or down at random,
        so that small updates add up. By default they do if a trained weight is in half precision.
      loss_scaling: Whether to scale the loss dynamically, so that float16 gradients survive.
        By default it is if the step computes in float16.
      reduce_once: Whether gradients cross devices once a step, and not once a microbatch. Each
        batch shard is then a microbatch of its own.
      offload_optimizer: Whether the optimizer's state lives in the host's memory between steps.
    """

    __slots__ = ()

    def fit(
        self,
        batches: Iterable[PyTree] | Callable[[int], Iterable[PyTree]],
        *,
        epochs: int | None = 1,
        until_step: int | None = None,
        checkpoints: Checkpoints | None = None,
        eval_batches: Iterable[PyTree] | Mapping[str, Iterable[PyTree]] | None = None,
        eval_every: int | None = None,
        callbacks: Iterable[Callable[[Self, StepMetrics], object]] = (),
        progress: bool = True,
        steps_per_call: int = 1,
        on_damage: Literal["raise", "warn"] = "raise",
    ) -> History:
        """Takes a step on each batch of each epoch.

        >>> history = engine.fit([batch] * 2, epochs=2, progress=False)
        >>> history["step"].tolist(), history["epoch"].tolist()
        ([1, 2, 3, 4], [0, 0, 1, 1])

        Args:
          batches: Any iterable of batches, or a function of the epoch (from 0) that returns one.
          epochs: How many passes the run makes in all. None repeats them without end.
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
          on_damage: What happens when the weights are damaged and cannot be rolled back: "raise"
            raises `TrainingStalled`, and "warn" trains on.

        Returns:
          The metrics and the events of this call.

        Raises:
          SystemExit: With status 143 on SIGTERM, once the run has been saved.
        """
        refuse_transform("fit", "Use train_step there.")
        plan = Plan(
            batches=batches,
            epochs=epochs,
            until_step=until_step,
            checkpoints=checkpoints,
            eval_batches=eval_batches,
            eval_every=eval_every,
            callbacks=callbacks,
            steps_per_call=steps_per_call,
            on_damage=on_damage,
        )
        if not hasattr(self, "_session"):
            object.__setattr__(self, "_session", Session())
        return fit(self, plan, self._session, progress)

    @property
    def last_history(self) -> History | None:
        """The history of the latest `fit`, even one that Ctrl-C or an error cut short."""
        return self._session.history if hasattr(self, "_session") else None
