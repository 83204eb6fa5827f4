"""Generates training scripts, and runs them with cuts: `python scripts.py SEED DIRECTORY`."""

import itertools
import json
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from helpers import Weights, configure_jax, snapshot, steps_in
from maxengine import Checkpoints, Engine, History, minibatches
from maxengine.callbacks import EarlyStopping, KeepBest, StopTraining

LENGTH = 7


def loss(model, x):
    """Every batch, its order and each edit leave a mark on the weights."""
    return jnp.mean((model.w[0] * model.w[1] - x) ** 2) + 0.1 * model.rngs.uniform(()) * model.w[0]


def rows(stage, epoch):
    x = np.random.default_rng([stage, epoch]).normal(1, 0.3, (LENGTH, 2))
    x[3] = np.nan  # A skip in every epoch.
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
    """A callback with a state, which edits the engine."""

    def __init__(self):
        self.calls = 0

    def __call__(self, engine, metrics):
        self.calls += 1
        if self.calls % 4 == 0:
            engine.model.w[1] += 0.001 * self.calls + float(metrics.aux.get("eval/loss", 0)) / 100

    def get_state(self):
        return self.calls

    def set_state(self, state):
        self.calls = state


def stop_at_the_fifth(engine, metrics):
    if metrics.step % 5 == 0:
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


def run_script(seed, directory, tick):
    """Runs the script that `seed` stands for. It calls `tick(place)` wherever it may be cut."""
    rng = np.random.default_rng(seed)
    model = Weights([1.0, 0.5])
    model.rngs = nnx.Rngs(0)
    engine = Engine(model, optax.inject_hyperparams(optax.adam)(0.03), loss)
    for stage in range(rng.integers(1, 3)):
        kind = rng.choice(["list", "unsized", "function", "minibatches", "stateful"])
        every, keep = int(rng.choice([3, 4, 50])), [1, 2, None][rng.integers(3)]
        options = {
            "checkpoints": Checkpoints(directory / f"stage{stage}", every=every, keep=keep),
            "steps_per_call": int(rng.choice([1, 1, 3])),
            "eval_batches": Ticking([np.ones(2, np.float32)], tick, "evaluation"),
            "eval_every": [None, 2, 6][rng.integers(3)],
            "progress": False,
        }
        callbacks = [Nudge(), lambda *_: tick("callback"), Nudge()]
        if rng.random() < 0.4:
            callbacks.append(KeepBest(directory / f"best{stage}"))
        if rng.random() < 0.2:
            callbacks.append(EarlyStopping(patience=2))
        data, by_steps, end = loader(kind, stage, tick), rng.random() < 0.5, int(engine.step[...])
        for call in range(1, rng.integers(2, 4)):
            end += int(rng.integers(3, 10))
            totals = {"until_step": end, "epochs": None} if by_steps else {"epochs": call}
            stops = [stop_at_the_fifth] if call == 1 and rng.random() < 0.2 else []
            engine.fit(data, callbacks=callbacks + stops, **totals, **options)
            tick("script")
            edit = rng.integers(3)
            if edit == 1:
                model.w[0] *= 1.1
            elif edit == 2:
                engine.optimizer.opt_state.hyperparams["learning_rate"][...] *= 0.5
    return engine


def outcome(engine, directory):
    """Returns all that must not depend on where a script was cut."""
    found = {"engine": {name: x.tolist() for name, x in snapshot(engine).items()}}
    for folder in sorted(directory.iterdir()):
        for step in steps_in(folder):
            manifest = json.loads((folder / str(step) / "manifest.json").read_text())
            found[f"{folder.name}/{step}"] = manifest["arrays"]
        if folder.name.startswith("stage"):
            history = History.load(folder)
            timeless = sorted(set(history) - {"steps_per_second", "throughput", "flops_per_second"})
            found[folder.name] = {name: repr(history[name].tolist()) for name in timeless}
            own = (e for e in history.events if e.kind != "resume" and "SIGTERM" not in e.message)
            found[f"{folder.name} events"] = list(map(list, own))
    return found


if __name__ == "__main__":
    configure_jax(devices=1)
    ticks, directory = itertools.count(), Path(sys.argv[2])
    engine = run_script(int(sys.argv[1]), directory, lambda _: print(next(ticks), flush=True))
    print(json.dumps(outcome(engine, directory)))
