"""The FLOPs that `fit` records, against counts by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from helpers import MLP, make_batch, make_engine, make_mesh
from maxengine._host import flops
from maxengine.post_training import SFTEngine
from maxengine.pretrained import load
from tiny import MODELS


def flops_per_step(engine, batch, **options):
    history = engine.fit([batch] * 10, **options)
    return history["flops_per_second"][-1] / history["steps_per_second"][-1]


# Each product is done forward and for both of its operands, but the input has no gradient.
OF_THE_MLP = 2 * 16 * (2 * 8 * 16 + 3 * 16 * 1)


@pytest.mark.parametrize(
    "options",
    [
        {"tx": optax.contrib.muon(0.01)},
        {"tx": optax.contrib.muon(0.01), "check_updates": True},
        {"num_microbatches": 2, "mesh": "mesh", "reduce_once": True},
    ],
)
def test_the_count_is_the_models_whatever_the_optimizer_and_the_split(options):
    engine = make_engine(MLP(), **options | ({"mesh": make_mesh()} if "mesh" in options else {}))
    assert flops_per_step(engine, make_batch(), steps_per_call=2) == pytest.approx(OF_THE_MLP)


@pytest.mark.slow
@pytest.mark.parametrize("remat", [False, True])
def test_every_layer_of_a_scan_and_every_chunk_of_the_head_counts_once(remat):
    batch = {"tokens": np.ones((8, 64), int), "loss_mask": np.ones((8, 64), bool)}
    engine = SFTEngine(load(MODELS / "llama", remat=remat), optax.sgd(0.0))
    layer = 16 * (16 + 8 + 8 + 16 + 3 * 24) + 2 * 64 * 16  # Its weights, and attention.
    assert flops_per_step(engine, batch) == pytest.approx(6 * 8 * 64 * (2 * layer + 16 * 40))


def test_a_strided_convolution_counts_forward_and_twice_backward():
    conv = nnx.Conv(3, 5, (3, 3), 2, rngs=nnx.Rngs(0))
    gradients = jax.value_and_grad(lambda conv, x: (conv(x) ** 2).sum(), (0, 1))
    traced = jax.make_jaxpr(gradients)(conv, jnp.ones((2, 8, 8, 3)))
    assert flops.count_flops(traced.jaxpr) == 3 * 2 * (2 * 4 * 4 * 5) * (3 * 3 * 3)


def test_mfu_is_the_share_of_all_devices_peak_where_that_is_known(monkeypatch):
    kinds = "TPU v5 lite", "TPU v5", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA L40"
    assert list(map(flops.peak_flops, kinds)) == [197e12, 459e12, 989e12, 756e12, None]
    engine = make_engine(mesh=make_mesh())
    assert "mfu" not in engine.fit([make_batch()] * 5)
    monkeypatch.setitem(flops._PEAKS, "cpu", 2)
    history = engine.fit([make_batch()] * 5)
    assert history["mfu"][-1] == pytest.approx(history["flops_per_second"][-1] / 16e12)
