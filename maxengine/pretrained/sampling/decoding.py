"""The device's part of sampling: a few tokens of some answers at a time, through every layer."""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxengine._numerics.metrics import to_host
from maxengine._sharding.axes import Axes, shards_along
from maxengine.pretrained.model import device
from maxengine.pretrained.model.blocks import Stack, locate
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.inputs import forest_of
from maxengine.pretrained.model.linear import Linear
from maxengine.pretrained.model.recurrence import State
from maxengine.pretrained.sampling.cache import Cache, Rows, attend_and_store, recur_and_store
from maxengine.pretrained.sampling.picking import Picking, pick
from maxengine.pretrained.sampling.placing import Shards

_LARGEST_COPY = 2**30  # In weights. Up to this size, a CPU samples from a copy in float32.


class Decoding:
    """Holds a model's caches for one set of prompts. Use it under the mesh of `shards`.

    XLA's CPU runtime copies whatever a scan slices, which would be every weight for every token.
    So there the layers are taken apart once, with their adapters added in, and called in turn.
    The caches are kept under each stack's first number, or each layer's if they are apart.

    Args:
      prompts: On the devices, padded with negative ids.
      n: The slots for each prompt.
      capacity: The tokens in a slot.
    """

    def __init__(
        self, model: Decoder, shards: Shards, prompts: Array, n: int, capacity: int
    ) -> None:
        self._shards = shards
        self._model = self._head = Flat.of(model)
        size = sum(math.prod(x.node.weight.shape) for x in model.linear_layers() if x.layers)
        self._is_apart = shards.mesh is None and device.is_cpu() and size <= _LARGEST_COPY
        self._prompts, self._answers = _start(self._model, prompts, n, capacity, self._is_apart)
        shards.wait_for((self._prompts, self._answers))
        if self._is_apart:
            self._layers = {}
            for numbers, layer in model.stacks():
                stacked = Flat.of((layer, model.config.constants(numbers)))
                for index, number in enumerate(numbers):
                    owner = number if layer.source is None else layer.source
                    self._layers[number] = _taken_apart(stacked, index), owner
            head = nnx.clone(model)
            head.lm_head = _transposed(model.lm_head)  # type: ignore[assignment]
            self._head = Flat.of(head)

    def read(self, tokens: np.ndarray, rows: Rows) -> tuple[Array, Rows]:
        """Adds tokens to their answers' slots. Returns the last layer's output, and the rows."""
        x, own_inputs, rows = _embed(self._model, *self._shards.place((tokens, rows)))
        if not self._is_apart:
            inputs = x, own_inputs, rows, self._prompts, self._answers
            x, self._answers = _all_layers(self._model, *inputs)
            self._shards.wait_for((x, self._answers))
            return x, rows
        for _, (layer, owner) in sorted(self._layers.items()):
            caches = self._prompts[owner], self._answers[owner]
            x, self._answers[owner] = _one_layer(layer, x, own_inputs, rows, *caches)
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
    """Returns the prompts' keys and values, and their answers' first caches."""
    model: Decoder = flat.module()
    shards = shards_along(Axes.current().rows)
    kept, of_prompts, of_answers = model.run(forest_of(prompts)[0])[1], {}, {}

    def caches(layers: Any) -> tuple[Cache | None, Cache | State]:
        layers = jax.tree.map(lambda x: x.reshape(len(x), shards, -1, *x.shape[2:]), layers)
        if isinstance(layers, State):  # Each answer goes on from its prompt's.
            states = jax.tree.map(lambda x: x.swapaxes(0, 1).repeat(n, axis=2), layers)
            return None, _in_place(states)
        count, _, rows, _, *heads = layers[0].shape
        zeros = jnp.zeros((shards, count, rows * n, capacity, *heads), model.dtype)
        key, value = (x.swapaxes(3, 4) for x in layers)
        return Cache(key.mT, value), _in_place(Cache(zeros, zeros))

    for numbers, layer in model.stacks():
        if layer.source is not None:
            continue
        for index, number in enumerate(numbers if is_apart else numbers[:1]):
            part = slice(index, index + 1) if is_apart else slice(None)
            layers = jax.tree.map(operator.itemgetter(part), kept[numbers.start])
            of_prompts[number], of_answers[number] = caches(layers)
    return of_prompts, of_answers


def _in_place(answers: Cache | State) -> Any:
    """Gives the cache the same sharding in every program, so that it is never copied."""
    if jax.sharding.get_abstract_mesh().empty:
        return answers
    axes = Axes.current()
    ways, spec = shards_along(axes.tensor), jax.P(axes.rows)
    if isinstance(answers, Cache) and ways > 1 and answers.key.shape[4] % ways == 0:
        spec = jax.P(axes.rows, None, None, None, axes.tensor)
    return jax.lax.with_sharding_constraint(answers, spec)


@jax.jit
def _taken_apart(stacked: Flat, index: Array) -> Flat:
    layer, constants = jax.tree.map(lambda x: x[index], stacked.module())
    for _, parent in list(nnx.iter_modules(layer)):
        for name, child in list(vars(parent).items()):
            # Routers and experts stay as they are, and so does a layer that rounds its input.
            if type(child) is Linear and not child.multiplies_in_fp8:
                setattr(parent, name, _Transposed(child))
    return Flat.of((layer, constants))


class _Transposed(nnx.Module):
    """A linear layer with its adapter added in, and its weight as [inputs, outputs] in float32.

    With few rows, a CPU multiplies by this in two thirds of the time, as it need not repack it.
    """

    def __init__(self, layer: Linear) -> None:
        self.weight, self.bias = nnx.Param(layer.merged().T), nnx.data(layer.bias)

    def __call__(self, x: Array, *, in_float32: bool = False) -> Array:
        y = x.reshape(-1, x.shape[-1]) @ self.weight[...]
        if self.bias is not None:
            y += self.bias[...]
        return y.astype(jnp.float32 if in_float32 else x.dtype).reshape(*x.shape[:-1], -1)


_transposed = jax.jit(_Transposed)


@jax.jit
def _embed(flat: Flat, tokens: Array, rows: Rows) -> tuple[Array, Array | None, Rows]:
    x, own_inputs = flat.module().embed(tokens)
    return x, own_inputs, rows


def _through(
    parts: Any, x: Array, own_inputs: Any, rows: Rows, prompts: Any, answers: Any, index: Any
) -> tuple[Array, Any]:
    """Runs one layer, whose caches are at `index` along the axis of layers."""
    layer, constants = parts

    def mix(*inputs: Array) -> tuple[Array, Any]:
        if layer.is_recurrent:
            return recur_and_store(layer.mixer.recur, inputs, answers, index, rows)
        new = Cache(*inputs[1:]) if inputs[1:] else None
        caches = jax.tree.map(operator.itemgetter(index), prompts), answers
        return attend_and_store(
            inputs[0], new, *caches, index, rows, constants.window, layer.mixer.scale
        )

    own_input = None if own_inputs is None else own_inputs[..., constants.number, :]
    return layer(x, constants.rotation(rows.starts[..., None] + rows.places), own_input, mix)[:2]


@functools.partial(jax.jit, donate_argnums=5)
def _one_layer(
    flat: Flat, x: Array, own_inputs: Any, rows: Rows, prompts: Any, answers: Any
) -> tuple[Array, Any]:
    return _through(flat.module(), x, own_inputs, rows, prompts, answers, 0)


@functools.partial(jax.jit, donate_argnums=5)
def _all_layers(
    flat: Flat, x: Array, own_inputs: Any, rows: Rows, prompts: Any, answers: Any
) -> tuple[Array, Any]:
    model: Decoder = flat.module()

    # The caches are carried and written in place. As a scan's outputs, they would be copied.
    def body(block: list[Stack], carry: tuple[Array, Any], inputs: Any) -> tuple[Any, None]:
        (x, answers), (layers, repeat) = carry, inputs
        for (numbers, layer), parts in zip(block, layers, strict=True):
            source = layer.source
            first, index = (
                (numbers.start, repeat) if source is None else locate(model.config, source)
            )
            x, cache = _through(parts, x, own_inputs, rows, prompts[first], answers[first], index)
            answers = answers | {first: _in_place(cache)}
        return (x, answers), None

    for block in model.blocks():
        layers = [(layer, model.config.constants(numbers)) for numbers, layer in block]
        inputs = layers, jnp.arange(len(block[0].numbers))
        (x, answers), _ = jax.lax.scan(functools.partial(body, block), (x, answers), inputs)
    return x, answers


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
    return jax.lax.with_sharding_constraint(results, jax.P(Axes.current().rows))
