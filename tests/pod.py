"""One host of a simulated pod. It runs only where there is no network but loopback."""

import faulthandler
import json
import os
import signal
import sys
import time
from unittest import mock

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.experimental import multihost_utils

from helpers import (
    MLP,
    V5E_4X4,
    assert_close,
    at,
    configure_jax,
    endless,
    make_batch,
    make_batches,
    make_engine,
    mse,
    poisoned,
    snapshot,
    stacked,
    train,
)
from maxengine import Checkpoints
from maxengine._sharding import processes as waiting


def mesh_of(hosts):
    """Returns a mesh with a device of the given process in each place."""
    left = {p: [d for d in jax.devices() if d.process_index == p] for p in np.unique(hosts)}
    devices = np.reshape([left[p].pop() for p in np.ravel(hosts)], np.shape(hosts))
    return jax.sharding.Mesh(devices, ("data", "model")[: devices.ndim])


def own(engine, batch):
    index, count = engine.data_shard
    return {key: np.array_split(x, count)[index] for key, x in batch.items()}


def assert_trains_as_one_device(mesh):
    engine, alone = make_engine(mesh=mesh), make_engine()
    train(engine, [own(engine, batch) for batch in make_batches(2)])
    train(alone, make_batches(2))
    assert_close(snapshot(engine.model), snapshot(alone.model))
    return engine, alone


def v5e(directory, index):
    return [assert_trains_as_one_device(mesh_of(x))[0].data_shard for x in V5E_4X4.values()]


def faults(directory, index):
    pod, across = mesh_of([0, 1, 1, 0]), mesh_of([[0, 1], [0, 1]])
    engine, alone = assert_trains_as_one_device(pod)
    assert engine.data_shard == (index, 2)
    assert assert_trains_as_one_device(across)[0].data_shard == (0, 1)
    with pytest.raises(ValueError, match=r"differs between processes 0 and 1.*data_shard"):
        make_engine(mesh=across).train_step(make_batch(index))
    with pytest.raises(ValueError, match=r"has shape \[8, 8\] in process 1, and \[4, 8\]"):
        make_engine(mesh=pod).train_step(make_batch(rows=4 + 4 * index))
    with pytest.raises(ValueError, match="same seed"):
        make_engine(MLP(index), mesh=pod)
    gather = mock.Mock(wraps=multihost_utils.process_allgather)
    with mock.patch.object(multihost_utils, "process_allgather", gather):
        make_engine(MLP(width=4096), mesh=pod, strategy="fsdp")
    assert all(np.size(jax.tree.leaves(call.args[0])[0]) <= 1024 for call in gather.mock_calls)

    held_out = [make_batch(0), make_batch(1, rows=5), make_batch(2, rows=1)]
    parts = [part for part in (own(engine, batch) for batch in held_out) if len(part["y"])]
    assert engine.evaluate(parts) == pytest.approx(alone.evaluate(held_out), rel=1e-5)

    engine.save(run := f"{directory}/run")
    engine.wait()
    errors, load = [OSError("Stale file handle")] * index, ocp.v1.load

    def flaky(*args):
        arrays = load(*args)
        if errors:
            raise errors.pop()
        return arrays

    with mock.patch.object(ocp.v1, "load", flaky):
        engine.restore(run)
    result = {"restored": int(engine.step[...])}

    train(engine, [own(engine, poisoned(make_batch(), row=11))])
    assert engine.diagnose().rows[:1] == [3] or index == 0

    def with_rows(model, batch):
        return mse(model, batch), {"y": batch["y"]}

    engine = make_engine(tx=optax.sgd(0.01), loss_fn=with_rows, mesh=pod)
    batches = [own(engine, batch) for batch in make_batches(5 + 2 * index)]
    history = engine.fit(
        batches, steps_per_call=2, checkpoints=Checkpoints(f"{directory}/fit", every=4)
    )
    np.testing.assert_array_equal(history["y"], stacked(batches[:5])["y"])
    result["steps"] = len(history)
    again = engine.fit(batches, epochs=2, checkpoints=Checkpoints(f"{directory}/fit", every=4))
    assert len(again) == 5

    callbacks = [
        at(13, lambda: index and os.kill(os.getpid(), signal.SIGTERM)),
        lambda *_: time.sleep(0.02),
    ]
    with pytest.raises(SystemExit) as caught:
        engine.fit(endless(), until_step=2000, callbacks=callbacks)
    result["stopped"] = caught.value.code == 143
    result["next_fit"] = len(engine.fit(make_batches(7)[1:]))

    waiting.PATIENCE = 1
    waiting._usual.clear()
    time.sleep(4 * index)
    train(engine, make_batches(1))
    return result


def post_training(directory, index):
    from maxengine.post_training import GRPOEngine
    from maxengine.pretrained import export, load, rollouts
    from scripted import echo
    from tiny import logits_of, make_tokenizer, tuned

    def reward(example, text):
        asked.append(example)
        return len(text) + 0 / (index == 0 or len(asked) != 20)

    asked, engine = [], GRPOEngine(tuned(mesh=mesh_of([0, 0, 1, 1])), optax.sgd(0.0))
    task = {"tokenizer": make_tokenizer(), "n": 8, "rows": 2, "max_tokens": 16}
    task |= {"environment": echo, "stop": list(range(2, 12)), "log": f"{directory}/log.jsonl"}
    batches = rollouts(engine, list("abcdefgh"), reward={"a": reward, "b": lambda *_: 1}, **task)
    options = {"checkpoints": Checkpoints(f"{directory}/run", every=9), "until_step": 2}
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        engine.fit(batches, **options)
    saved = sorted(int(x) for x in os.listdir(f"{directory}/run") if x.isdigit())
    # Of the last batch, the second host has no example at all.
    held_out = rollouts(engine, list("vwxyz"), reward=lambda _, text: len(text), **task)
    history = engine.fit(batches, eval_batches=held_out, **options)
    # The hosts' groups differ in length, and must still be packed in rows of one size.
    prompt = np.where(np.arange(300) < [[9], [9 + 150 * index]], 5, -100)
    ragged = {"prompt": prompt, "tokens": np.full((2, 1, 1), 6), "advantages": np.ones((2, 1))}
    assert not engine.train_step(ragged | {"loss_mask": ragged["tokens"] > 0}).skipped
    export(engine.model, f"{directory}/export")
    np.testing.assert_allclose(
        logits_of(load(f"{directory}/export")), logits_of(tuned()), atol=1e-5
    )
    return {
        "asked": list(set(asked)),
        "saved": saved,
        "held_out": history["eval/reward"][-1],
        "reward": history["reward"].tolist(),
        "gap": history["sampler_gap"].max(),
    }


def lagging(directory, index):
    from maxengine.post_training import GRPOEngine
    from maxengine.pretrained import rollouts
    from scripted import echo
    from tiny import make_tokenizer, tuned

    def run(name, until_step=None):
        model = tuned(mesh=mesh_of([0, 0, 1, 1]))
        engine = GRPOEngine(model, optax.adam(0.01), reference=False)
        task = {"n": 4, "rows": 2, "max_tokens": 48, "max_lag": 2, "refill": True}
        task |= {"environment": echo, "stop": [2, 3, 4, 5], "log": f"{directory}/{name}.jsonl"}
        examples, reward = list("abcdefghijklm"), lambda x, text: len(text) * (x > "d")
        batches = rollouts(engine, examples, make_tokenizer(), reward, **task)
        checkpoints = Checkpoints(f"{directory}/{name}", every=9)
        history = engine.fit(batches, epochs=2, until_step=until_step, checkpoints=checkpoints)
        return {key: history[key].tolist() for key in ("reward", "grad_norm", "lag", "refilled")}

    run("cut", until_step=2)
    return {"cut": run("cut"), "whole": run("whole")}


def streaming(directory, index):
    from drawn import example, picture
    from helpers import DATA
    from maxengine.post_training import SFTEngine
    from maxengine.pretrained import LoRA, chat_batches, load

    def run(name, until_step=None):
        options = {"images": True, "lora": LoRA(2), "mesh": mesh_of([0, 0, 1, 1])}
        model = load(DATA / "images" / "gemma4", **options)
        source = (example(*[picture(9, 9, x)] * (x % 2), answer="ab") for x in range(60))
        batches = chat_batches(source, model.processor, length=256, rows=2, stream=True)
        checkpoints = Checkpoints(f"{directory}/{name}", every=99)
        engine = SFTEngine(model, optax.adam(0.01))
        history = engine.fit(batches, until_step=until_step, checkpoints=checkpoints)
        return {key: history[key].tolist() for key in ("loss", "weight")}

    run("cut", until_step=3)
    return {"cut": run("cut"), "whole": run("whole")}


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)  # So that a deadlock says where it is.
    role, directory, index = sys.argv[1:]
    count, address = 4 if role == "v5e" else 2, "127.0.0.1:29500"
    configure_jax(devices=count)
    jax.distributed.initialize(address, count, int(index), coordinator_bind_address=address)
    print("Result:", json.dumps(globals()[role](directory, int(index))))
