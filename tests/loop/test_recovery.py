"""Damaged weights are undone, bad data costs no training, and a run is never lost."""

import contextlib
import functools
import itertools
import signal

import numpy as np
import optax
import pytest
from flax import nnx

import healthy
from helpers import (
    MLP,
    add_noise,
    assert_same_bits,
    at,
    compilations,
    make_batch,
    make_engine,
    make_mesh,
    mse,
    poisoned,
    rollbacks,
    snapshot,
    steps_in,
)
from maxengine import Checkpoints, Engine, TrainingStalled, restore_model

HELD_OUT = make_batch(10**6, rows=256)
GOOD = 0.15  # A trained model is under this on HELD_OUT, and an untrained one over 1.
clean = functools.cache(make_batch)


def data(steps, change=lambda step, batch: batch):
    return [change(step, clean(step)) for step in range(1, steps + 1)]


def scaled(batch, factor):
    return batch | {"y": factor * batch["y"]}


def held_out_loss(model):
    return float(mse(model, HELD_OUT))


def alarms(warnings):
    return [warning for warning in warnings if "damaged" in warning or "Rolled" in warning]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"skip_spikes": True},
        lambda: {},
        lambda: {"steps_per_call": 10},
        lambda: {"mesh": make_mesh(data=4), "strategy": "fsdp", "steps_per_call": 2},
    ],
    ids=["spikes", "plain", "blocks", "mesh"],
)
def test_sudden_finite_damage_is_rolled_back(tmp_path, options, warnings_of):
    options = options()
    steps_per_call, engine = options.pop("steps_per_call", 1), make_engine(**options)
    engine.fit(
        data(300),
        checkpoints=Checkpoints(tmp_path, every=50, max_rollbacks=3),
        callbacks=[at(220, lambda: add_noise(engine.model, 30))],
        steps_per_call=steps_per_call,
    )
    assert rollbacks(warnings_of()) == [200] and engine.evaluate([HELD_OUT])["loss"] < GOOD
    # Five losses made the case, and the data went on after the steps that were in flight.
    assert engine.step[...] == 200 + 300 - {1: 227, 2: 228, 10: 240}[steps_per_call]


@pytest.mark.slow
def test_gradual_damage_is_rolled_back_to_before_it_began(tmp_path, warnings_of):
    engine, drifting = make_engine(tx=optax.adam(3e-3)), itertools.count()

    def drift(engine, metrics):
        if metrics.step >= 300 and next(drifting) < 60 and not rollbacks(warnings_of()):
            engine.model.last.bias[...] += 0.06

    checkpoints = Checkpoints(tmp_path, every=10, keep=1, max_rollbacks=1)
    engine.fit(data(400), checkpoints=checkpoints, callbacks=[drift])
    [step] = rollbacks(warnings_of())
    assert 290 <= step <= 310 and held_out_loss(engine.model) < GOOD


@pytest.mark.parametrize("ruined_at", [150, 198])
@pytest.mark.parametrize("budget", [0, 1, None])
@pytest.mark.slow
def test_weights_ruined_near_the_end_are_rolled_back_or_raise(tmp_path, ruined_at, budget):
    engine = make_engine()
    options = {
        "checkpoints": None
        if budget is None
        else Checkpoints(tmp_path, every=25, keep=1, max_rollbacks=budget),
        "callbacks": [at(ruined_at, lambda: add_noise(engine.model, 1e25))],
    }
    if budget:
        engine.fit(data(200), **options)
        assert held_out_loss(engine.model) < GOOD
    else:
        with pytest.raises(TrainingStalled, match=r"weights (are|that were) damaged"):
            engine.fit(data(200), **options)


@pytest.mark.parametrize("size", [30, 1e25])
def test_without_a_budget_a_good_checkpoint_is_kept_and_named(tmp_path, size, warnings_of):
    engine, checkpoints = make_engine(), Checkpoints(tmp_path, every=25, max_rollbacks=0)
    callbacks = [at(60, lambda: add_noise(engine.model, size))]
    with pytest.raises(TrainingStalled, match="Step 50 is from before"):
        engine.fit(data(200), checkpoints=checkpoints, callbacks=callbacks)
    assert f"fork_from='{tmp_path}/50'" in alarms(warnings_of())[0]
    assert held_out_loss(restore_model(tmp_path, MLP(), step=50)) < GOOD
    # With a budget, the next run undoes it.
    engine = make_engine()
    engine.fit(data(260), checkpoints=Checkpoints(tmp_path, every=25, max_rollbacks=1))
    assert rollbacks(warnings_of()) == [50] and held_out_loss(engine.model) < GOOD


@pytest.mark.parametrize("skip_spikes", [False, True])
@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.slow
def test_harder_data_costs_no_training(tmp_path, skip_spikes, saves, warnings_of):
    batches = data(600, lambda step, batch: scaled(batch, 20 if step > 200 else 1))
    engine, plain = make_engine(skip_spikes=skip_spikes), make_engine(skip_spikes=skip_spikes)
    checkpoints = Checkpoints(tmp_path, every=100, max_rollbacks=3) if saves else None
    engine.fit(batches, checkpoints=checkpoints)
    assert not alarms(warnings_of())
    for batch in batches:
        plain.train_step(batch)
    assert_same_bits(snapshot(engine), snapshot(plain))


@pytest.mark.slow
def test_corrupt_data_that_damages_the_weights_is_undone_once_it_ends(tmp_path, warnings_of):
    batches = data(260, lambda step, batch: scaled(batch, -50 if 160 < step <= 200 else 1))
    engine = make_engine(tx=optax.adam(3e-2))
    engine.fit(batches, checkpoints=Checkpoints(tmp_path, every=10, keep=1, max_rollbacks=1))
    assert rollbacks(warnings_of()) in ([150], [160]) and held_out_loss(engine.model) < GOOD


@pytest.mark.parametrize("budget", [0, 2])
def test_a_stall_on_nan_data_keeps_the_trained_model(tmp_path, budget):
    batches = data(170, lambda step, batch: poisoned(batch) if step > 150 else batch)
    engine = make_engine(max_consecutive_skips=20)
    with contextlib.nullcontext() if budget else pytest.raises(TrainingStalled, match="data is at"):
        engine.fit(batches, checkpoints=Checkpoints(tmp_path, every=150, max_rollbacks=budget))
    assert steps_in(tmp_path)[-2:] == [150, 170]
    assert held_out_loss(engine.model) == held_out_loss(restore_model(tmp_path, MLP())) < GOOD


@pytest.mark.parametrize("fault", ["weights", "data"])
@pytest.mark.slow
def test_sigterm_or_a_crash_near_a_stall_changes_nothing(tmp_path, fault):
    def loss(model, batch):
        return mse(model, batch) * batch["scale"]

    def change(step, batch):
        if fault == "data":
            return (poisoned(batch) if 12 < step < 21 else batch) | {"scale": 1.0}
        return batch | {"scale": 1e18 if step == 12 else 1.0}

    def run(folder, *callbacks):
        engine = make_engine(tx=optax.sgd(0.05), loss_fn=loss, max_consecutive_skips=3)
        checkpoints = Checkpoints(tmp_path / folder, every=8, max_rollbacks=2)
        engine.fit(data(24, change), callbacks=callbacks, checkpoints=checkpoints)
        return snapshot(engine)

    def crash():
        raise OSError

    expected = run("whole")
    assert (expected["['step']"] < 24) == (fault == "weights")
    for step in 14, 15, 16:
        with pytest.raises(SystemExit):
            run(f"term{step}", at(step, lambda: signal.raise_signal(signal.SIGTERM)))
        assert_same_bits(run(f"term{step}"), expected)
    with pytest.raises(OSError):
        run("crash", at(16, crash))
    assert_same_bits(run("crash"), expected)


def test_a_stall_at_a_checkpoint_is_examined_once(tmp_path):
    batches = data(8, lambda step, batch: poisoned(batch) if step > 5 else batch)
    with pytest.raises(TrainingStalled) as caught:
        make_engine(max_consecutive_skips=3).fit(
            batches, checkpoints=Checkpoints(tmp_path, every=8, max_rollbacks=0)
        )
    assert len(caught.value.__notes__) == 1


def test_a_healthy_run_compiles_only_its_step_and_a_damaged_one_also_scores(tmp_path):
    def programs(name, noise):
        checkpoints, engine = Checkpoints(tmp_path / name, every=100), make_engine()
        callbacks = [at(250, lambda: noise and add_noise(engine.model, noise))]
        with compilations() as compiled:
            history = engine.fit(data(400), checkpoints=checkpoints, callbacks=callbacks)
        counts = compiled.count("jit(train_step)"), compiled.count("jit(score)")
        return *counts, [event.kind for event in history.events]

    assert programs("healthy", 0) == (1, 0, [])
    assert programs("damaged", 30) == (1, 1, ["rollback"])


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))]
)
def test_random_runs_end_well_or_say_why(tmp_path, seed):
    rng, steps = np.random.default_rng(seed), 500
    shift, burst = rng.integers(150, 900), rng.integers(120, 450)
    fault = [poisoned, lambda batch: scaled(batch, 100)][rng.integers(2)]

    def change(step, batch):
        batch = scaled(batch, 3 if step > shift else 1)
        return fault(batch) if burst <= step < burst + 12 else batch

    def build():
        return make_engine(skip_spikes=seed % 2 == 1, clip_norm=5.0, max_consecutive_skips=30)

    def is_good(model):  # On the data from before the shift or after it, whichever it has learned.
        return min(float(mse(model, scaled(HELD_OUT, k))) / k**2 for k in (1, 2, 3)) < 3 * GOOD

    actions = {
        "damage": lambda: add_noise(engine.model, rng.choice([3, 100, 1e25])),
        "ctrl_c": lambda: signal.raise_signal(signal.SIGINT),
        "sigterm": lambda: signal.raise_signal(signal.SIGTERM),
        "edit": lambda: add_noise(engine.model, 1e-3),
    }
    plan = zip(rng.choice(np.arange(110, 480), 6), rng.choice(list(actions), 6), strict=True)
    callbacks = [at(step, actions[name]) for step, name in plan]
    options = {"every": int(rng.choice([25, 50])), "keep": int(rng.integers(1, 4))}
    checkpoints = Checkpoints(tmp_path, max_rollbacks=int(rng.choice([0, 2, 6])), **options)
    engine, batches, files = build(), data(steps, change), []
    for _ in range(8):
        stopped = False
        try:
            options = {"callbacks": callbacks, "steps_per_call": 5 if seed % 3 == 2 else 1}
            engine.fit(batches, checkpoints=checkpoints, **options)
            finished = True
        except (KeyboardInterrupt, SystemExit):
            finished = False
        except TrainingStalled as stall:
            finished = stopped = "damaged" in "".join(
                [str(stall), *getattr(stall, "__notes__", "")]
            )
        engine.wait()
        saved = [s for s in steps_in(tmp_path) if (tmp_path / str(s) / "manifest.json").exists()]
        assert any(is_good(restore_model(tmp_path, MLP(), step=step)) for step in saved)
        assert all(file.exists() for file in files)
        files.append(tmp_path / str(saved[0]) / f"notes{len(files)}.txt")
        files[-1].write_text("Mine.")
        if finished:
            break
        engine = build() if rng.integers(2) else engine
    assert finished and (is_good(engine.model) or stopped)


@pytest.mark.parametrize("has_average_at_first", [True, False])
def test_damage_that_has_reached_the_target_network_is_undone(tmp_path, has_average_at_first):
    class Critic(Engine):
        def loss(self, model, batch):
            target = batch["y"] + 0.9 * self.averaged_model(batch["x"][::-1])
            return ((model(batch["x"]) - target) ** 2).mean()

    def make_model():
        return nnx.Linear(8, 1, rngs=nnx.Rngs(0))

    checkpoints, batches = Checkpoints(tmp_path, every=100, max_rollbacks=2), data(300)
    if not has_average_at_first:
        first = make_engine(make_model(), optax.adam(0.02))
        first.fit(batches, until_step=100, checkpoints=checkpoints)
    engine = Critic(make_model(), optax.adam(0.02), average_weights=0.5)
    ruin = at(180, lambda: engine.model.kernel.set_value(engine.model.kernel[...] + 1000))
    history = engine.fit(batches, checkpoints=checkpoints, callbacks=[ruin])
    assert history["loss"].max() > 1e4 and history["loss"][-1] < 10


def test_a_penalty_that_grows_with_the_updates_costs_no_training(tmp_path):
    class Penalised(Engine):
        def loss(self, model, batch):
            share = ((self.optimizer.step[...].astype("f4") - 100) / 20).clip(0, 1)
            return mse(model, batch) + 2 * share * ((model(batch["x"]) - 1) ** 2).mean()

    engine = Penalised(MLP(), optax.adam(0.03), average_weights=0.9)
    engine.fit(data(160), checkpoints=Checkpoints(tmp_path, every=20, max_rollbacks=3))
    assert engine.step[...] == 160


@pytest.mark.parametrize("saves", [False, True])
def test_with_default_options_ruined_weights_are_never_returned(tmp_path, saves):
    engine, ruin = make_engine(), at(180, lambda: add_noise(engine.model, 30))
    if saves:  # Even the first checkpoint is better than a ruin.
        engine.fit(data(400), callbacks=[ruin], checkpoints=Checkpoints(tmp_path, every=1000))
        assert held_out_loss(engine.model) < GOOD
        return
    with pytest.raises(TrainingStalled, match=r"damaged by step 185.*on_damage='warn'"):
        engine.fit(data(400), callbacks=[ruin])
    assert engine.step[...] < 300
    engine, ruin = make_engine(), at(180, lambda: add_noise(engine.model, 30))
    history = engine.fit(data(400), callbacks=[ruin], on_damage="warn")
    assert len(history) == 400 and history.events[0][:2] == (185, "damage")


@pytest.mark.parametrize("saves", [False, True])
def test_a_last_update_that_makes_the_weights_infinite_is_not_returned(tmp_path, saves):
    def loss(model, batch):
        return mse(model, batch) * batch["scale"]

    batches = data(12, lambda step, batch: batch | {"scale": 1e18 if step == 12 else 1e-30})
    engine = make_engine(tx=optax.sgd(1e25), loss_fn=loss)
    with contextlib.nullcontext() if saves else pytest.raises(TrainingStalled, match="NaN or Inf"):
        engine.fit(batches, checkpoints=Checkpoints(tmp_path, every=5) if saves else None)
    assert np.isfinite(held_out_loss(engine.model)) == saves


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("name", healthy.RUNS)
@pytest.mark.slow
def test_a_healthy_run_raises_no_alarm(tmp_path, name, saves):
    assert healthy.alarms(name, seed=0, directory=tmp_path if saves else None) == 0
