"""The device's part of sampling: the prefill, and a few tokens of some answers at a time."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxengine._forest import Forest, Images
from maxengine._host.out_of_memory import ran_out
from maxengine._sharding.axes import Axes, shards_along
from maxengine.pretrained.model import device
from maxengine.pretrained.model.attention import Layout
from maxengine.pretrained.model.blocks import Stack, locate, mixer_for
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.inputs import forest_of
from maxengine.pretrained.model.recurrence import Order, State
from maxengine.pretrained.sampling import cache, weights
from maxengine.pretrained.sampling.cache import Cache, Rows
from maxengine.pretrained.sampling.picking import Picking, pick
from maxengine.pretrained.sampling.placing import Shards
from maxengine.pretrained.sampling.sizes import Sizes, kept_of_one_token
from maxengine.pretrained.sampling.weights import Flat

_LARGEST_COPY = 2**30  # In weights. Up to this size, a CPU samples from a copy in float32.


class Packed(NamedTuple):
    """Prompts for one prefill, side by side in rows. Every array starts with an axis of shards.

    Attributes:
      tokens, segment_ids: [shards, rows, width]. There is padding only at the end of a row, so the
        model moves no token.
      slots, rows, offsets: For each prompt its slot, and where it starts. -1 follows the last slot.
      images: Those among the tokens, if any prompt has one.
    """

    tokens: Any
    segment_ids: Any
    slots: Any
    rows: Any
    offsets: Any
    images: Images | None = None


class Caches(NamedTuple):
    """All that is kept between steps.

    Attributes:
      prompts, answers: Under each stack's first number, or each layer's if the layers are apart.
        A recurrent layer has no cache of prompts.
      latest: The token that each slot's last step drew.
    """

    prompts: dict[int, Cache | None]
    answers: dict[int, Cache | State]
    latest: Array


class Decoding:
    """Holds the caches, and the weights to sample from. Use it under the mesh of `shards`.

    Attributes:
      is_apart: Whether the layers are called in turn, and not scanned. XLA's CPU runtime copies
        whatever a scan slices, which would be every weight for every token.
    """

    def __init__(self, model: Decoder, shards: Shards, sizes: Sizes) -> None:
        self._shards, self._sizes = shards, sizes
        size = sum(math.prod(x.node.weight.shape) for x in model.linear_layers() if x.layers)
        self.is_apart = shards.mesh is None and device.is_cpu() and size <= _LARGEST_COPY
        self._model = Flat.of(model)
        self._caches = start(self._model, sizes, self.is_apart)
        shards.wait_for(self._caches)
        if sizes.merges and not self.is_apart:
            try:
                self._model = jax.block_until_ready(Flat.of(weights.merged(model)))
            except jax.errors.JaxRuntimeError as error:
                # Something else has taken the room. Other hosts would not know to do without.
                if shards.spans_processes or not ran_out(error):
                    raise
        if self.is_apart:
            self._layers = {}
            for numbers, layer in model.stacks():
                stacked = Flat.of((layer, model.config.constants(numbers)))
                for index, number in enumerate(numbers):
                    owner = number if layer.source is None else layer.source
                    self._layers[number] = weights.taken_apart(stacked, index), owner
            ends = nnx.clone(model)
            ends.lm_head, ends.layers = weights.transposed(model.lm_head), None
            self._ends, self._sources = Flat.of(ends), {x.layer.source for x in model.stacks()}

    def prefill(self, packed: Packed) -> None:
        """Puts prompts into their slots."""
        packed = self._shards.place(packed)
        if not self.is_apart:
            self._caches = prefill(self._model, self._caches, packed)
            self._shards.wait_for(self._caches)
            return
        (x, *others), forest, packed = _embed_prompts(self._ends, packed)
        kept = dict[int, Any]()
        for number, (layer, owner) in sorted(self._layers.items()):
            held, inputs = _holding_prompts(self._caches, owner), (x, *others, kept.get(owner))
            x, own, held[owner] = _prefill_layer(layer, inputs, forest, held[owner], packed)
            if number in self._sources:
                kept[number] = own

    def read(self, rows: Rows, picking: Picking | None = None) -> Any:
        """Adds tokens to their answers' slots.

        Returns:
          With `picking`, each row's next token and its log-probability, still on the devices.
        """
        rows, n = self._shards.place(rows), self._sizes.n
        if not self.is_apart:
            self._caches, picked = step(self._model, self._caches, rows, picking, n)
            self._shards.wait_for((self._caches, picked))
            return picked
        prompts, answers, _ = self._caches
        (x, own_inputs), rows = _embed(self._ends, rows)
        for _, (layer, owner) in sorted(self._layers.items()):
            caches = prompts[owner], answers[owner]
            x, answers[owner] = _one_layer(layer, (x, own_inputs), *caches, rows, n)
        return None if picking is None else _pick_apart(self._ends, x, rows, picking)


@functools.partial(jax.jit, static_argnums=(1, 2))
def start(flat: Flat, sizes: Sizes, is_apart: bool) -> Caches:
    """Returns empty caches."""
    model, kept = flat.module(), kept_of_one_token(flat)
    shards = shards_along(Axes.current().rows)
    caches = Caches({}, {}, jnp.zeros((shards, sizes.slots), jnp.int32))
    owners = [numbers for numbers, layer in model.stacks() if layer.source is None]
    for number, stack in [(x, own.start) for own in owners for x in (own if is_apart else own[:1])]:
        first = shards, 1 if is_apart else len(kept[stack][0])
        if isinstance(kept[stack], State):
            slots = *first, sizes.slots + sizes.prompts
            states = (jnp.zeros((*slots, *x.shape[2:]), x.dtype) for x in kept[stack])
            caches.prompts[number], caches.answers[number] = None, State(*states)
            continue
        heads, features = kept[stack][0].shape[3:]
        values = jnp.zeros((*first, sizes.prompts, heads, sizes.width, features), model.dtype)
        own = jnp.zeros((*first, sizes.slots, sizes.capacity, heads, features), model.dtype)
        caches.prompts[number], caches.answers[number] = Cache(values.mT, values), Cache(own, own)
    return _in_place(caches)


def _in_place(caches: Caches) -> Caches:
    """Gives the caches the same sharding in every program, so that they are never copied."""
    if jax.sharding.get_abstract_mesh().empty:
        return caches

    def split(x: Any, heads_axis: int = 0) -> Any:
        spec: list[Any] = [Axes.current().rows]
        if isinstance(x, Cache):
            spec += [*[None] * (heads_axis - 1), cache.heads_axes(x.key.shape[heads_axis])]
        return jax.lax.with_sharding_constraint(x, jax.P(*spec))

    prompts = {number: split(x, 3) for number, x in caches.prompts.items()}
    answers = {number: split(x, 4) for number, x in caches.answers.items()}
    return Caches(prompts, answers, split(caches.latest))


@functools.partial(jax.jit, donate_argnums=1)
def prefill(flat: Flat, caches: Caches, packed: Packed) -> Caches:
    kept = flat.module().run(_forest_in(packed))[1]
    for number in caches.prompts:
        held = _holding_prompts(caches, number)
        held[number] = _store_prompts(held[number], kept[number], packed)
    return _in_place(caches)


def _forest_in(packed: Packed) -> Forest:
    given = packed.tokens, packed.segment_ids, packed.images
    tokens, segments, images = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), given)
    return forest_of(tokens, segments, images=images)[0]


def _holding_prompts(caches: Caches, number: int) -> dict[int, Any]:
    """A recurrent layer keeps its prompts' states among its answers'."""
    return caches.answers if caches.prompts[number] is None else caches.prompts


@jax.jit
def _embed_prompts(ends: Flat, packed: Packed) -> tuple[Any, Forest, Packed]:
    """Also moves the prompts to the device, once for all layers."""
    model, forest = ends.module(), _forest_in(packed)
    inputs = *model.embed(forest.tokens, forest.images), model.config.turned_positions(forest)
    return inputs, forest, packed


@functools.partial(jax.jit, donate_argnums=3)
def _prefill_layer(flat: Flat, inputs: Any, forest: Forest, held: Any, packed: Packed) -> Any:
    """Returns one layer's output, its keys and values or its state, and the cache with those."""
    (layer, constants), (x, own_inputs, positions, shared) = flat.module(), inputs
    order = Order.of(forest) if layer.is_recurrent else None
    mix = mixer_for(layer, constants, Layout.of(forest), order, shared)
    own_input = None if own_inputs is None else own_inputs[..., constants.number, :]
    x, kept, _ = layer(x, constants.rotation(positions), own_input, mix)
    return x, kept, _store_prompts(held, [y[None] for y in kept], packed) if kept else held


def _store_prompts(held: Cache | State, kept: Any, packed: Packed) -> Any:
    """Copies each prompt to its slot. `kept` has keys and values, or states, by layers and rows."""
    kept = [x.reshape(len(x), len(packed.slots), -1, *x.shape[2:]) for x in kept]
    layers = jnp.arange(held[0].shape[1])

    def store(index: Array, held: Cache | State, kept: Any, packed: Packed) -> Any:
        slot, row, offset = (x[index] for x in packed[2:5])
        if isinstance(held, State):
            at, new = -1 - slot, [x[:, row] for x in kept]
        else:
            places = offset + jnp.arange(packed.tokens.shape[1])  # What follows it is masked.
            key, value = (x[layers[:, None], row, places].swapaxes(1, 2) for x in kept)
            at, new = slot, [key.mT, value]
        at = jnp.where(slot < 0, held[0].shape[1], at)
        pairs = zip(held, new, strict=True)
        return type(held)(*(x.at[layers, at].set(y, mode="drop") for x, y in pairs))

    def body(index: Array, held: Cache | State) -> Any:
        return jax.vmap(store, (None, 0, 1, 0))(index, held, kept, packed)

    with jax.named_scope(f"up_to_{packed.slots.shape[1]}_times"):
        return jax.lax.fori_loop(0, (packed.slots >= 0).sum(axis=1).max(), body, held)


def _through(parts: Any, carry: Any, caches: Any, index: Any, rows: Rows, n: int) -> Any:
    """Runs one layer, whose two caches are at `index` along the axis of layers.

    Returns:
      Its output, and the answers' cache.
    """
    (layer, constants), (x, own_inputs) = parts, carry

    def mix(*inputs: Array) -> tuple[Array, Any]:
        if layer.is_recurrent:
            return cache.recur_and_store(layer.mixer.recur, inputs, caches[1], index, rows)
        new, scale = Cache(*inputs[1:]) if inputs[1:] else None, layer.mixer.scale
        return cache.attend_and_store(
            inputs[0],
            new,
            caches,
            index,
            rows,
            constants.window,
            scale,
            n,
            layer.mixer.sink_scores(),
        )

    own_input = None if own_inputs is None else own_inputs[..., constants.number, :]
    positions = (rows.starts - rows.saved)[..., None] + rows.places
    return layer(x, constants.rotation(positions[..., None]), own_input, mix)[:2]


@jax.jit
def _embed(ends: Flat, rows: Rows) -> tuple[Any, Rows]:
    """Also moves the rows to the device, once for all layers."""
    return ends.module().embed(rows.tokens), rows


@functools.partial(jax.jit, donate_argnums=3, static_argnums=5)
def _one_layer(layer: Flat, carry: Any, prompts: Any, answers: Any, rows: Rows, n: int) -> Any:
    return _through(layer.module(), carry, (prompts, answers), 0, rows, n)


@jax.jit
def _pick_apart(ends: Flat, x: Array, rows: Rows, picking: Picking) -> tuple[Array, Array]:
    return _pick(ends.module(), x, rows, picking)


@functools.partial(jax.jit, donate_argnums=1, static_argnums=4)
def step(
    flat: Flat, caches: Caches, rows: Rows, picking: Picking | None, n: int
) -> tuple[Caches, Any]:
    model: Decoder = flat.module()
    latest = jax.vmap(lambda x, slots: x[slots])(caches.latest, rows.slots)
    x, own_inputs = model.embed(jnp.where(rows.tokens < 0, latest[..., None], rows.tokens))

    # The caches are carried and written in place. As a scan's outputs, they would be copied.
    def body(block: list[Stack], carry: tuple[Array, Any], inputs: Any) -> tuple[Any, None]:
        (x, answers), (layers, repeat) = carry, inputs
        for (numbers, layer), parts in zip(block, layers, strict=True):
            source = layer.source
            first, index = (
                (numbers.start, repeat) if source is None else locate(model.config, source)
            )
            both = caches.prompts[first], answers[first]
            x, own = _through(parts, (x, own_inputs), both, index, rows, n)
            answers = _in_place(caches._replace(answers=answers | {first: own})).answers
        return (x, answers), None

    answers = caches.answers
    for block in model.blocks():
        layers = [(layer, model.config.constants(numbers)) for numbers, layer in block]
        inputs = layers, jnp.arange(len(block[0].numbers))
        (x, answers), _ = jax.lax.scan(functools.partial(body, block), (x, answers), inputs)
    if picking is None:
        return _in_place(caches._replace(answers=answers)), None
    picked = _pick(model, x, rows, picking)
    note = jax.vmap(lambda x, slots, tokens: x.at[slots].set(tokens, mode="drop"))
    latest = note(caches.latest, rows.slots, picked[0])
    return _in_place(Caches(caches.prompts, answers, latest)), picked


def _pick(model: Decoder, x: Array, rows: Rows, picking: Picking) -> tuple[Array, Array]:
    # A token's key depends on its answer and its place alone, and not on which others are left.
    def key_at(answer: Array, place: Array) -> Array:
        key = jax.random.wrap_key_data(picking.key_data)
        return jax.random.fold_in(jax.random.fold_in(key, answer), place)

    keys = jax.vmap(jax.vmap(key_at))(rows.numbers, rows.places[..., 0])
    logits = model.project(model.norm(x[:, :, 0]))
    results = jax.vmap(jax.vmap(lambda row, key: pick(row, key, picking)))(logits, keys)
    if jax.sharding.get_abstract_mesh().empty:
        return results
    return jax.lax.with_sharding_constraint(results, jax.P(Axes.current().rows))
