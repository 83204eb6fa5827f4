"""Attention in tiles equals dense attention, and does no work that is masked."""

import functools
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forests import random_parents, text_of
from helpers import make_mesh
from maxengine.post_training import Forest
from maxengine.pretrained.model import attention, device
from maxengine.pretrained.model.attention import Layout, fused, tiled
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


@pytest.fixture(scope="module", autouse=True)
def xla_in_place_of_cudnn():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "KERNEL", "xla")
        yield


@pytest.mark.parametrize(
    ("attend", "tile", "lengths", "is_on_a_mesh"),
    [
        (attention.attend, (), [37], False),
        (tiled.attend, (16,), [37, 96], False),
        (tiled.attend, (16,), [90], True),
        (fused.attend, (64,), [37, 150], False),
        pytest.param(fused.attend, (64,), [150], True, marks=pytest.mark.slow),
    ],
    ids=["dense", "tiled", "tiled on a mesh", "fused", "fused on a mesh"],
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
    for attend in attention.attend, fused.attend:
        text = str(with_gradients.trace(attend, (), *[heads] * 4, rows, 9).jaxpr)
        shapes = [np.array(x.split(","), int) for x in re.findall(r"\w\[([\d,]+)\]", text)]
        assert {(shape >= 5000).sum() for shape in shapes} == {0, 1}


@pytest.fixture
def works(caplog):
    caplog.set_level(logging.INFO, "maxengine")
    return lambda: fused.works_on.__wrapped__(jax.devices()[0], jnp.dtype("bfloat16"), 2, 1, 8)


@pytest.mark.slow
def test_a_kernel_is_used_only_if_its_gradients_are_right_too(works, monkeypatch, caplog):
    assert jax.jit(lambda: works() and 1)() == 1  # It is tried while the step is being traced.
    right = jax.nn.dot_product_attention

    def wrong(query, key, value, **options):
        return right(query, jax.lax.stop_gradient(key), value, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", wrong)
    assert not works() and "its results are off" in caplog.text


def test_a_kernel_that_fails_on_the_card_is_not_used(works, monkeypatch, caplog):
    monkeypatch.setattr(fused, "KERNEL", "cudnn")
    assert not works() and "is not used" in caplog.text


@pytest.mark.parametrize(("axes", "is_usable"), [((4, 2), True), ((2, 4), False), ((8, 1), False)])
def test_the_kernel_gets_only_rows_and_heads_that_the_mesh_divides(axes, is_usable, monkeypatch):
    monkeypatch.setattr(device, "platform", lambda: "gpu")
    monkeypatch.setattr(fused, "works_on", lambda *_: True)
    query, key = (np.zeros((4, 64, heads, 8), jnp.bfloat16) for heads in (8, 2))
    with jax.set_mesh(make_mesh(data=axes[0], model=axes[1])):
        assert fused.is_usable(query, key) == is_usable


@pytest.mark.parametrize(("gib", "is_usable"), [(18, False), (60, True)])
def test_a_long_row_goes_to_the_kernel_only_on_a_card_with_room(gib, is_usable, monkeypatch):
    monkeypatch.setattr(device, "platform", lambda: "gpu")
    monkeypatch.setattr(device, "memory", lambda: gib << 30)
    monkeypatch.setattr(fused, "works_on", lambda *_: True)
    query, key = (jax.ShapeDtypeStruct((1, 32_768, x, 128), jnp.bfloat16) for x in (32, 8))
    assert fused.is_usable(query, key) == is_usable
