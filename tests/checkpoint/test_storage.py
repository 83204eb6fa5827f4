"""Checkpoints on real pods and real storage: outages, full devices and odd directories."""

import collections
import errno
import functools
import gc
import os
import shutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from helpers import (
    MLP,
    assert_same_bits,
    counter,
    make_batch,
    make_engine,
    numbered,
    snapshot,
    steps_in,
    used,
)
from maxengine import CheckpointError, Checkpoints, History, restore, restore_model, save
from maxengine._checkpoint.store import Store


def two_steps(directory, **options):
    engine = make_engine(**options)
    for _ in range(2):
        engine.train_step(make_batch())
        engine.save(directory)
    engine.wait()
    return engine


def test_checkpoints_open_where_the_clients_id_is_not_the_process_index(tmp_path, monkeypatch):
    engine = two_steps(tmp_path)
    monkeypatch.setattr("jax._src.distributed.global_state.process_id", 3)
    contexts, load = [], ocp.v1.load

    def spy(*args):
        from orbax.checkpoint.experimental.v1._src.context import context

        contexts.append(context.get_context().multiprocessing_options.active_processes)
        return load(*args)

    monkeypatch.setattr(ocp.v1, "load", spy)
    assert_same_bits(snapshot(restore_model(tmp_path, MLP(1))), snapshot(engine.model))
    assert contexts == [{3}]  # With any other id, Orbax raises at its barrier on a pod.


class HttpError(Exception):
    pass


def wrapped(text):
    error = Exception("Encountered error while reading array index")
    error.__cause__ = ValueError(text)
    return error


@pytest.mark.parametrize(
    "error",
    [
        ValueError("UNKNOWN: Failed to read [OS error 5: EIO Input/output error]"),
        wrapped("DATA_LOSS: Error reading [os_error_code='5']"),
        wrapped("UNAUTHENTICATED: The token has expired"),
        HttpError("Service Unavailable, 503"),
        RuntimeError("RefreshError: Reauthentication is needed"),
    ],
)
def test_an_outage_is_raised_and_not_taken_for_damage(tmp_path, monkeypatch, error):
    two_steps(tmp_path)
    load, engine = ocp.v1.load, make_engine()
    monkeypatch.setattr(
        ocp.v1, "load", lambda path, *x: load(path, *x) if path.parent.name == "1" else fail(error)
    )
    with pytest.raises(type(error)):
        engine.restore(tmp_path)
    assert engine.step[...] == 0


def fail(error):
    raise error


def test_a_failure_in_rotation_keeps_the_new_step(tmp_path, monkeypatch, warnings_of):
    engine = two_steps(tmp_path)
    engine.train_step(make_batch())
    monkeypatch.setattr(Store, "rotate", lambda *_: fail(HttpError("503")))
    engine.save(tmp_path, keep=1)
    engine.wait()
    assert steps_in(tmp_path) == [1, 2, 3] and "were not deleted" in warnings_of()[0]


def failing_commits(monkeypatch, steps):
    commit = Store.commit

    def flaky(self, manifest, folder):
        if manifest["step"] in steps:
            steps.remove(manifest["step"])
            raise OSError(errno.ENOSPC, "No space left on device")
        commit(self, manifest, folder)

    monkeypatch.setattr(Store, "commit", flaky)


def test_one_failed_write_does_not_end_the_run_and_two_do(tmp_path, monkeypatch):
    failing_commits(monkeypatch, [2, 7])
    counter().fit(numbered(7), checkpoints=Checkpoints(tmp_path / "a", every=2, keep=None))
    assert steps_in(tmp_path / "a") == [0, 4, 6, 7]
    assert used(History.load(tmp_path / "a")) == list(range(7))
    failing_commits(monkeypatch, [2, 4])
    with pytest.raises(CheckpointError, match="Step 4 could not be saved"):
        counter().fit(numbered(7), checkpoints=Checkpoints(tmp_path / "b", every=2))


def test_a_last_save_that_failed_is_made_by_the_next_call(tmp_path, monkeypatch):
    failing_commits(monkeypatch, [3, 3])
    engine, data, checkpoints = counter(), numbered(3), Checkpoints(tmp_path, every=9)
    with pytest.raises(CheckpointError, match="No space left"):
        engine.fit(data, checkpoints=checkpoints)
    assert not len(engine.fit(data, checkpoints=checkpoints)) and steps_in(tmp_path) == [0, 3]


def test_an_unwritable_directory_is_found_before_the_first_step(tmp_path, monkeypatch):
    counter().fit(numbered(9), until_step=2, checkpoints=Checkpoints(tmp_path, every=5))
    monkeypatch.setattr(os, "fsync", lambda _: fail(OSError(errno.EROFS, "Read-only")))
    engine = counter()
    with pytest.raises(CheckpointError, match=r"could not be saved.*Read-only"):
        engine.fit(numbered(9), checkpoints=Checkpoints(tmp_path, every=5))
    assert engine.step[...] == 2


def test_a_backslash_in_the_directorys_name_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="backslash"):
        make_engine().save(tmp_path / "runs\\a")


def test_a_step_that_links_to_an_archive_is_rotated_and_the_archive_is_untouched(tmp_path):
    engine = two_steps(run := tmp_path / "run")
    (tmp_path / "archive").mkdir()
    for step in "12":
        shutil.move(run / step, tmp_path / "archive" / step)
        (run / step).symlink_to(tmp_path / "archive" / step)
    for _ in range(2):
        engine.save(run, keep=1)
        engine.train_step(make_batch())
    engine.wait()
    assert [path.name for path in run.iterdir()] == ["3"]
    for step in 1, 2:
        engine.restore(tmp_path / "archive", step=step)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (types.SimpleNamespace(count=3), "is a SimpleNamespace"),
        (collections.deque([1.0]), "is a deque"),
        (np.random.default_rng(0), "is a Generator"),
        (nnx.Dict(rng=np.random.default_rng(0)), "is a Generator"),
        (7, "is a int"),
        (nnx.Variable(np.int64(5e9)), "do not fit in 32 bits"),
        (nnx.Variable(5 * 10**9), "do not fit in 32 bits"),
        (nnx.Variable(1e300), "do not fit in 32 bits"),
        (nnx.Variable(np.array([1.7e9 + 0.5])), "would round"),
    ],
)
def test_what_a_tree_would_lose_is_refused_by_name(tmp_path, part, message):
    with pytest.raises((TypeError, ValueError), match=f"part.* {message}"):
        save(tmp_path, {"model": MLP(), "part": part}, step=0)


def test_an_engines_own_variable_is_not_narrowed_either(tmp_path):
    engine = make_engine()
    engine.tokens = nnx.Variable(np.int64(5e9))
    with pytest.raises(ValueError, match="tokens holds integers that do not fit"):
        engine.save(tmp_path)


def test_adapters_are_refused_on_another_base_unless_that_is_asked_for(tmp_path):
    engine = make_engine(wrt=nnx.PathContains("bias"))
    engine.train_step(make_batch())
    engine.save(tmp_path, include_frozen=False)
    with pytest.raises(CheckpointError, match=r"kernel had other values.*strict=False"):
        restore_model(tmp_path, MLP(1))
    other = restore_model(tmp_path, MLP(1), strict=False)
    assert other.last.bias[0] == engine.model.last.bias[0] != 0


def device_bytes():
    gc.collect()
    arrays = (x for x in jax.live_arrays() if x.sharding.memory_kind != "pinned_host")
    plain = (x for x in arrays if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key))
    return sum({x.addressable_data(0).unsafe_buffer_pointer(): x.nbytes for x in plain}.values())


def peak_during(monkeypatch, name, action):
    """Returns the most bytes on the device beyond today's, just after any such call of Orbax's."""
    before, peaks, original = device_bytes(), [], getattr(ocp.v1, name)

    def spy(*args):
        result = original(*args)
        peaks.append(device_bytes() - before)
        return result

    monkeypatch.setattr(ocp.v1, name, spy)
    action()
    return max(peaks)


@pytest.mark.slow
def test_where_memory_is_short_a_restore_needs_the_state_and_one_array_more(tmp_path, monkeypatch):
    def build(seed):
        layers = (nnx.Linear(512, 512, use_bias=False, rngs=nnx.Rngs(seed + i)) for i in range(3))
        return make_engine(nnx.Sequential(*layers), optax.sgd(0.1, 0.9), lambda m, x: m(x).sum())

    engine, other = build(0), build(5)
    for each in engine, other:
        each.train_step(np.ones((2, 512)))
    engine.save(tmp_path)
    engine.wait()
    monkeypatch.setattr("maxengine._checkpoint.restoring.free_bytes", lambda: 2**20)
    other._host._buffers = None  # Or freeing them would hide a second copy of the weights.
    assert peak_during(monkeypatch, "load", lambda: other.restore(tmp_path)) < 1.1 * 2**20
    assert_same_bits(snapshot(other), snapshot(engine))


def test_a_restore_reads_each_array_once_if_there_is_room(tmp_path, monkeypatch):
    engine, load, keys = two_steps(tmp_path, model=MLP(width=16384)), ocp.v1.load, []
    monkeypatch.setattr(ocp.v1, "load", lambda path, like: keys.extend(like) or load(path, like))
    engine.restore(tmp_path)
    assert len(keys) == len(set(keys)) > 12


def test_a_new_directory_is_empty_even_where_tensorflow_lists_it(tmp_path, monkeypatch):
    class NotFoundError(Exception):
        """TensorFlow's, which is no OSError."""

    def listdir(path):
        return os.listdir(path) if os.path.exists(path) else fail(NotFoundError(path))

    monkeypatch.setattr("etils.epath.backend.os_backend.listdir", listdir)
    assert make_engine().restore(tmp_path / "new", missing_ok=True) is None
    assert len(counter().fit(numbered(2), checkpoints=Checkpoints(tmp_path / "new", every=1))) == 2


def test_a_4_bit_base_is_widened_a_piece_at_a_time(tmp_path, monkeypatch):
    def build(fill):
        return [nnx.Variable(jnp.full(2**18, fill + i, jnp.int4)) for i in range(6)]

    base, other = build(0), build(-7)
    assert peak_during(monkeypatch, "save_async", lambda: save(tmp_path, base, step=0)) < 2**19
    restore(tmp_path, other)
    assert_same_bits(snapshot(other), snapshot(base))


def test_offloaded_moments_are_copied_and_a_long_write_is_not_given_up(tmp_path, monkeypatch):
    from orbax.checkpoint.experimental.v1._src.context import context

    engine, seen, save_async = make_engine(offload_optimizer=True), {}, ocp.v1.save_async
    engine.train_step(make_batch())

    def spy(folder, arrays):
        seen["timeout"] = context.get_context().async_options.timeout_secs
        seen["buffers"] = {x.unsafe_buffer_pointer() for x in arrays.values()}
        return save_async(folder, arrays)

    monkeypatch.setattr(ocp.v1, "save_async", spy)
    engine.save(tmp_path)
    engine.wait()
    moment = engine.optimizer.opt_state[0].mu["first"]["kernel"].get_raw_value()
    assert moment.sharding.memory_kind == "pinned_host" and seen["timeout"] >= 24 * 3600
    assert moment.unsafe_buffer_pointer() not in seen["buffers"]


def test_trees_that_are_too_deep_are_refused_with_the_limit(tmp_path):
    deep, engine = (
        functools.reduce(lambda x, _: {"x": x}, range(5000), np.ones(1)),
        two_steps(tmp_path),
    )
    for action in (
        lambda: engine.train_step(deep),
        lambda: counter().fit([deep], checkpoints=Checkpoints(tmp_path / "run", every=1)),
        lambda: engine.save(tmp_path, extra=deep),
        lambda: save(tmp_path, deep, step=3),
    ):
        with pytest.raises(ValueError, match="nested more than 64 deep"):
            action()
    (tmp_path / "2" / "manifest.json").write_text("[" * 100_000 + "]" * 100_000)
    with pytest.raises(CheckpointError, match="nested far deeper"):
        engine.restore(tmp_path, step=2)
