import collections
import dataclasses
import errno
import json
import os
import shutil
import threading
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

from helpers import (
    DATA,
    MLP,
    Odd,
    OddEngine,
    Weights,
    assert_close,
    assert_same_bits,
    collective_sizes,
    compilations,
    make_batch,
    make_batches,
    make_engine,
    make_mesh,
    make_run,
    mse,
    run_python,
    snapshot,
    stacked,
    steps_in,
    train,
)
from maxengine import CheckpointError, Engine, restore, restore_model, save
from maxengine._checkpoint import arrays as stored
from maxengine._checkpoint.store import Store

BATCH = make_batch()
FIXTURE = DATA / "checkpoint_v1"


def saved_run(directory, steps=2, **options):
    """Saves after each step. Returns the engine and its state at each step."""
    engine, states = make_engine(**options), {}
    for step, batch in enumerate(make_batches(steps), 1):
        engine.train_step(batch)
        engine.save(directory)
        states[step] = snapshot(engine)
    engine.wait()
    return engine, states


def test_every_kind_of_state_comes_back(tmp_path):
    engine, other = OddEngine(1), OddEngine(2)
    metrics = engine.train_step(BATCH)
    engine.save(tmp_path, extra={"name": "é", "loss": metrics.loss, "list": (1, None)})
    assert other.restore(tmp_path) == {"name": "é", "loss": metrics.loss, "list": [1, None]}
    assert_same_bits(snapshot(other), snapshot(engine))
    assert other.model.tied is other.model.items[0]
    assert other.model.other_key.dtype == engine.model.other_key.dtype
    assert_same_bits(snapshot(restore_model(tmp_path, Odd(3))), snapshot(engine.model))


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_the_fixture_of_each_format_opens_in_full(version):
    """Each fixture is OddEngine(1) after two steps. None must ever be written again."""
    engine, expected = OddEngine(2), OddEngine(1, stochastic_rounding=False, loss_scaling=False)
    train(expected, [BATCH] * 2)
    assert engine.restore(FIXTURE.with_name(f"checkpoint_v{version}")) == {"format": version}
    actual, wanted = (
        {k: np.complex128(x) for k, x in snapshot(e).items()} for e in (engine, expected)
    )
    assert {path.split("'")[1] for path in actual.keys() - wanted.keys()} == {"skip_state"}
    if version < 3:  # These did not keep a run's first loss.
        wanted["['skip_state']['origin']"] = np.zeros(2)
    for path, x in wanted.items():
        np.testing.assert_allclose(actual[path], x, rtol=1e-5, err_msg=path)
    assert engine.train_step(BATCH).step == 3


@pytest.mark.parametrize("version", [1, 2])
def test_the_checksum_is_the_documented_formula_and_gathers_nothing(version):
    x = np.random.default_rng(0).normal(size=(8, 3, 5)).astype(np.float32)
    words = x.ravel().view(np.uint32).tolist()
    mixed = [(w + i * 0x9E3779B1) * 0x85EBCA6B % 2**32 for i, w in enumerate(words)]
    expected = sum(m ^ m >> 15 for m in mixed) % 2**32
    if version == 2:
        mixed = [(w + i * 0x9E3779B1) % 2**32 for i, w in enumerate(words)]
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
            mixed = [(m ^ m >> shift) * factor % 2**32 for m in mixed]
        expected = sum(mixed) % 2**32
    for kind in AxisType.Auto, AxisType.Explicit:
        sharded = jax.device_put(x, jax.NamedSharding(make_mesh(kind), jax.P("data")))
        assert stored.digests([sharded], version)[0].checksum == expected
        sizes = collective_sizes(stored._digest_of_array.lower(sharded, version).compile())
        assert max(sizes) <= 8  # One partial result from each device, of the array's 120 numbers.


@pytest.mark.slow
def test_a_new_process_continues_bit_for_bit(tmp_path):
    engine, batches = make_run(200)
    train(engine, batches[:100])
    engine.save(tmp_path)
    reasons = [int(m.skip_reason) for m in train(engine, batches[100:])]
    # The child saves and exits without wait(), which must not lose the checkpoint.
    assert json.loads(run_python("child.py", "continue", tmp_path)) == reasons
    assert len(set(reasons)) >= 3
    resumed = make_run(0)[0]
    resumed.restore(tmp_path)
    assert_same_bits(snapshot(resumed), snapshot(engine))


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_saved_on_eight_devices_and_restored_on_fewer(tmp_path, devices):
    def model():
        return MLP(dropout=0.1)

    mesh = make_mesh(AxisType.Explicit)
    source, states = saved_run(tmp_path, model=model(), mesh=mesh, strategy="fsdp")
    options = {"mesh": make_mesh(data=2), "strategy": "zero1"} if devices == 2 else {}
    engine = make_engine(model(), **options)
    engine.train_step(BATCH)
    engine.restore(tmp_path)
    assert_same_bits(snapshot(engine), states[2])
    restored = engine.model.first.kernel[...]
    with compilations() as compiled:
        engine.train_step(BATCH)
    assert restored.is_deleted() and len(restored.sharding.device_set) == devices and not compiled
    source.train_step(BATCH)
    assert_close(snapshot(engine), snapshot(source))


def test_restoring_into_shapes_alone(tmp_path):
    engine, states = saved_run(tmp_path, model=MLP(dropout=0.1))
    model = restore_model(tmp_path, nnx.eval_shape(lambda: MLP(dropout=0.1)))
    assert_same_bits(snapshot(model), snapshot(engine.model))
    options = {"mesh": make_mesh(), "strategy": "fsdp"}
    abstract = nnx.eval_shape(lambda: make_engine(MLP(dropout=0.1), **options))
    abstract.restore(tmp_path, step=1)
    assert_same_bits(snapshot(abstract), states[1])
    assert abstract.train_step(BATCH).step == 2
    assert abstract.model.first.kernel.sharding.shard_shape((8, 16)) == (8, 2)


@pytest.mark.parametrize("spelling", ["runs/a", Path("runs"), "~/my runs/größe #1 50% *?"])
def test_any_spelling_of_a_path(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    states, engine = saved_run(spelling, 1)[1], make_engine()
    engine.restore(spelling)
    assert_same_bits(snapshot(engine), states[1])
    assert steps_in(tmp_path / str(spelling).removeprefix("~/")) == [1]


def test_quick_saves_all_land_and_keep_rotates_them(tmp_path):
    (tmp_path / "0").mkdir()  # The user's own, which is not ours to rotate.
    (engine, states), other = saved_run(tmp_path, 4), make_engine()
    for step, state in states.items():
        other.restore(tmp_path, step=step)
        assert_same_bits(snapshot(other), state)
    engine.save(tmp_path, keep=2, extra="again")
    assert other.restore(tmp_path) == "again" and steps_in(tmp_path) == [0, 3, 4]


def test_another_runs_checkpoints_are_protected(tmp_path):
    saved_run(tmp_path, 2)
    engine = make_engine(MLP(1))
    for message in "holds step 2, which is later", "step 2 of another run":
        engine.train_step(BATCH)
        with pytest.raises(CheckpointError, match=f"{message}.*overwrite=True"):
            engine.save(tmp_path)
    engine.step[...] = 1
    engine.save(tmp_path, overwrite=True)
    engine.wait()
    assert steps_in(tmp_path) == [1]
    assert_same_bits(snapshot(restore_model(tmp_path, MLP())), snapshot(engine.model))


def largest_file(folder):
    return max(
        (p for p in folder.rglob("*") if p.parent.name == "d"), key=lambda p: p.stat().st_size
    )


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "bit_in_an_array": lambda step: flip_a_bit(largest_file(step)),
    "bit_in_the_manifest": lambda step: flip_a_bit(step / "manifest.json"),
    "bit_in_orbaxs_metadata": lambda step: flip_a_bit(next(step.rglob("_METADATA"))),
    "truncated": lambda step: largest_file(step).write_bytes(b"short"),
    "no_manifest": lambda step: (step / "manifest.json").unlink(),
    "no_arrays": lambda step: shutil.rmtree(next(step.glob("arrays*"))),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_falls_back_to_the_step_before(tmp_path, damage, warnings_of):
    states = saved_run(tmp_path, model=MLP(width=2048))[1]
    DAMAGE[damage](tmp_path / "2")
    engine = make_engine(MLP(width=2048))
    before = snapshot(engine)
    with pytest.raises(CheckpointError, match="2 is damaged"):
        engine.restore(tmp_path, step=2)
    assert_same_bits(snapshot(engine), before)
    engine.restore(tmp_path)
    assert_same_bits(snapshot(engine), states[1])
    [warning] = warnings_of()
    assert "Restored step 1 instead" in warning
    engine.save(tmp_path)  # The damaged step is not in the way.
    engine.wait()
    assert steps_in(tmp_path) == [1] and (tmp_path / "2.damaged").is_dir()
    DAMAGE[damage](tmp_path / "1")
    with pytest.raises(CheckpointError, match="No other checkpoint"):
        engine.restore(tmp_path, missing_ok=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"model": MLP(width=4)}, r"model.first.bias is float32\[16\].*float32\[4\] here"),
        (lambda: {"model": MLP(param_dtype=jnp.bfloat16)}, r"model.first.bias.*bfloat16\[16\]"),
        (lambda: {"tx": optax.sgd(0.1)}, r"optimizer.opt_state\[0\].count.*absent here"),
        (lambda: {"model": MLP(batch_norm=True)}, "model.norm.bias is absent in"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, options, message):
    saved_run(tmp_path, 1)
    engine = make_engine(**options())
    before = snapshot(engine)
    with pytest.raises(CheckpointError, match=message):
        engine.restore(tmp_path)
    assert_same_bits(snapshot(engine), before)


def test_a_newer_format_is_refused_rather_than_passed_over(tmp_path):
    engine = saved_run(tmp_path)[0]
    path = tmp_path / "2" / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 5}))
    with pytest.raises(CheckpointError, match=r"format version 5.*Upgrade"):
        engine.restore(tmp_path)


def test_spike_skipping_can_be_turned_on_at_a_resume(tmp_path, warnings_of):
    source, engine = saved_run(tmp_path)[0], make_engine(skip_spikes=True)
    train(engine, make_batches(3))
    engine.restore(tmp_path)
    assert_same_bits(snapshot(engine.model), snapshot(source.model))
    assert engine.skip_state.recorded[...] == 0 and "window starts empty" in warnings_of()[0]


def test_missing_checkpoints(tmp_path):
    engine = make_engine()
    assert engine.restore(tmp_path / "none", missing_ok=True) is None
    with pytest.raises(CheckpointError, match="missing_ok=True"):
        engine.restore(tmp_path / "none")
    engine.save(tmp_path)
    with pytest.raises(CheckpointError, match=r"no step 7. Its steps are \[0\]"):
        engine.restore(tmp_path, step=7)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_do_not_replace_good_ones(tmp_path, value):
    engine = saved_run(tmp_path, 1)[0]
    engine.train_step(BATCH)
    engine.model.last.bias[0] = value
    with pytest.raises(CheckpointError, match=r"model\.last\.bias holds"):
        engine.save(tmp_path, keep=1)
    assert steps_in(tmp_path) == [1]


def test_bad_arguments_to_save(tmp_path):
    engine = make_engine()
    with pytest.raises(TypeError, match="extra cannot be saved"):
        engine.save(tmp_path, extra={"f": print})
    with pytest.raises(ValueError, match="keep=0"):
        engine.save(tmp_path, keep=0)
    with pytest.raises(CheckpointError, match="is a URL"):
        engine.save("scheme://runs")
    with pytest.raises(CheckpointError, match="square brackets"):
        engine.save(tmp_path / "lr=[1]")
    engine.forward_backward(BATCH)
    with pytest.raises(RuntimeError, match="pending"):
        engine.save(tmp_path)
    assert steps_in(tmp_path) == []


@pytest.mark.parametrize("call", ["wait", "save"])
def test_a_failed_save_is_raised_once_and_rotates_nothing(tmp_path, monkeypatch, call):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine, states = saved_run(tmp_path, 1)
    engine.train_step(BATCH)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        engine.save(tmp_path, keep=1)
        with pytest.raises(CheckpointError, match=r"Step 2 could not be saved.*No space left"):
            engine.wait() if call == "wait" else engine.save(tmp_path)
    engine.restore(tmp_path)
    assert_same_bits(snapshot(engine), states[1])


def test_what_a_kill_left_of_a_save_of_format_3_opens_and_is_cleaned_up(tmp_path):
    shutil.copytree(DATA / "checkpoint_v3" / "2", tmp_path / "2.replaced")
    shutil.copytree(DATA / "checkpoint_v3" / "2" / "arrays", tmp_path / ".saving" / "arrays")
    engine = OddEngine(2)
    assert engine.restore(tmp_path) == {"format": 3}
    engine.save(tmp_path)
    engine.wait()
    assert [path.name for path in tmp_path.iterdir()] == ["2"]


@pytest.mark.parametrize("victim", ["commit", "_delete_unless_committed"])
def test_a_save_or_a_deletion_that_is_killed_leaves_valid_steps_and_no_litter(
    tmp_path, monkeypatch, victim, warnings_of
):
    engine, states = saved_run(tmp_path / "run")
    original = getattr(Store, victim)

    def copy_first(store, *args):  # The copy is what a kill at this moment would leave.
        if victim == "commit" or not (tmp_path / "run/2/manifest.json").exists():
            shutil.copytree(store.root, tmp_path / "killed", dirs_exist_ok=True)
            monkeypatch.undo()
        original(store, *args)

    monkeypatch.setattr(Store, victim, copy_first)
    engine.train_step(BATCH)
    states[3] = snapshot(engine)
    engine.save(tmp_path / "run", keep=1)
    (other := make_engine()).restore(tmp_path / "run")
    other.restore(tmp_path / "killed")
    assert_same_bits(snapshot(other), states[2 if victim == "commit" else 3])
    train(other, [BATCH] * 2)
    other.save(tmp_path / "killed", keep=1)
    other.wait()
    assert os.listdir(tmp_path / "killed") == [str(other.step[...])] and not warnings_of()


def test_leaving_out_frozen_weights(tmp_path, warnings_of):
    def lora(seed=0):
        return make_engine(MLP(seed, width=4096), wrt=nnx.PathContains("bias"), tx=optax.sgd(0.01))

    def size(folder):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())

    engine, same, other = lora(), lora(), lora(1)
    engine.train_step(BATCH)
    engine.save(tmp_path / "all")
    engine.save(tmp_path / "few", include_frozen=False)
    same.restore(tmp_path / "few")
    assert_same_bits(snapshot(same), snapshot(engine))
    assert size(tmp_path / "few") < size(tmp_path / "all") / 3 and not warnings_of()
    with pytest.raises(CheckpointError, match=r"model\.first\.kernel had other values"):
        other.restore(tmp_path / "few")
    with pytest.raises(CheckpointError, match="include_frozen=False"):
        restore_model(tmp_path / "few", nnx.eval_shape(lambda: MLP(width=4096)))


@pytest.mark.parametrize("width", [16, 16384])  # A small step fails in the call, a large one later.
def test_after_a_device_failure_calls_say_to_restore(tmp_path, width):
    def check(x):
        if x > 100:
            raise OSError("The device is gone.")
        return x

    def loss(model, batch):
        y = batch["y"].max()
        return mse(model, batch) * jax.pure_callback(check, jax.ShapeDtypeStruct((), y.dtype), y)

    engine, states = saved_run(tmp_path, 1, model=MLP(width=width), loss_fn=loss)
    with pytest.raises(Exception, match="The device is gone"):
        train(engine, [BATCH | {"y": BATCH["y"] + 1000}])
    with pytest.raises(RuntimeError, match=r"Call restore\(\)"):
        engine.train_step(BATCH)
    engine.restore(tmp_path)
    assert_same_bits(snapshot(engine), states[1])
    assert train(engine, [BATCH])[0].step == 2


def test_arrays_in_tuples_and_other_containers_come_back(tmp_path):
    def build(fill):
        model, x = MLP(), jnp.full(2, fill)
        model.rope = nnx.data((x, x * fill))  # One array twice, when `fill` is 1.
        model.first.nested = nnx.data({"a": [(x + 1, nnx.Param(x + 2))], "0": nnx.List([x + 3])})
        engine = make_engine(model)
        engine.table = x + 4
        return engine

    saved, restored = build(5.0), build(1.0)
    saved.save(tmp_path)
    restored.restore(tmp_path)
    assert_same_bits(snapshot(restored), snapshot(saved))
    assert_same_bits(snapshot(restore_model(tmp_path, build(1.0).model)), snapshot(saved.model))


def test_a_shortage_of_file_handles_is_not_taken_for_damage(tmp_path, monkeypatch):
    def fail(*args):
        raise OSError(errno.EMFILE, "Too many open files")

    engine = saved_run(tmp_path)[0]
    monkeypatch.setattr("orbax.checkpoint.v1.load", fail)
    with pytest.raises(OSError, match="Too many open files"):
        engine.restore(tmp_path)


def test_the_folder_of_a_step_points_to_its_parent():
    with pytest.raises(CheckpointError, match="Pass its parent, and step=2"):
        restore_model(FIXTURE / "2", MLP())


def test_format_1_opens_in_an_engine_with_more_skip_reasons():
    engine = OddEngine(2)
    engine.skip_state.counts.set_value(jnp.full(11, 9))
    engine.restore(FIXTURE)
    assert engine.skip_state.counts[...].tolist() == [2] + [0] * 10


def test_two_flipped_signs_change_the_checksum():
    x = np.random.default_rng(0).normal(size=12).astype(np.float32)
    pairs = [(i, j) for i in range(12) for j in range(i)]
    arrays = [x, *(np.where(np.isin(np.arange(12), pair), -x, x) for pair in pairs)]
    for version, all_caught in (1, False), (2, True):
        clean, *flipped = (f.checksum for f in stored.digests(arrays, version))
        assert (clean not in flipped) == all_caught


def test_a_directory_may_hold_both_formats(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    engine = OddEngine(2)
    engine.restore(tmp_path)
    for keep, left in (2, [2, 3]), (2, [3, 4]):
        engine.train_step(BATCH)
        engine.save(tmp_path, keep=keep)
        OddEngine(2).restore(tmp_path, step=left[0])
        assert steps_in(tmp_path) == left


def test_every_dtype_comes_back_again_and_again(tmp_path):
    names = "bool int2 uint2 int4 uint4 int8 uint16 float4_e2m1fn float16 bfloat16 complex64"
    float8s = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu"
    names = [*names.split(), *(f"float8_{name}" for name in float8s.split())]

    def build(fill):
        model = Weights()
        with np.errstate(invalid="ignore"):
            arrays = {n: np.float32([1, fill, 1]).astype(jnp.dtype(n)) for n in names}
        model.others = nnx.Dict({n: nnx.Variable(jnp.asarray(x)) for n, x in arrays.items()})
        return make_engine(model)

    engine, other = build(1), build(0.25)
    for _ in range(2):
        engine.save(tmp_path)
        other.restore(tmp_path)
        assert_same_bits(snapshot(other), snapshot(engine))


def test_nothing_of_the_users_is_deleted(tmp_path):
    files = [tmp_path / name for name in ("0/manifest.json", "9/arrays/mine", "2/before.txt")]

    def write(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"mine": true}')

    engine = make_engine()
    list(map(write, files))
    with pytest.raises(CheckpointError, match="is not a checkpoint"):
        engine.save(tmp_path, overwrite=True)
    for step in 1, 2, 3:
        engine.train_step(BATCH)
        for name in "config.json", "again.json":
            engine.save(tmp_path, keep=1, overwrite=True)
            files.append(tmp_path / str(step) / name)
            engine.wait() if name == "again.json" else None
            write(files[-1])
            engine.wait()
    assert [path for path in files if not path.exists()] == []
    with pytest.raises(CheckpointError, match=r"Its steps are \[3\]"):
        engine.restore(tmp_path, step=2)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.slow
def test_a_damaged_step_does_not_push_a_good_one_out(tmp_path, damage):
    engine, states = saved_run(tmp_path, model=MLP(width=2048))
    DAMAGE[damage](tmp_path / "2")
    if damage == "bit_in_an_array":  # Only reading it can show that.
        engine.restore(tmp_path)
    train(engine, make_batches(3))
    engine.save(tmp_path, keep=2)
    engine.restore(tmp_path, step=1)
    assert_same_bits(snapshot(engine), states[1])


def test_two_threads_save_in_two_directories(tmp_path):
    results = {}

    def work(seed):
        results[seed] = saved_run(tmp_path / str(seed), 4, model=MLP(seed))[1][4]

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    for seed in range(2):
        (engine := make_engine()).restore(tmp_path / str(seed))
        assert_same_bits(snapshot(engine), results[seed])


def test_a_read_that_fails_once_is_not_damage(tmp_path, monkeypatch, warnings_of):
    import orbax.checkpoint as ocp

    def fail_once(*args):
        monkeypatch.undo()
        raise ValueError("The connection was reset.")

    (engine, states), _ = saved_run(tmp_path), monkeypatch.setattr(ocp.v1, "load", fail_once)
    engine.restore(tmp_path)
    assert_same_bits(snapshot(engine), states[2])
    assert not warnings_of()


def test_leaving_out_frozen_weights_keeps_a_subclasses_own(tmp_path):
    def build(fill):
        engine = make_engine(wrt=nnx.PathContains("bias"))
        engine.reference, engine.average = engine.copy_model(), MLP(fill)
        engine.reference.last.bias.set_value(jnp.full(1, float(fill)))
        return engine

    engine, other = build(1), build(2)
    engine.save(tmp_path, include_frozen=False)
    other.restore(tmp_path)
    assert_same_bits(snapshot(other), snapshot(engine))
    arrays = json.loads((tmp_path / "0" / "manifest.json").read_text())["arrays"]
    assert sorted(
        name for name, entry in arrays.items() if entry["shape"] != [2, 0] and not entry["key"]
    ) == [
        f"{owner}.{layer}.kernel" for owner in ("model", "reference") for layer in ("first", "last")
    ]


def test_a_full_checkpoint_loads_into_a_half_precision_lora_model(tmp_path, warnings_of):
    def lora():
        model = MLP(1)
        model.last = nnx.LoRALinear(16, 1, lora_rank=2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(1))
        return model

    engine = saved_run(tmp_path, 1)[0]
    with pytest.raises(CheckpointError, match="strict=False"):
        restore_model(tmp_path, lora())
    model = restore_model(tmp_path, lora(), strict=False)
    assert_same_bits(snapshot(model.first), snapshot(engine.model.first))
    assert_same_bits(snapshot(model.last.lora), snapshot(lora().last.lora))
    assert (model.last.kernel[...] == engine.model.last.kernel[...].astype(jnp.bfloat16)).all()
    [warning] = warnings_of()
    assert "as they were: model.last.lora.lora_a" in warning and "Cast: model.last.bias" in warning
    with pytest.raises(CheckpointError, match=r"No array in .* fits"):
        restore_model(tmp_path, nnx.Dict(inner=MLP()), strict=False)
    with pytest.raises(CheckpointError, match="only a shape"):
        restore_model(tmp_path, nnx.eval_shape(lora), strict=False)


@pytest.mark.slow
def test_an_agent_of_engines_and_targets_is_one_checkpoint(tmp_path):
    def build(seed, **options):
        actor, critic = make_engine(MLP(seed), **options), make_engine(MLP(seed + 1))
        critic.model.first = actor.model.first
        sharded = make_engine(MLP(seed), mesh=make_mesh(), strategy="fsdp")
        alpha = nnx.Variable(float(seed))
        return {"engines": [actor, critic, sharded], "target": critic.copy_model(), "alpha": alpha}

    def act(agent):
        for engine in agent["engines"]:
            engine.train_step(BATCH)

    agent, other = build(0), build(5)
    act(agent), act(other)
    for step in 10, 20:
        save(tmp_path, agent, step=step, extra={"at": step}, keep=1)
    assert steps_in(tmp_path) == [20] and restore(tmp_path, other) == {"at": 20}
    act(agent), act(other)
    assert float(other.pop("alpha").get_value()) == agent.pop("alpha").get_value()
    assert_same_bits(snapshot(other), snapshot(agent))
    assert other["engines"][0].model.first is other["engines"][1].model.first
    restore(tmp_path, guarded := build(5, skip_spikes=True))
    assert guarded["engines"][0].train_step(BATCH).step == 2
    with pytest.raises(TypeError, match="bare array"):
        save(tmp_path, agent | {"key": jnp.ones(1)}, step=30)
    with pytest.raises(CheckpointError, match=r"Use maxengine\.restore"):
        restore_model(tmp_path, MLP())
    agent["engines"][0].forward_backward(BATCH)
    with pytest.raises(RuntimeError, match="pending"):
        save(tmp_path, agent, step=30)


@pytest.mark.slow
def test_vmapped_seeds_are_one_checkpoint(tmp_path):
    def build(first):
        keys = jax.vmap(jax.random.key)(first + jnp.arange(2))
        return nnx.jit(nnx.vmap(lambda key: make_engine(MLP(key))))(keys)

    engines, others = build(0), build(5)
    nnx.jit(nnx.vmap(Engine.train_step))(engines, stacked(make_batches(2)))
    save(tmp_path, engines, step=1)
    restore(tmp_path, others)
    assert_same_bits(snapshot(others), snapshot(engines))


@dataclasses.dataclass(slots=True)
class Holder:
    held: object


@pytest.mark.parametrize(
    "wrap", [Holder, lambda x: types.SimpleNamespace(held=[x]), lambda x: collections.deque([x])]
)
def test_state_that_a_tree_would_leave_out_is_refused(tmp_path, wrap):
    actor = make_engine()
    with pytest.raises(TypeError, match=r"rest is a \w+, which would be left out"):
        save(tmp_path, {"actor": actor, "rest": wrap(MLP())}, step=0)
    assert steps_in(tmp_path) == []


def test_a_tree_replaces_only_its_own_steps_and_only_with_sound_state(tmp_path):
    engine = make_engine()
    for _ in range(2):
        engine.train_step(BATCH)
        save(tmp_path, {"engine": engine}, step=1)
    with pytest.raises(CheckpointError, match="of another run"):
        save(tmp_path, {"engine": make_engine()}, step=1)
    with pytest.raises(ValueError, match="ids holds integers that do not fit"):
        save(tmp_path, {"ids": nnx.Variable(np.array([2**40 + 5]))}, step=2, keep=1)
    engine.model.last.bias[...] = jnp.array([jnp.inf])
    with pytest.raises(CheckpointError, match="holds Inf"):
        save(tmp_path, {"engine": engine}, step=2, keep=1)
    assert steps_in(tmp_path) == [1]


def test_a_subclass_says_whose_frozen_weights_are_left_out(tmp_path):
    class Taught(Engine):
        def __init__(self, seed):
            super().__init__(MLP(), optax.sgd(0.1), mse)
            self.teacher = MLP(seed)

        def loaded_modules(self):
            return [self.model, self.teacher]

    Taught(1).save(tmp_path, include_frozen=False)
    Taught(1).restore(tmp_path)
    with pytest.raises(CheckpointError, match=r"teacher\.first\.kernel had other values"):
        Taught(2).restore(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("version", [3, 4])
def test_a_flipped_bit_in_any_of_orbaxs_files_is_damage_or_changes_nothing(tmp_path, version):
    shutil.copytree(DATA / f"checkpoint_v{version}", tmp_path, dirs_exist_ok=True)
    expected, rng, damaged = snapshot(restore_model(tmp_path, Odd(3))), np.random.default_rng(0), 0
    for path in sorted(tmp_path.rglob("*")):
        if not (path.is_file() and (content := path.read_bytes())):
            continue
        for place in rng.integers(len(content), size=25 if path.name == "_METADATA" else 2):
            path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
            try:
                assert_same_bits(snapshot(restore_model(tmp_path, Odd(3))), expected)
            except CheckpointError as error:
                assert "is damaged" in str(error), (path, place)
                damaged += 1
        path.write_bytes(content)
    assert damaged > 10
