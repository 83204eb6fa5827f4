"""The models, batches and comparisons that tests share."""

import contextlib
import itertools
import json
import math
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from maxengine import Checkpoints, Engine, Mean, SpikeRule

TESTS = Path(__file__).parent
DATA = TESTS / "data"
# The host of each device, as jax.make_mesh orders a v5e:4x4 slice.
V5E_4X4 = {
    "data": [0, 0, 1, 1, 1, 1, 0, 2, 3, 3, 3, 3, 2, 2, 2, 0],
    "data, model": [[0, 0, 1, 1], [0, 0, 1, 1], [2, 2, 3, 3], [2, 2, 3, 3]],
}


def configure_jax(devices):
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_disable_most_optimizations", True)  # The tests mostly wait on compiling.


class MLP(nnx.Module):
    def __init__(self, seed=0, *, width=16, dropout=0.0, batch_norm=False, **linear):
        rngs = nnx.Rngs(seed)
        self.first = nnx.Linear(8, width, rngs=rngs, **linear)
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs) if batch_norm else None
        self.dropout = nnx.Dropout(dropout, rngs=rngs) if dropout else None
        self.last = nnx.Linear(width, 1, rngs=rngs, **linear)

    def __call__(self, x):
        x = self.first(x)
        x = x if self.norm is None else self.norm(x)
        x = x if self.dropout is None else self.dropout(x)
        return self.last(jnp.tanh(x))[:, 0]


class Weights(nnx.Module):
    """With `dot`, a model whose loss and gradient the batch dictates."""

    def __init__(self, value=(0.0,), dtype=jnp.float32):
        self.w = nnx.Param(jnp.array(value, dtype))


class Odd(nnx.Module):
    """State of every awkward kind. `fill` sets the values."""

    def __init__(self, fill):
        def param(*shape, dtype=jnp.float32):
            return nnx.Param(jnp.full(shape, fill, dtype) + jnp.arange(shape[-1], dtype=dtype))

        self.items = nnx.List([param(2), param(3, dtype=jnp.bfloat16)])
        self.keyed = nnx.data({"0": param(1), "a.b": param(2), "a": {"b": param(3)}})
        self.tied = self.items[0]
        self.nothing = param(0, 2)
        self.rngs = nnx.Rngs(jax.random.key(fill))
        self.other_key = nnx.Variable(jax.random.key(fill, impl="rbg"))
        self.pair = nnx.Variable({"flag": jnp.array([fill > 1]), "z": jnp.complex64(fill * 1j)})
        self.small = nnx.Variable([jnp.full(3, fill, t) for t in (jnp.int4, jnp.float8_e4m3fn)])
        self.bare = jnp.full(2, fill)


class OddEngine(Engine):
    def __init__(self, fill, **options):
        super().__init__(Odd(fill), optax.adam(0.1), skip_spikes=SpikeRule(4), **options)
        self.calls = nnx.Variable(jnp.int32(fill))
        self.teacher = nnx.Dict(w=nnx.Param(jnp.float32(fill)))

    def loss(self, model, batch):
        self.calls[...] += 1
        model.rngs()
        return sum(jnp.float32(x).sum() for x in jax.tree.leaves(nnx.state(model, nnx.Param)))


def dot(model, batch):
    """A loss of `batch["loss"]` per row, whose gradient is `batch["grad"]`."""
    linear = (model.w[...] * batch["grad"]).sum(axis=1)
    losses = batch["loss"] + (linear - jax.lax.stop_gradient(linear))
    return Mean.of(losses, where=batch.get("mask"))


def dictated(loss=1.0, grad=1.0):
    return {"loss": np.float32([loss]), "grad": np.float32(grad).reshape(1, -1)}


def mse(model, batch):
    return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)


def kickable_mse(model, batch):
    """The batch's "kick" scales the gradient and not the loss, so one update can do unseen harm."""
    loss = mse(model, batch)
    return loss + (batch["kick"] - 1) * (loss - jax.lax.stop_gradient(loss))


def kicked(count, kicks):
    """Batches for `kickable_mse`, with the given kick at each step in `kicks`."""
    return [make_batch(step) | {"kick": kicks.get(step, 1.0)} for step in range(1, count + 1)]


def make_kickable(**options):
    return make_engine(tx=optax.sgd(0.05), loss_fn=kickable_mse, **options)


def masked_mse(model, batch):
    return Mean.of((model(batch["x"]) - batch["y"]) ** 2, where=batch["mask"])


def make_batch(seed=0, rows=16):
    x = np.random.default_rng(seed).normal(size=(rows, 8)).astype(np.float32)
    return {"x": x, "y": np.sin(x[:, 0]) + x[:, 1]}


def make_batches(count, rows=16):
    return [make_batch(seed, rows) for seed in range(count)]


def endless():
    return map(make_batch, itertools.count())


def at(step, action):
    """Returns a callback that calls `action` the first time that the run is at `step`."""
    todo = [step]
    return lambda engine, metrics: (todo.pop(), action()) if metrics.step in todo else None


def saving(directory, every=99, **options):
    return {"checkpoints": Checkpoints(directory, every=every, **options), "progress": False}


def weight(engine):
    return float(engine.model.w[0])


def kinds(history):
    return [event.kind for event in history.events]


def rollbacks(warnings):
    return [int(w.split("back to step ")[1].split(",")[0]) for w in warnings if "Rolled" in w]


def poisoned(batch, value=np.nan, row=0):
    x = batch["x"].copy()
    x[row, 0] = value
    return batch | {"x": x}


def make_engine(model=None, tx=None, loss_fn=mse, **options):
    return Engine(MLP() if model is None else model, tx or optax.adamw(1e-2), loss_fn, **options)


def counter(rate=1.0, **options):
    """An engine whose weight falls by `rate` on each batch of `numbered`."""
    return make_engine(Weights(), optax.inject_hyperparams(optax.sgd)(rate), dot, **options)


def numbered(*numbers):
    return [dictated(loss=-n) for n in range(*numbers)]


def used(history):
    """Returns the numbers of the batches of `numbered` that a `counter` trained on."""
    return (-history["loss"]).astype(int).tolist()


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def sigterm():
    signal.raise_signal(signal.SIGTERM)


def make_run(steps, **options):
    """Returns an engine with dropout, and batches with NaNs and spikes among them."""
    batches = make_batches(steps)
    for index in range(20, steps, 13):
        batches[index]["y"] *= 30
    for index in range(30, steps, 37):
        batches[index] = poisoned(batches[index])
    model = MLP(dropout=0.1, batch_norm=True)
    return make_engine(model, clip_norm=1.0, skip_spikes=SpikeRule(16), **options), batches


def stacked(batches):
    return jax.tree.map(lambda *xs: np.stack(xs), *batches)


def train(engine, batches):
    metrics = [engine.train_step(batch) for batch in batches]
    engine.wait()
    return metrics


def train_by_hand(model, tx, batches, loss_fn=mse, wrt=nnx.Param):
    """The independent reference: a plain optax step. Updates `model` and returns it."""
    graphdef, params, rest = nnx.split(model, wrt, ...)
    params, tx = nnx.as_pure(params), optax.with_extra_args_support(tx)

    @jax.jit
    def step(params, opt_state, batch):
        def value_fn(params):
            return loss_fn(nnx.merge(graphdef, params, rest, copy=True), batch)

        value, grads = jax.value_and_grad(value_fn)(params)
        updates, opt_state = tx.update(
            grads, opt_state, params, value=value, grad=grads, value_fn=value_fn
        )
        return optax.apply_updates(params, updates), opt_state

    opt_state = tx.init(params)
    for batch in batches:
        params, opt_state = step(params, opt_state, batch)
    nnx.update(model, params)
    return model


def snapshot(node, *filters):
    """Returns a host copy of the state of `node`, by path."""

    def copy(x):
        is_key = jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)
        return np.array(jax.random.key_data(x) if is_key else x)

    state = jax.tree.map(copy, nnx.as_pure(nnx.state(node, *filters)))
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}


def learned(engine):
    """Returns all that a skipped step must leave alone."""
    return snapshot((engine.model, engine.optimizer), nnx.Not(nnx.RngState))


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys() and expected
    for path, x in expected.items():
        assert (actual[path].dtype, actual[path].shape) == (x.dtype, x.shape), path
        assert actual[path].tobytes() == x.tobytes(), f"{path}: {actual[path]} != {x}"


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys() and expected
    for path, x in expected.items():
        np.testing.assert_allclose(
            np.float64(actual[path]), np.float64(x), tolerance, tolerance, False, path
        )


@contextlib.contextmanager
def compilations():
    """Collects the name of each program that the backend compiles."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def collective_sizes(compiled, only_entry=False):
    """Returns the number of elements of each result of each collective."""
    text = compiled.as_text().partition("\nENTRY")[2] if only_entry else compiled.as_text()
    names = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    results = re.findall(rf"= (.*?) (?:{names})(?:-start)?\(", text)
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(results))
    return [math.prod(int(n) for n in shape.split(",") if n) for shape in shapes]


def reference_reasons(rule, losses, norms, *, record_zero_norms=False):
    """The spike rule in float64, from its definition.

    Returns each step's reason, and whether float32 could fairly decide otherwise.
    """
    recorded, results = [], []
    for observed in zip(np.float64(losses), np.float64(norms), strict=True):
        if not np.isfinite(observed).all():
            results.append(("NONFINITE", False))
            continue
        reason, borderline = "NONE", False
        if len(recorded) + 1 >= max(2, rule.interval // 2):
            for column, name in [(1, "GRAD_SPIKE"), (0, "LOSS_SPIKE")]:
                values = np.sort([pair[column] for pair in recorded[-rule.interval :]])
                window = np.minimum(values, values[-1 - int(rule.winsorize * len(values))])
                std = window.std(ddof=1) if len(window) > 1 else 0.0
                limit = window.mean() + rule.scaling_factor * std
                if column == 1:
                    limit = max(limit, rule.min_norm_ratio * window.mean())
                if rule.winsorize and np.median(values) > 0:
                    limit = max(limit, window.max() ** 2 / np.median(values))
                reason = name if observed[column] > limit else reason
                borderline |= abs(observed[column] - limit) <= 1e-5 * np.abs(window).max()
        results.append((reason, borderline))
        if observed[1] != 0 or record_zero_norms:
            recorded.append(observed)
    return results


def make_mesh(kind=jax.sharding.AxisType.Auto, **sizes):
    sizes = sizes or {"data": 8}
    if math.prod(sizes.values()) > jax.device_count():
        pytest.skip("This needs more devices than there are.")
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def run_python(*arguments, cwd=TESTS):
    """Runs Python in a new process, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    run = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def in_loopback_namespace(script, timeout):
    """Runs a shell script where there is no network but loopback, or skips the test.

    gloo cannot be told which address to listen on, and cloud clients look for a metadata server.
    """
    setup = "ip link set lo up && hostname localhost || exit 1"
    namespaces = ["--user", "--map-root-user", "--net", "--uts", "--pid", "--kill-child"]
    command = ["unshare", *namespaces, "sh", "-c"]
    try:
        subprocess.run([*command, setup], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"No loopback-only network namespace can be made here: {error}")
    command.append(f"{setup}; {script}")
    return subprocess.run(command, cwd=TESTS, capture_output=True, text=True, timeout=timeout)


def run_isolated(folder, script, *arguments, processes=1):
    """Runs copies of a script together, each given its index. Returns their results and logs."""
    child = shlex.join([sys.executable, script, *map(str, arguments), str(folder)])
    logs = [folder / f"{index}.log" for index in range(processes)]
    starts = [f"{child} {i} >{shlex.quote(str(log))} 2>&1 &" for i, log in enumerate(logs)]
    in_loopback_namespace(" ".join([*starts, "wait"]), 500)
    outputs = [log.read_text() for log in logs]
    results = [re.findall(r"^Result: (.*)", text, re.M) for text in outputs]
    assert all(results), "\n".join(text[-4000:] for text in outputs)
    return [json.loads(found[0]) for found in results], outputs


def steps_in(directory):
    return sorted(int(path.name) for path in directory.iterdir() if path.name.isdigit())


def files_in(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}
