"""Damaged weights are undone, bad data costs no training, and a healthy run is left alone."""

import contextlib
import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import healthy
from helpers import (
    MLP,
    Weights,
    assert_same_bits,
    at,
    compilations,
    dictated,
    dot,
    endless,
    kickable_mse,
    kicked,
    kinds,
    make_batch,
    make_engine,
    make_kickable,
    make_mesh,
    mse,
    poisoned,
    rollbacks,
    saving,
    sigterm,
    snapshot,
    steps_in,
    train,
)
from maxengine import Checkpoints, Engine, History, TrainingStalled, restore_model
from maxengine.post_training import DPOEngine, SFTEngine

HELD_OUT = make_batch(10**6, rows=256)
GOOD = 0.2  # A trained model is under this on HELD_OUT, and an untrained one over 1.
MODES = [None, "warn", "rollback", "raise"]
KICK = 1e3


def changed(batches, change):
    return [change(step, batch) for step, batch in enumerate(batches, 1)]


def held_out_loss(model):
    return float(mse(model, HELD_OUT))


@pytest.mark.parametrize(
    ("options", "noticed"),
    [
        (lambda: {}, 127),
        (lambda: {"skip_spikes": True}, 127),
        (lambda: {"steps_per_call": 10}, 140),
        pytest.param(
            lambda: {"mesh": make_mesh(data=4), "strategy": "fsdp"}, 127, marks=pytest.mark.slow
        ),
    ],
    ids=["plain", "spikes", "blocks", "mesh"],
)
def test_sudden_finite_damage_is_rolled_back_on_request(tmp_path, options, noticed):
    options = options()
    steps_per_call = options.pop("steps_per_call", 1)
    # The spike rule would skip the kick itself, so there the harm comes from the learning rate.
    schedule = lambda count: jnp.where(count == 119, 50.0, 0.05)  # noqa: E731
    spikes = options.get("skip_spikes")
    engine = make_engine(
        tx=optax.sgd(schedule if spikes else 0.05), loss_fn=kickable_mse, **options
    )
    history = engine.fit(
        kicked(145, {} if spikes else {120: KICK}),
        steps_per_call=steps_per_call,
        on_damage="rollback",
        **saving(tmp_path, 50),
    )
    [rollback] = [event for event in history.events if event.kind == "rollback"]
    assert rollback.step == noticed and "back to step 100" in rollback.message
    assert engine.step[...] == 145 - (noticed - 100) and held_out_loss(engine.model) < GOOD
    assert f"{noticed - 100} steps short" in history.events[-1].message


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, "warn"])
def test_by_default_a_finite_rise_is_only_warned_of_and_a_checkpoint_is_spared(
    tmp_path, mode, warnings_of
):
    batches, engine, plain = kicked(160, {60: KICK}), make_kickable(), make_kickable()
    batches = changed(batches, lambda step, batch: batch | {"kick": 0.0} if step > 60 else batch)
    history = engine.fit(batches, on_damage=mode, **saving(tmp_path, 10, keep=1))
    train(plain, batches)
    assert_same_bits(snapshot(engine), snapshot(plain))
    [warning] = warnings_of()
    assert kinds(history) == ["damage"] and "Step 50 is from before that, and is kept" in warning
    assert (
        steps_in(tmp_path)[0] == 50 and held_out_loss(restore_model(tmp_path, MLP(), step=50)) < 1
    )


def test_a_spared_checkpoint_goes_once_the_run_has_recovered(tmp_path):
    batches = changed(
        kicked(120, {}),
        lambda step, x: x | {"y": x["y"] + 6 * (60 < step < 68), "kick": float(not 60 < step < 68)},
    )
    history = make_kickable().fit(batches, **saving(tmp_path, 10, keep=1))
    assert kinds(history) == ["damage"] and steps_in(tmp_path) == [120]


@pytest.mark.parametrize(("mode", "budget"), [("raise", 3), ("rollback", 0)])
def test_damage_that_may_not_be_undone_raises_and_names_a_good_checkpoint(tmp_path, mode, budget):
    batches = kicked(140, {60: KICK})
    with pytest.raises(TrainingStalled, match=f"Step 50 is from before.*fork_from='{tmp_path}/50'"):
        make_kickable().fit(batches, on_damage=mode, **saving(tmp_path, 25, max_rollbacks=budget))
    assert steps_in(tmp_path)[-1] == 50
    history = (engine := make_kickable()).fit(batches, on_damage="rollback", **saving(tmp_path, 25))
    assert kinds(history).count("rollback") == 1 and held_out_loss(engine.model) < GOOD


@pytest.mark.parametrize("lasts", [False, True])
def test_without_checkpoints_a_rise_that_lasts_raises_on_request(lasts):
    losses = [1.0] * 4 + [0.1] * 40 + [5.0] * (150 if lasts else 50) + [0.1] * 20
    engine = make_engine(Weights(), loss_fn=dot)
    with (
        pytest.raises(TrainingStalled, match=r"risen from 0\.1 to 5")
        if lasts
        else contextlib.nullcontext()
    ):
        engine.fit(list(map(dictated, losses)), on_damage="raise")
    assert (engine.step[...] == len(losses)) != lasts


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("every", [25, 1000])
def test_a_lasting_shift_of_the_targets_trains_on_in_every_mode(tmp_path, mode, every):
    batches = changed(kicked(110, {}), lambda step, x: x | {"y": x["y"] + 6 * (step > 50)})
    slow = {"tx": optax.sgd(0.01), "loss_fn": kickable_mse}
    engine, plain = make_engine(**slow), make_engine(**slow)
    engine.fit(batches, on_damage=mode, **saving(tmp_path, every))
    train(plain, batches)
    assert_same_bits(snapshot(engine), snapshot(plain))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_callbacks_edit_is_no_damage_in_any_mode(tmp_path, mode, is_cut):
    def reset_the_head(engine, metrics):
        if metrics.step == 70:
            engine.model.last.kernel[...] *= -3

    def run(*callbacks, **options):
        engine = make_engine(tx=optax.adam(0.02), loss_fn=kickable_mse)
        history = engine.fit(kicked(100, {}), callbacks=[reset_the_head, *callbacks], **options)
        assert history["loss"][70:78].min() > history["loss"][0] and not {"damage", "rollback"} & {
            *kinds(history)
        }
        return snapshot(engine)

    if is_cut:
        with pytest.raises(SystemExit):
            run(at(70, sigterm), on_damage=mode, **saving(tmp_path, 20))
    assert_same_bits(run(on_damage=mode, **saving(tmp_path, 20)), run())


def test_no_rollback_undoes_an_edit_between_calls(tmp_path, warnings_of):
    engine, batches = make_kickable(), kicked(120, {80: KICK})
    engine.fit(batches, until_step=60, **saving(tmp_path, 50))
    engine.clip_norm = 1e9
    engine.fit(batches, on_damage="rollback", **saving(tmp_path, 50))
    assert rollbacks(warnings_of()) == [61] and engine.clip_norm == 1e9


@pytest.mark.slow
@pytest.mark.parametrize("cut", [47, 52, *(n for n in (45, 46, 48, 50, 51, 53))])
def test_sigterm_around_a_rollback_changes_nothing(tmp_path, cut):
    def run(folder, *callbacks):
        engine, options = make_kickable(), saving(tmp_path / folder, 20)
        history = engine.fit(
            kicked(80, {46: KICK}), callbacks=callbacks, on_damage="rollback", **options
        )
        assert kinds(history).count("rollback") == 1
        return snapshot(engine) | {"losses": history["loss"]}

    with pytest.raises(SystemExit):
        run("cut", at(cut, sigterm))
    assert_same_bits(run("cut"), run("whole"))


@pytest.mark.parametrize("kicked_at", [60, 98])
@pytest.mark.parametrize("budget", [0, 1])
def test_weights_whose_loss_overflows_are_rolled_back_or_raise_by_default(
    tmp_path, kicked_at, budget
):
    def loss(model, batch):
        return kickable_mse(model, batch) + 1e-6 * jnp.mean(model(batch["x"]) ** 4)

    engine = make_engine(tx=optax.sgd(0.05), loss_fn=loss)
    with (
        contextlib.nullcontext()
        if budget
        else pytest.raises(TrainingStalled, match="weights are damaged")
    ):
        engine.fit(
            kicked(100, {kicked_at: 1e15}), **saving(tmp_path, 25, keep=1, max_rollbacks=budget)
        )
    assert held_out_loss(engine.model if budget else restore_model(tmp_path, MLP())) < 2 * GOOD


def test_a_rise_in_the_last_steps_of_a_generator_is_warned_of(tmp_path):
    history = make_kickable().fit(
        iter(kicked(80, {77: KICK})), on_damage="rollback", **saving(tmp_path, 25, keep=1)
    )
    assert "Step 75 is from before that" in history.events[-1].message and steps_in(tmp_path) == [
        75,
        80,
    ]


def delayed_ruin(ruined_from):
    """Returns an engine whose weight counts its good batches, and data that harms it unseen."""

    def loss(model, batch):
        harm, count = model.w[...]
        return dot(model, batch).value * jnp.where((harm > 0) & (count >= 19), jnp.nan, 1)

    engine = make_engine(Weights([0.0, 0.0]), optax.sgd(1.0), loss, max_consecutive_skips=2)
    return engine, (dictated(grad=[-ruined_from(i), -1]) for i in itertools.count(1))


def test_a_stall_that_comes_back_at_the_same_step_goes_further_back(tmp_path, warnings_of):
    engine, data = delayed_ruin(lambda index: index == 9)
    engine.fit(data, until_step=30, **saving(tmp_path, 4, keep=4, max_rollbacks=5))
    assert rollbacks(warnings_of()) == [16, 12, 8] and engine.model.w[...].tolist() == [0, 30]


def test_the_rollback_budget_holds_across_restarts(tmp_path, warnings_of):
    for _ in range(2):
        engine, data = delayed_ruin(lambda index: 1)
        with pytest.raises(TrainingStalled, match="All 2 rollbacks have been used"):
            engine.fit(data, until_step=50, **saving(tmp_path, 4, max_rollbacks=2))
    assert rollbacks(warnings_of()) == [16, 12]


@pytest.mark.parametrize("mode", ["warn", "raise"])
def test_nan_weights_are_not_saved_and_the_run_rolls_back(tmp_path, mode):
    engine = make_engine()
    ruin = at(7, lambda: engine.model.last.bias.set_value(np.float32([np.nan])))
    history = engine.fit(
        endless(), until_step=8, callbacks=[ruin], on_damage=mode, **saving(tmp_path, 4)
    )
    assert history["step"].tolist() == [*range(1, 9), *range(5, 9)] and np.isfinite(
        held_out_loss(engine.model)
    )


@pytest.mark.parametrize("victim", ["kernel", "manifest"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, victim, warnings_of):
    def damage():
        engine.wait()
        for path in (tmp_path / "50").rglob("d/*" if victim == "kernel" else "manifest.json"):
            path.write_bytes(b"short")

    engine = make_kickable()
    engine.fit(
        kicked(90, {60: KICK}),
        callbacks=[at(58, damage)],
        on_damage="rollback",
        **saving(tmp_path, 25),
    )
    assert rollbacks(warnings_of()) == [25]


@pytest.mark.parametrize("budget", [0, 2])
def test_a_stall_on_nan_data_keeps_the_trained_model(tmp_path, budget):
    batches = changed(kicked(125, {}), lambda step, batch: poisoned(batch) if step > 100 else batch)
    engine = make_kickable(max_consecutive_skips=20)
    with contextlib.nullcontext() if budget else pytest.raises(TrainingStalled, match="data is at"):
        engine.fit(batches, **saving(tmp_path, 100, max_rollbacks=budget))
    assert steps_in(tmp_path)[-2:] == [100, 125 if budget else 122]
    assert held_out_loss(engine.model) == held_out_loss(restore_model(tmp_path, MLP())) < GOOD


@pytest.mark.slow
def test_corrupt_data_that_damages_the_weights_is_undone_once_it_ends(tmp_path, warnings_of):
    batches = changed(
        kicked(260, {}), lambda step, x: x | {"y": x["y"] * (-50 if 160 < step <= 200 else 1)}
    )
    engine = make_engine(tx=optax.adam(3e-2), loss_fn=kickable_mse)
    engine.fit(batches, on_damage="rollback", **saving(tmp_path, 10, keep=1, max_rollbacks=1))
    assert rollbacks(warnings_of()) in ([150], [160]) and held_out_loss(engine.model) < GOOD


def test_a_healthy_run_compiles_only_its_step_and_a_damaged_one_also_scores(tmp_path):
    def programs(name, kicks):
        with compilations() as compiled:
            history = make_kickable().fit(
                kicked(100, kicks), on_damage="rollback", **saving(tmp_path / name, 50)
            )
        return compiled.count("jit(train_step)"), compiled.count("jit(score)"), kinds(history)

    assert programs("healthy", {}) == (1, 0, [])
    assert programs("damaged", {70: KICK}) == (1, 1, ["rollback", "stop"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(n for n in range(1, 8))])
def test_random_runs_roll_back_each_damage_and_end_well(tmp_path, seed):
    rng = np.random.default_rng(seed)
    damages = {
        int(start + rng.integers(30)): float(rng.choice([KICK, 1e15])) for start in (110, 200)
    }
    burst = rng.integers(60, 90)
    batches = changed(
        kicked(300, damages), lambda step, x: poisoned(x) if burst <= step < burst + 12 else x
    )
    callbacks = [at(step, sigterm) for step in rng.choice(np.arange(100, 200), 3)]
    options = saving(tmp_path, int(rng.choice([25, 50])), keep=int(rng.integers(1, 4)))
    options |= {"steps_per_call": 5 if seed % 3 == 2 else 1, "on_damage": "rollback"}
    engine, history, notes = make_kickable(), None, []
    while history is None:
        with contextlib.suppress(SystemExit):
            history = engine.fit(batches, callbacks=callbacks, **options)
        notes.append(tmp_path / str(steps_in(tmp_path)[-1]) / "notes.txt")
        notes[-1].write_text("Mine.")
        engine = make_kickable() if history is None and rng.integers(2) else engine
    assert kinds(History.load(tmp_path)).count("rollback") == 2
    assert held_out_loss(engine.model) < GOOD and all(path.exists() for path in notes)


@pytest.mark.parametrize("has_average_at_first", [True, False])
def test_damage_that_has_reached_the_target_network_is_undone(tmp_path, has_average_at_first):
    class Critic(Engine):
        def loss(self, model, batch):
            target = batch["y"] + 0.5 * self.averaged_model(batch["x"][::-1])
            return kickable_mse(model, batch | {"y": target})

    batches, options = kicked(150, {90: KICK}), saving(tmp_path, 50)
    if not has_average_at_first:
        make_kickable().fit(batches, until_step=50, **options)
    history = Critic(MLP(), optax.sgd(0.05), average_weights=0.5).fit(
        batches, on_damage="rollback", **options
    )
    assert (
        kinds(history).count("rollback") == 1 and history["loss"].max() > 100 * history["loss"][-1]
    )


@pytest.mark.parametrize("saves", [False, True])
def test_a_last_update_that_makes_the_weights_infinite_is_not_returned(tmp_path, saves):
    batches = kicked(12, dict.fromkeys(range(1, 12), 0.0) | {12: 1e18})
    engine = make_engine(tx=optax.sgd(1e25), loss_fn=kickable_mse)
    with contextlib.nullcontext() if saves else pytest.raises(TrainingStalled, match="NaN or Inf"):
        engine.fit(batches, checkpoints=Checkpoints(tmp_path, every=5) if saves else None)
    assert np.isfinite(held_out_loss(engine.model)) == saves


@pytest.mark.parametrize("on_damage", [None, "rollback"])
def test_a_diverging_sft_run_is_rolled_back_only_if_that_is_asked(tmp_path, on_damage):
    def set_rate(engine, metrics):
        rate = 300.0 if next(calls) == 60 else 0.1
        engine.optimizer.opt_state.hyperparams["learning_rate"].set_value(np.float32(rate))

    starts, calls = np.random.default_rng(0).integers(16, size=(100, 4, 1)), itertools.count(1)
    batches = [
        {"tokens": (x + np.arange(9)) % 16, "loss_mask": np.ones((4, 9), bool)} for x in starts
    ]
    model, tx = nnx.Embed(16, 16, rngs=nnx.Rngs(0)), optax.inject_hyperparams(optax.adam)(0.1)
    engine = SFTEngine(model, tx, check_model=False)
    # The labels are noisy, or a model that is right would stay right however far it is thrown.
    for batch in batches:
        batch["tokens"][:, -1] = np.random.default_rng(batch["tokens"][0]).integers(16, size=4)
    history = engine.fit(batches, callbacks=[set_rate], on_damage=on_damage, **saving(tmp_path, 25))
    has_recovered = history["loss"][-5:].mean() < 2
    assert ("rollback" in kinds(history)) == has_recovered == (on_damage == "rollback")
    assert on_damage or 50 in steps_in(tmp_path)  # The last good checkpoint is spared.


@pytest.mark.slow
def test_dpo_on_two_sources_whose_preferences_differ_trains_on(tmp_path):
    def pairs(chosen, rejected):
        mask = np.array([[False, True]])
        rows = ({"tokens": np.array([[1, x]]), "loss_mask": mask} for x in (chosen, rejected))
        return dict(zip(("chosen", "rejected"), rows, strict=True))

    engine = DPOEngine(nnx.Embed(8, 8, rngs=nnx.Rngs(0)), optax.sgd(0.2), beta=1.0)
    history = engine.fit([pairs(2, 3)] * 140 + [pairs(3, 2)] * 140, **saving(tmp_path, 500))
    assert history["step"].tolist() == list(range(1, 281)) and history["reward_accuracy"][-1] == 1


@pytest.mark.parametrize("name", healthy.RUNS)
@pytest.mark.slow
def test_a_healthy_run_ends_alike_with_and_without_checkpoints(tmp_path, name):
    assert healthy.compare(name, seed=0, directory=tmp_path).is_same
