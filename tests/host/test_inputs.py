"""The forms that a batch may take, and the errors for bad arguments."""

import collections
import dataclasses
import types

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from helpers import MLP, assert_same_bits, make_batch, make_engine, mse, snapshot, train
from maxengine import Engine, Mean


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object
    y: object


class ArrayLike:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def by_key(batch):
    return batch["x"], batch["y"]


FORMS = {
    "numpy": (lambda x, y: {"x": x, "y": y}, by_key),
    "float64": (lambda x, y: {"x": np.float64(x), "y": np.int64(y)}, by_key),
    "array_like": (lambda x, y: {"x": ArrayLike(x), "y": ArrayLike(y)}, by_key),
    "lists": (lambda x, y: {"x": x.tolist(), "y": y.tolist()}, by_key),
    "tuple": (lambda x, y: (x, y), tuple),
    "list": (lambda x, y: [x, y], tuple),
    "dataclass": (Record, lambda b: (b.x, b.y)),
    "user_dict": (lambda x, y: collections.UserDict(x=x, y=y), by_key),
    "nested": (
        lambda x, y: types.MappingProxyType({"r": Record(x, y), "none": None}),
        lambda b: (b["r"].x, b["r"].y),
    ),
    "scalars": (
        lambda x, y: {"x": x, "y": y, "one": 1.0, "zero": np.int64(0)},
        lambda b: (b["x"] * b["one"], b["y"] + b["zero"]),
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_batch_gives_the_same_step(name):
    pack, unpack = FORMS[name]
    x, y = make_batch()["x"], np.arange(16, dtype=np.int32)
    expected = make_engine(num_microbatches=2)
    expected.train_step({"x": jnp.asarray(x), "y": jnp.asarray(y)})
    engine = make_engine(
        loss_fn=lambda model, b: mse(model, dict(zip("xy", unpack(b), strict=True))),
        num_microbatches=2,
    )
    engine.train_step(pack(x, y))
    assert_same_bits(snapshot(engine), snapshot(expected))


def test_a_loader_may_reuse_its_buffer():
    # XLA takes an aligned NumPy array without copying it.
    raw = np.zeros(4096 * 8 + 16, np.float32)
    start = -raw.ctypes.data % 64 // 4
    batch = {"x": raw[start : start + 4096 * 8].reshape(4096, 8), "y": np.zeros(4096, np.float32)}
    engine, metrics = make_engine(MLP(width=256)), []
    for _ in range(10):
        batch["x"][...] = 1
        metrics.append(engine.train_step(batch))
        batch["x"][...] = np.nan
    assert not any(m.skipped for m in metrics)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": "hello"}, r'batch\["text"\] is not an array.*Tokenize'),
        ({"text": np.array(["a"] * 16)}, r'batch\["text"\] is not an array'),
        ({"ragged": [[1], [1, 2]]}, r'batch\["ragged"\] is not an array.*pad rows'),
        ({"y": np.ones(8)}, "arrays differ in their numbers of rows"),
        (make_batch(rows=30), r'batch\["x"\] has 30 rows.*num_microbatches=4.*to 32 rows'),
        (make_batch(rows=0), "has no rows"),
        ({"x": 1.0, "y": 1.0}, "only scalars"),
    ],
)
def test_a_bad_batch_names_its_field_and_changes_nothing(change, message):
    engine = make_engine(num_microbatches=4)
    before = snapshot(engine)
    with pytest.raises((TypeError, ValueError), match=message):
        engine.train_step(make_batch() | change)
    assert_same_bits(snapshot(engine), before)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda y: y, r"The loss has shape \(16,\).*Mean.of"),
        (lambda y: None, "The loss is of type NoneType"),
        (lambda y: Mean(y, 1), "The loss's total has shape"),
        (lambda y: (y.sum(), y.size), r"aux of type int.*Mean\(total, weight\)"),
        (lambda y: (y.sum(), {"name": "text"}), r'aux\["name"\] is of type str'),
        (lambda y: (y.sum(), {"inner": {"a": 1}}), r'aux\["inner"\] is of type dict'),
        (lambda y: (y.sum(), {"few": y[:3]}), r'aux\["few"\] has shape \(3,\).*16 rows'),
    ],
)
def test_a_bad_loss_says_what_to_return(result, message):
    engine = make_engine(loss_fn=lambda model, batch: result(model(batch["x"])))
    with pytest.raises((TypeError, ValueError), match=message):
        engine.train_step(make_batch())
    engine.loss_fn = mse
    assert train(engine, [make_batch()])[0].step == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"wrt": nnx.LoRAParam}, "wrt=LoRAParam matches no variable.*holds Param"),
        ({"model": nnx.Dict(n=nnx.Param(jnp.arange(3)))}, "model.n, whose dtype int32"),
        ({"model": {"a": 1}}, "not an nnx.Module"),
        ({"tx": optax.adam}, "not an optax transformation"),
        ({"loss_fn": None}, "override loss"),
        ({"clip_norm": 0}, "clip_norm=0"),
        ({"clip_norm": True}, "clip_norm=True"),
        ({"skip_spikes": 6.0}, "or a SpikeRule"),
        ({"num_microbatches": 0}, "num_microbatches=0"),
        ({"max_consecutive_skips": 1.5}, "max_consecutive_skips=1.5"),
        ({"grad_dtype": jnp.int8}, "not a float dtype"),
        ({"donate": "no"}, "donate='no'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Engine(**{"model": MLP(), "tx": optax.sgd(0.1), "loss_fn": mse} | arguments)


@pytest.mark.parametrize("big", [np.full(16, 2**40 + 5), np.full(16, 2**63, np.uint64), 2**40 + 5])
def test_integers_that_do_not_fit_are_refused_if_the_loss_reads_them(big, warnings_of):
    batch = make_batch() | {"id": big, "small": np.arange(16)}
    assert train(make_engine(), [batch] * 2)[-1].step == 2 and not warnings_of()
    engine = make_engine(loss_fn=lambda model, batch: mse(model, batch) + jnp.sum(batch["id"]))
    with pytest.raises(ValueError, match=r'batch\["id"\] holds integers that do not fit'):
        engine.train_step(batch)
    assert engine.step[...] == 0


def test_rngs_in_the_batch_advance():
    def loss(model, batch):
        return mse(model, batch), {"noise": batch["rngs"].normal(batch["y"].shape)}

    engine = make_engine(loss_fn=loss, num_microbatches=2)
    metrics = train(engine, [make_batch() | {"rngs": nnx.Rngs(0)}] * 3)
    assert len(np.unique([m.aux["noise"] for m in metrics])) == 3 * 16
