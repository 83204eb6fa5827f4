"""The steps that are compared. Each function returns a `Runner`, or None if it has none."""

import functools
import importlib.util
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from maxengine import Engine
from timing import Runner
from workloads import Workload, optimizer


def floor(work: Workload) -> Runner:
    """An unguarded AdamW step under bare `jax.jit`, on donated flat arrays."""
    graphdef, trainable, *rest = nnx.split(work.make_model(), work.wrt, ...)
    (params, treedef), (frozen, rest_treedef) = jax.tree.flatten(trainable), jax.tree.flatten(rest)
    tx, count, batch, layouts = optimizer(), work.num_microbatches, work.batch, None
    state = params, tx.init(params), [jnp.copy(x) for x in params if work.decay]
    if (mesh := work.mesh) is not None:

        def largest_axis(x: jax.Array) -> jax.NamedSharding:
            spec = [*[None] * x.shape.index(max(x.shape)), "data"] if x.ndim else []
            return jax.NamedSharding(mesh, jax.P(*spec))

        layouts = jax.tree.map(largest_axis, state)
        state = jax.device_put(state, layouts)
        batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(layouts, None))
    def step(state: Any, frozen: list[jax.Array], batch: jax.Array) -> tuple[Any, jax.Array]:
        params, opt_state, average = state

        @jax.value_and_grad
        def loss_and_grads(params: Any, batch: jax.Array) -> jax.Array:
            states = jax.tree.unflatten(treedef, params), *jax.tree.unflatten(rest_treedef, frozen)
            model = nnx.merge(graphdef, *states)
            return work.loss(model, batch) / count

        def add(total: Any, microbatch: jax.Array) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, loss_and_grads(params, microbatch)), None

        if count == 1:
            loss, grads = loss_and_grads(params, batch)
        else:
            zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
            (loss, grads), _ = jax.lax.scan(add, zeros, batch.reshape(count, -1, *batch.shape[1:]))
        updates, opt_state = tx.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        if work.decay:
            average = optax.incremental_update(params, average, 1 - work.decay)
        return (params, opt_state, average), loss

    def run(steps: int) -> None:
        nonlocal state
        for _ in range(steps):
            state, _ = step(state, frozen, batch)
        jax.block_until_ready(state)

    return run


def guarded_engine(work: Workload, **options: Any) -> Engine:
    return Engine(
        work.make_model(),
        optimizer(),
        work.loss,
        wrt=work.wrt,
        clip_norm=1.0,
        skip_spikes=True,
        num_microbatches=work.num_microbatches,
        mesh=work.mesh,
        strategy="ddp" if work.mesh is None else "fsdp",
        **options,
    )


def maxengine(work: Workload, **options: Any) -> Runner:
    """The engine, with clipping and spike skipping on."""
    engine, batch = guarded_engine(work, **options), work.batch
    count = work.steps_per_call
    block = jnp.stack([batch] * count)
    if work.mesh is not None:
        batch = jax.device_put(batch, jax.NamedSharding(work.mesh, jax.P("data")))

    def run(steps: int) -> None:
        for _ in range(steps // count):
            engine.train_steps(block) if count > 1 else engine.train_step(batch)
        engine.wait()
        if any(engine.skip_state.counts[...].tolist()[1:]):
            raise RuntimeError("A step was skipped, which would flatter the engine.")

    return run


def recipe(work: Workload) -> Runner | None:
    """`nnx.jit` with optax's `clip_by_global_norm` and `apply_if_finite`, and donation."""
    if work.num_microbatches > 1 or work.steps_per_call > 1 or work.mesh is not None:
        return None
    model, tx = work.make_model(), optax.chain(optax.clip_by_global_norm(1.0), optimizer())
    opt = nnx.Optimizer(model, optax.apply_if_finite(tx, 100), wrt=work.wrt)

    # Under LoRA, donating the model would delete the base that the contenders share.
    @nnx.jit(donate_argnums=(0, 1) if work.wrt is nnx.Param else 1)
    def step(model: Any, opt: nnx.Optimizer, batch: jax.Array) -> jax.Array:
        loss, grads = nnx.value_and_grad(work.loss, argnums=nnx.DiffState(0, work.wrt))(
            model, batch
        )
        opt.update(model, grads)
        return loss

    def run(steps: int) -> None:
        jax.block_until_ready([step(model, opt, work.batch) for _ in range(steps)])

    return run


def tunix(work: Workload) -> Runner | None:
    """Tunix's `PeftTrainer` with clipping, through its own loop, with no logging or saving."""
    if (
        work.mesh is not None
        or work.steps_per_call > 1
        or importlib.util.find_spec("tunix") is None
    ):
        return None
    from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

    config = TrainingConfig(
        eval_every_n_steps=10**9,
        gradient_accumulation_steps=work.num_microbatches,
        metrics_logging_options=None,
    )
    tx = optax.chain(optax.clip_by_global_norm(1.0), optimizer())
    trainer = PeftTrainer(work.make_model(), tx, config)
    trainer.with_loss_fn(lambda model, batch: work.loss(model, batch))
    trainer.is_managed_externally = True  # Or each call would skip the batches of earlier ones.
    count = work.num_microbatches
    parts = [{"batch": jax.tree.map(lambda x, i=i: x[i::count], work.batch)} for i in range(count)]

    def run(steps: int) -> None:
        trainer.train(itertools.islice(itertools.cycle(parts), steps * len(parts)))

    return run
