"""What tests run in processes of their own: `python child.py ROLE ARGUMENTS...`."""

import json
import os
import resource
import signal
import sys
import threading
import time

import jax
import numpy as np
import pytest

from helpers import (
    MLP,
    configure_jax,
    make_batch,
    make_engine,
    make_mesh,
    make_run,
    poisoned,
    train,
)
from maxengine import CheckpointError, Checkpoints
from maxengine.callbacks import every


def continue_run(directory):
    engine, batches = make_run(200)
    engine.restore(directory)
    print(json.dumps([int(m.skip_reason) for m in train(engine, batches[100:])]))
    engine.save(directory)


def fit_until_killed(directory, steps):
    def announce(engine, metrics):
        print(int(metrics.step), flush=True)
        time.sleep(0.01)

    engine, batches = make_run(int(steps))
    checkpoints = Checkpoints(directory, every=5, keep=2)
    engine.fit(batches, checkpoints=checkpoints, callbacks=[announce], progress=False)


def save_on_a_full_disk(directory):
    engine = make_engine(MLP(width=16384))
    engine.save(directory)
    engine.wait()
    engine.train_step(make_batch())
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    try:
        engine.save(directory, keep=1)
        engine.wait()
    except CheckpointError as error:
        print(error)
    engine.restore(directory)
    print("restored", engine.step[...])


def save_through_ctrl_c(directory):
    engine, count = make_engine(), 0
    engine.save(directory)
    for delay in np.random.default_rng(0).uniform(0, 0.1, 20):
        try:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                engine.save(directory)
        except KeyboardInterrupt:
            count += 1
    print("interrupted", count)


class Stream:
    """An endless iterator with a state of its own in each process."""

    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        return self

    def __next__(self):
        self.seed += 1
        return make_batch(self.seed, rows=8)

    def get_state(self):
        return str(self.seed).encode()

    def set_state(self, state):
        self.seed = int(state)


def one_of_two(directory, index):
    """Runs in a network namespace that has nothing but loopback."""
    index, address = int(index), "127.0.0.1:29500"
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)

    def own_rows(batch):
        return {key: x[8 * index : 8 * index + 8] for key, x in batch.items()}

    def build(**options):
        return make_engine(MLP(dropout=0.1), max_consecutive_skips=3, **options)

    def rows_loss(model, batch):
        errors = (model(batch["x"]) - batch["y"]) ** 2
        return errors.mean(), {"y": batch["y"]}

    options = {"mesh": make_mesh(jax.sharding.AxisType.Explicit, data=4), "strategy": "fsdp"}
    batches = [make_batch(0), poisoned(make_batch(1), row=12), make_batch(2)]
    engine, alone = build(loss_fn=rows_loss, **options), build(loss_fn=rows_loss)
    metrics = train(engine, map(own_rows, batches))
    np.testing.assert_array_equal(metrics[0].to_dict()["y"], own_rows(batches[0])["y"])
    for batch in batches[::2]:
        alone.train_step(batch)
        alone.model.dropout.rngs.count[...] += 1
    engine.forward_backward(own_rows(batches[0]))
    engine.discard_gradients()
    loss = engine.evaluate([own_rows(batches[0])])["loss"]
    np.testing.assert_allclose(loss, alone.evaluate(batches[:1])["loss"], rtol=1e-5)
    engine.save(f"{directory}/trained")
    engine.wait()

    def terminate_one(engine, metrics):
        if index == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    engine, stream = build(**options), Stream(1000 * index)
    checkpoints = Checkpoints(f"{directory}/fit", every=10**6)
    callbacks = [every(5, terminate_one), lambda *_: time.sleep(0.02)]
    with pytest.raises(SystemExit):
        engine.fit(stream, until_step=2000, checkpoints=checkpoints, callbacks=callbacks)
    history = engine.last_history
    resumed, again = build(**options), Stream(1000 * index)
    whole = resumed.fit(again, until_step=len(history) + 1, checkpoints=checkpoints)
    assert len(whole) == len(history) + 1 and again.seed == stream.seed + 1
    result = {"skipped": [bool(m.skipped) for m in metrics], "loss": loss}
    print("Result:", json.dumps(result | {"stopped_at": len(history)}))


if __name__ == "__main__":
    roles = {
        "continue": continue_run,
        "fit": fit_until_killed,
        "full_disk": save_on_a_full_disk,
        "interrupted": save_through_ctrl_c,
        "one_of_two": one_of_two,
    }
    signal.signal(signal.SIGINT, signal.default_int_handler)
    configure_jax(devices=2)
    roles[sys.argv[1]](*sys.argv[2:])
