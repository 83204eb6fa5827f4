"""Generates training scripts, and runs them with cuts: `python scripts.py SEED DIRECTORY`."""

import itertools
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from helpers import Weights, configure_jax, files_in, snapshot, steps_in
from maxengine import CheckpointError, Checkpoints, Engine, minibatches
from maxengine._checkpoint.writing import finish_writes
from maxengine.callbacks import EarlyStopping, KeepBest, StopTraining

LENGTH = 7


def loss(model, x):
    """Every batch, its order and each edit leave a mark. A 99 kicks the weights, unseen."""
    error = jnp.mean((model.w[0] * model.w[1] - jnp.where(x == 99, 1, x)) ** 2)
    kick = (x == 99).any() * 300 * (model.w[2] - jax.lax.stop_gradient(model.w[2]))
    return (
        model.scale * error + 0.1 * model.rngs.uniform(()) * model.w[0] + jnp.abs(model.w[2]) - kick
    )


def rows(stage, epoch):
    x = np.random.default_rng([stage, epoch]).normal(1, 0.3, (LENGTH, 2))
    x[3] = np.nan  # A skip in every epoch.
    x[5, 0] = 99 if epoch == 2 else x[5, 0]  # See `loss`.
    return np.float32(x)


class Reshuffling:
    """A loader that counts its own epochs, and keeps that in its state."""

    def __init__(self, stage, tick):
        self.stage, self.tick, self.epoch, self.index = stage, tick, 0, 0

    def __iter__(self):
        while self.index < LENGTH:
            self.tick("loader")
            self.index += 1
            yield rows(self.stage, self.epoch)[self.index - 1]
        self.epoch, self.index = self.epoch + 1, 0

    def state_dict(self):
        return {"place": (self.epoch, self.index)}

    def load_state_dict(self, state):
        self.epoch, self.index = state["place"]


class Ticking:
    def __init__(self, batches, tick, place):
        self.batches, self.tick, self.place = batches, tick, place

    def __iter__(self):
        for batch in self.batches:
            self.tick(self.place)
            yield batch


class Nudge:
    """A callback with a state, which edits the weights and attributes in its first calls."""

    def __init__(self):
        self.calls = 0

    def __call__(self, engine, metrics):
        self.calls += 1
        if self.calls == 3:
            engine.model.scale, engine.clip_norm = 0.5, 1000.0
        if self.calls in (2, 5):
            engine.model.w[1] += 0.001 * self.calls + float(metrics.aux.get("eval/loss", 0)) / 100

    def get_state(self):
        return self.calls

    def set_state(self, state):
        self.calls = state


def stop_at_a_multiple(engine, metrics):
    if metrics.step % 31 == 0:
        raise StopTraining


def loader(kind, stage, tick):
    if kind == "list":
        return list(rows(stage, 0))
    if kind == "unsized":
        return Ticking(rows(stage, 0), tick, "loader")
    if kind == "function":
        return lambda epoch: iter(Ticking(rows(stage, epoch), tick, "loader"))
    if kind == "minibatches":
        return minibatches(np.nan_to_num(rows(stage, 0)).ravel(), 2, seed=stage)
    return Reshuffling(stage, tick)


def make_engine(rate):
    model = Weights([1.0, 0.5, 0.0])
    model.rngs, model.scale = nnx.Rngs(0), 1.0
    return Engine(model, optax.inject_hyperparams(optax.sgd)(rate), loss)


def run_script(seed, directory, tick):
    """Runs the script that `seed` stands for, and returns all that it saw between and after calls.

    It calls `tick(place)` wherever it may be cut.
    """
    rng, engine, second, seen = (
        np.random.default_rng(seed),
        make_engine(0.05),
        make_engine(0.01),
        [],
    )

    def step_the_second(engine, metrics):
        second.train_step(np.float32([metrics.step % 3, 1]))

    for stage in range(rng.integers(1, 3)):
        kind = rng.choice(
            ["list", "unsized", "function", "function", "minibatches", "stateful", "stateful"]
        )
        every, keep, has_second = (
            int(rng.choice([3, 4, 50])),
            [1, 2, None][rng.integers(3)],
            rng.random() < 0.5,
        )
        also = {"second": second} if has_second else None
        options = {
            "checkpoints": Checkpoints(
                directory / f"stage{stage}", every=every, keep=keep, also=also
            ),
            "steps_per_call": int(rng.choice([1, 1, 3])),
            "eval_batches": Ticking([np.ones(2, np.float32)], tick, "evaluation"),
            "eval_every": [None, 2, 6][rng.integers(3)],
            "on_damage": [None, "rollback", "rollback"][rng.integers(3)],
            "progress": False,
        }
        callbacks = [Nudge(), lambda _, metrics: tick(f"step {metrics.step}"), Nudge()]
        callbacks += [step_the_second] * has_second + [stop_at_a_multiple] * (rng.random() < 0.2)
        if rng.random() < 0.4:
            callbacks.append(KeepBest(directory / f"best{stage}"))
        if rng.random() < 0.2:
            callbacks.append(EarlyStopping(patience=4))
        data, by_steps, start = loader(kind, stage, tick), rng.random() < 0.5, int(engine.step[...])
        for epochs in [1, 5] if rng.random() < 0.25 else [5]:
            totals = {"until_step": start + 7 * epochs - 1} if by_steps else {"epochs": epochs}
            history = engine.fit(data, callbacks=callbacks, **totals, **options)
            seen.append(observed([engine, second], history, directory / f"best{stage}"))
            tick("script")
            if (edit := rng.integers(3)) == 1:
                engine.model.w[0] *= 1.1
            elif edit == 2:
                engine.optimizer.opt_state.hyperparams["learning_rate"][...] *= 0.5
    return seen


def observed(engines, history, best):
    """Returns all that must not depend on where a script was cut, as JSON."""
    timeless = sorted(set(history) - {"steps_per_second", "throughput", "flops_per_second"})
    events = [e for e in history.events if e.kind != "resume" and "SIGTERM" not in e.message]
    return {
        "engines": {name: x.tolist() for name, x in snapshot(engines).items()},
        "attributes": [engines[0].model.scale, engines[0].clip_norm],
        "history": {name: repr(history[name].tolist()) for name in timeless},
        "events": [[e.step, e.kind, e.message.replace(str(best.parent), "")] for e in events],
        "best": steps_in(best) if best.exists() else None,
    }


def finish(seed, directory, tick):
    """Returns what the script saw, or None if it was refused with nothing changed."""
    finish_writes()  # As the exit of the last process would have.
    before = files_in(directory)
    try:
        return run_script(seed, directory, tick)
    except CheckpointError as error:
        assert "gone past" in str(error) and files_in(directory) == before, error
        return None


if __name__ == "__main__":
    configure_jax(devices=1)
    ticks, directory = itertools.count(), Path(sys.argv[2])
    print(json.dumps(finish(int(sys.argv[1]), directory, lambda _: print(next(ticks), flush=True))))
