"""Attention in tiles equals dense attention, and does no work that is masked."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu import like_cudnn
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.interpreters.partial_eval import dce_jaxpr

import cards
from forests import random_parents, text_of
from helpers import make_mesh
from maxengine.post_training import Forest
from maxengine.pretrained.model import attention, device
from maxengine.pretrained.model.attention import Layout, cudnn, fused, tiled
from maxengine.pretrained.model.attention.cudnn import Cudnn
from maxengine.pretrained.model.attention.flash import Flash
from maxengine.pretrained.model.attention.layout import needed_tiles

SCALE = 0.4


def random_rows(rng, length):
    """Returns the parents of two rows."""
    return np.stack([random_parents(rng, length, rng.choice([0, 0.03, 0.3])) for _ in range(2)])


def layout_of(parents):
    return Layout.of(Forest.of(parents, parents < -1, parents, None, levels=2)[0])


def dense(query, key, value, cotangent, rows, window):
    """Returns the result and the three gradients, from their definitions and in float64."""
    mask = np.zeros((*rows.shape, rows.shape[1]), bool)
    for row, place in np.ndindex(rows.shape):
        mask[row, place, text_of(rows[row], place)[-window:]] = True
    shared = query.shape[2] // key.shape[2]
    keys, values = key.repeat(shared, axis=2), value.repeat(shared, axis=2)
    weights = np.exp(SCALE * np.einsum("rqhf,rshf->rhqs", query, keys)) * mask[:, None]
    weights /= weights.sum(axis=-1, keepdims=True)
    by_weights = np.einsum("rqhf,rshf->rhqs", cotangent, values)
    by_scores = SCALE * weights * (by_weights - (weights * by_weights).sum(axis=-1, keepdims=True))
    by_key = np.einsum("rhqs,rqhf->rshf", by_scores, query)
    by_value = np.einsum("rhqs,rqhf->rshf", weights, cotangent)
    return (
        np.einsum("rhqs,rshf->rqhf", weights, values),
        np.einsum("rhqs,rshf->rqhf", by_scores, keys),
        *(x.reshape(*key.shape[:3], shared, -1).sum(axis=3) for x in (by_key, by_value)),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def with_gradients(attend, tile, query, key, value, cotangent, rows, window):
    rest = layout_of(rows), window, SCALE, *tile
    result, pull_back = jax.vjp(lambda *heads: attend(*heads, *rest), query, key, value)
    return result, *pull_back(cotangent)


def flash(*inputs):
    return fused.attend(*inputs, choices=(Flash(32),))


def any_kernel(*inputs):
    return fused.attend(*inputs, choices=(Cudnn(False), Cudnn(True), Flash(128)))


@pytest.fixture(scope="module", autouse=True)
def stand_in_for_cudnn():
    with mock.patch.object(cudnn, "kernel", like_cudnn):
        yield


@pytest.mark.parametrize(
    ("attend", "tile", "lengths", "is_on_a_mesh"),
    [
        (attention.attend, (), [37], False),
        (tiled.attend, (16,), [37, 96], False),
        (tiled.attend, (16,), [90], True),
        (flash, (), [150], False),
        pytest.param(any_kernel, (), [37, 700], False, marks=pytest.mark.slow),
        pytest.param(any_kernel, (), [150], True, marks=pytest.mark.slow),
    ],
    ids=["dense", "tiled", "tiled on a mesh", "flash", "any kernel", "any kernel on a mesh"],
)
@settings(max_examples=15)
@given(
    window=st.sampled_from([1, 5, 17, 40, 2**30]),
    seed=st.integers(0, 10**6),
)
def test_results_and_gradients_are_the_dense_ones(
    attend, tile, lengths, is_on_a_mesh, window, seed
):
    rng = np.random.default_rng(seed)
    length, mesh = int(rng.choice(lengths)), make_mesh(data=2, model=2) if is_on_a_mesh else None
    arrays = [rng.normal(size=(2, length, heads, 8)) for heads in (4, 2, 2, 4)]
    rows = random_rows(rng, length)
    expected = dense(*arrays, rows, window)
    with jax.set_mesh(mesh):
        if mesh is not None:
            arrays = jax.device_put(arrays, jax.P("data", None, "model"))
        found = with_gradients(attend, tile, *arrays, rows, window)
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-5)


@pytest.mark.parametrize(
    ("kernel", "looks_ahead"),
    [("dense", True), ("tiled", True), (Flash(32), True), (Cudnn(True), False)],
    ids=str,
)
def test_sinks_and_tokens_that_look_ahead_give_the_written_out_softmax(kernel, looks_ahead):
    rng, places = np.random.default_rng(0), np.arange(150)
    *arrays, cotangent = (rng.normal(size=(1, 150, x, 8)) for x in (4, 2, 2, 4))
    # Two documents, each with a picture that spans several tiles.
    ends, reach = np.where(places < 90, 90, 150), places.copy()
    if looks_ahead:
        reach[10:75], reach[95:140] = 74, 139
    layout = Layout(*(jnp.asarray(x)[None] for x in (places, ends, places, places < 0)))
    layout = layout._replace(reach=jnp.asarray(reach)[None] if looks_ahead else None)
    sees = (places <= reach[:, None]) & (ends == ends[:, None]) & (places[:, None] - places < 50)

    def written_out(query, key, value, sinks):
        scores = SCALE * jnp.einsum("rqhf,rshf->rhqs", query, key.repeat(2, axis=2))
        weights = jnp.exp(scores) * sees
        weights /= weights.sum(axis=-1, keepdims=True) + jnp.exp(sinks)[:, None, None]
        return jnp.einsum("rhqs,rshf->rqhf", weights, value.repeat(2, axis=2))

    def ours(query, key, value, sinks):
        inputs = query, key, value, layout, 50, SCALE
        if kernel == "dense":
            return attention.attend(*inputs, sinks)
        if kernel == "tiled":
            return tiled.attend(*inputs, 16, sinks)
        return fused.attend(*inputs, (kernel,), sinks)

    def results(fn):
        result, pull_back = jax.vjp(fn, *map(jnp.float32, arrays), jnp.arange(1.0, 5.0))
        return result, *pull_back(jnp.float32(cotangent))

    found, expected = (jax.jit(results, static_argnums=0)(fn) for fn in (ours, written_out))
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("forks", "window", "count"),
    [
        ({}, 99, 36),
        (dict.fromkeys([8, 16, 24], -1), 99, 12),
        (dict.fromkeys(range(12, 32, 4), 7), 99, 3 + 6 * 3),
        ({}, 4, 15),
        (dict.fromkeys(range(8, 32), -1), 99, 3 + 6),
    ],
    ids=["causal", "documents", "answers", "window", "padding"],
)
def test_only_the_tiles_that_can_be_seen_are_visited(forks, window, count):
    parents = jnp.array([[forks.get(place, place - 1) for place in range(32)]])
    assert needed_tiles(layout_of(parents), window, 4).sum() == count


def test_no_array_of_a_long_row_has_its_length_twice():
    heads, rows = np.zeros((1, 5000, 2, 8), "f4"), np.arange(-1, 4999)[None]
    for attend in attention.attend, flash:
        text = str(with_gradients.trace(attend, (), *[heads] * 4, rows, 9).jaxpr)
        shapes = [np.array(x.split(","), int) for x in re.findall(r"\w\[([\d,]+)\]", text)]
        assert {(shape >= 5000).sum() for shape in shapes} == {0, 1}


@pytest.mark.parametrize(
    ("forks", "padding", "window", "chosen"),
    [
        ({}, 0, 2048, 0),
        ({}, 300, 2048, 0),
        ({}, 0, 2047, 1),
        ({2047: -1}, 0, 2048, 1),
        ({1500: 1000}, 0, 2048, 1),
        ({}, 0, 100, 2),
        (dict.fromkeys(range(0, 2048, 100), -1), 0, 2048, 2),
    ],
    ids=["a text", "padded", "window", "one token more", "branch", "short window", "documents"],
)
def test_rows_go_to_the_fastest_kernel_that_is_right_for_them(forks, padding, window, chosen):
    parents = jnp.array([[forks.get(place, place - 1) for place in range(2048)]])
    is_padding = jnp.arange(2048)[None] >= 2048 - padding
    layout = Layout.of(Forest.of(parents, is_padding, parents, None, levels=2)[0])
    assert fused.choose((Cudnn(False), Cudnn(True), Flash(128)), layout, window) == chosen


@pytest.mark.parametrize(
    ("rows", "length", "features", "gib", "expected"),
    [
        (1, 512, 128, 18, [Cudnn(True)]),
        (4, 8192, 128, 18, [Cudnn(False), Flash(128)]),
        (1, 8192, 128, 18, [Cudnn(False), Cudnn(True), Flash(128)]),
        (1, 8192, 512, 59, [Flash(32)]),
        (1, 65_536, 128, 59, [Cudnn(False), Flash(128)]),
        (1, 65_536, 128, 18, [Flash(128)]),
    ],
)
def test_a_step_holds_the_kernels_that_its_card_has_room_for(rows, length, features, gib, expected):
    query, key = (jax.ShapeDtypeStruct((rows, length, x, features), jnp.bfloat16) for x in (32, 8))
    with cards.as_card(gib), mock.patch.object(device, "platform", lambda: "gpu"):
        assert list(map(repr, fused.kernels_for(query, key))) == list(map(repr, expected))


def test_without_our_kernel_cudnn_takes_longer_rows(monkeypatch):
    monkeypatch.setattr(type(fused.CUDNN), "passes", lambda trial, *_: trial is fused.CUDNN)
    monkeypatch.setattr(device, "memory", lambda: 18 << 30)
    heads = jax.ShapeDtypeStruct((1, 16_384, 32, 128), jnp.bfloat16)
    assert fused.kernels_for(heads, heads) == (Cudnn(False), Cudnn(True))


def test_the_real_cudnn_runs_its_forward_pass_once():
    """It is traced and not run. JAX must still save its result where `Cudnn` looks for it."""
    real = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    heads, rows = np.zeros((1, 256, 2, 64), jnp.bfloat16), np.arange(-1, 255)[None]
    with cards.as_card(59), mock.patch.object(cudnn, "kernel", real):
        traced = with_gradients.trace(any_kernel, (), *[heads] * 4, rows, 9).jaxpr.jaxpr
    text = str(dce_jaxpr(traced, [True] * 4)[0])
    assert [len(re.findall(rf"= dot_product_attention_{x}", text)) for x in ("fwd", "bwd")] == [
        2,
        2,
    ]
