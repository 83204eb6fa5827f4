"""The device's part of sampling: a few tokens of some answers at a time, through every layer."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxengine._numerics.metrics import to_host
from maxengine.pretrained.model import device
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.layers import Linear
from maxengine.pretrained.sampling.cache import Cache, Rows, attend_and_store
from maxengine.pretrained.sampling.picking import Picking, pick
from maxengine.pretrained.sampling.placing import Shards

_LARGEST_COPY = 2**30  # In weights. Up to this size, a CPU samples from a copy in float32.


class Decoding:
    """Holds a model's caches for one set of prompts. Use it under the mesh of `shards`.

    XLA's CPU runtime copies whatever a scan slices, which would be every weight for every token.
    So there the layers are taken apart once, with their adapters added in, and called in turn.

    Args:
      prompts: On the devices, padded with negative ids.
      n: The slots for each prompt.
      capacity: The tokens in a slot.
    """

    def __init__(
        self, model: Decoder, shards: Shards, prompts: Array, n: int, capacity: int
    ) -> None:
        self._shards, self._scale = shards, model.config.attention_scale
        self._model = self._head = Flat.of(model)
        size = sum(math.prod(x.weight.shape) for name, x in model.linear_layers() if "{}" in name)
        self._is_apart = shards.mesh is None and device.is_cpu() and size <= _LARGEST_COPY
        self._prompts, self._answers = _start(self._model, prompts, n, capacity, self._is_apart)
        shards.wait_for((self._prompts, self._answers))
        if self._is_apart:
            numbers = range(model.config.layers)
            self._layers = [_taken_apart(self._model, number) for number in numbers]
            if model.dtype != jnp.float32 or model.lm_head.lora_A is not None:
                head = nnx.clone(model)
                head.lm_head = _with_merged_weights(model.lm_head)
                self._head = Flat.of(head)

    def read(self, tokens: np.ndarray, rows: Rows) -> tuple[Array, Rows]:
        """Adds tokens to their answers' slots. Returns the last layer's output, and the rows."""
        x, rows = _embed(self._model, *self._shards.place((tokens, rows)))
        if not self._is_apart:
            x, self._answers = _all_layers(self._model, x, rows, self._prompts, self._answers)
            self._shards.wait_for((x, self._answers))
            return x, rows
        for number, layer in enumerate(self._layers):
            caches = self._prompts[number], self._answers[number]
            x, self._answers[number] = _one_layer(layer, x, rows, *caches, self._scale)
        return x, rows

    def sample(
        self, tokens: np.ndarray, rows: Rows, slots: int, picking: Picking
    ) -> tuple[np.ndarray, np.ndarray]:
        """Reads one token of each row. Returns the next, and its log-probability."""
        picked, logprobs = _pick(self._head, *self.read(tokens, rows), slots, picking)
        return to_host(picked), to_host(logprobs)


@dataclasses.dataclass(frozen=True, eq=False)
class _Structure:
    tree: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """A module that is flattened once. Doing that for each token would keep the device waiting."""

    leaves: list[Array]
    structure: _Structure = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, module: Any) -> "Flat":
        leaves, tree = jax.tree.flatten(module)
        return cls(leaves, _shared_structure(tree))

    def module(self) -> Any:
        return self.structure.tree.unflatten(self.leaves)


# Equal structures become one object, which jit then compares by identity.
_shared_structure = functools.lru_cache(64)(_Structure)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _start(flat: Flat, prompts: Array, n: int, capacity: int, is_apart: bool) -> tuple[Any, Any]:
    """Returns the prompts' keys and values, and empty caches for their answers."""
    model: Decoder = flat.module()
    config, shards = model.config, device.shards_along(device.row_axis())

    def by_shard(x: Array) -> Array:
        return x.reshape(len(x), shards, -1, *x.shape[2:]).swapaxes(3, 4)

    def empty(layers: int) -> Cache:
        shape = shards, layers, len(prompts) // shards * n, capacity
        zeros = jnp.zeros((*shape, config.kv_heads, config.head_dim), model.dtype)
        return _in_place(Cache(zeros, zeros))

    shared = Cache(*map(by_shard, model.run_rows(prompts, None, None)[1]))
    if not is_apart:
        return shared, empty(config.layers)
    return [Cache(*each) for each in zip(*shared, strict=True)], [empty(1) for _ in shared.key]


def _in_place(answers: Cache) -> Cache:
    """Gives the cache the same sharding in every program, so that it is never copied."""
    if jax.sharding.get_abstract_mesh().empty:
        return answers
    ways = device.shards_along("model")
    heads = "model" if ways > 1 and answers.key.shape[4] % ways == 0 else None
    spec = jax.P(device.row_axis(), None, None, None, heads)
    return jax.lax.with_sharding_constraint(answers, spec)


@jax.jit
def _taken_apart(flat: Flat, number: Array) -> Flat:
    stacked = (model := flat.module()).layers, *model.per_layer()
    layer, *settings = jax.tree.map(lambda x: jnp.asarray(x)[number], stacked)
    return Flat.of((_with_merged_weights(layer), *settings))


def _with_merged_weights(module: nnx.Module) -> Any:
    module = nnx.clone(module)
    for _, layer in list(nnx.iter_modules(module)):
        if isinstance(layer, Linear):
            layer.weight = nnx.Param(layer.merged())
            layer.lora_A = layer.lora_B = None
    return module


@jax.jit
def _embed(flat: Flat, tokens: Array, rows: Rows) -> tuple[Array, Rows]:
    return flat.module().embed(tokens), rows


def _through(
    parts: Any, x: Array, rows: Rows, prompts: Cache, answers: Cache, number: Any, scale: float
) -> tuple[Array, Cache]:
    layer, window, frequencies = parts

    def attend(query: Array, key: Array, value: Array) -> tuple[Array, Cache]:
        new = Cache(key, value)
        return attend_and_store(query, new, prompts, answers, number, rows, window, scale)

    positions = rows.starts[..., None] + rows.places
    return layer(x, positions[..., None] * frequencies, attend)


@functools.partial(jax.jit, static_argnums=5, donate_argnums=4)
def _one_layer(
    flat: Flat, x: Array, rows: Rows, prompts: Cache, answers: Cache, scale: float
) -> tuple[Array, Cache]:
    return _through(flat.module(), x, rows, prompts, answers, 0, scale)


@functools.partial(jax.jit, donate_argnums=4)
def _all_layers(
    flat: Flat, x: Array, rows: Rows, prompts: Cache, answers: Cache
) -> tuple[Array, Cache]:
    model: Decoder = flat.module()

    # The cache is carried and written in place. As a scan's output, it would be copied.
    def body(carry: tuple[Array, Cache], inputs: Any) -> tuple[Any, None]:
        (x, answers), (parts, prompts, number) = carry, inputs
        scale = model.config.attention_scale
        x, answers = _through(parts, x, rows, prompts, answers, number, scale)
        return (x, _in_place(answers)), None

    inputs = (model.layers, *model.per_layer()), prompts, jnp.arange(model.config.layers)
    return jax.lax.scan(body, (x, answers), inputs)[0]


@jax.jit
def _pick(flat: Flat, x: Array, rows: Rows, slots: Array, picking: Picking) -> tuple[Array, Array]:
    model: Decoder = flat.module()

    # A token's key depends on its answer and its place alone, and not on which others are left.
    def key_at(answer: Array, place: Array) -> Array:
        key = jax.random.wrap_key_data(picking.key_data)
        return jax.random.fold_in(jax.random.fold_in(key, answer), place)

    answers = slots * jnp.arange(len(x))[:, None] + rows.slots
    keys = jax.vmap(jax.vmap(key_at))(answers, rows.places[..., 0])
    logits = model.project(model.norm(x[:, :, 0]))
    results = jax.vmap(jax.vmap(lambda row, key: pick(row, key, picking)))(logits, keys)
    if jax.sharding.get_abstract_mesh().empty:
        return results
    return jax.lax.with_sharding_constraint(results, jax.P(device.row_axis()))
