"""Experts that drop no token, at a cost near that of the ones that were chosen.

`jax.lax.ragged_dot` compiles to a product with every expert, on GPUs and CPUs. So the tokens are
sorted by expert, each expert's are padded to whole tiles, and each tile is multiplied by its own
expert's matrix: on a GPU by the kernel in `grouped`, and elsewhere in a loop that copies the matrix
of each tile. On a mesh each device does that for its own rows, along a first axis of shards.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from maxengine._sharding.axes import Axes, shards_along
from maxengine.pretrained.model import device, grouped, kernels, products, trials
from maxengine.pretrained.model.layers import Routing, gated
from maxengine.pretrained.model.linear import Linear
from maxengine.pretrained.model.parts import Parts
from maxengine.pretrained.model.remat import COPIES_WEIGHTS, PRODUCT

_LARGEST_TILE = 512
_WEIGHTS_IN_A_STEP = 2**27  # On an accelerator. Each tile of a step gets a copy of its expert's.


class Gate(Linear):
    """A linear layer that weighs experts. It is never quantised, and by default has no adapter."""


class Router(Gate):
    """Chooses each token's most probable experts. With `is_normalized`, their weights sum to 1."""

    def __init__(
        self, weight: nnx.Param, chosen: int, is_normalized: bool, bias: nnx.Param | None = None
    ) -> None:
        super().__init__(weight, bias)
        self.chosen, self.is_normalized = chosen, is_normalized

    def route(self, x: Array) -> tuple[Routing, Array]:
        # In bfloat16 many logits would tie, and sampling and training could choose differently.
        probabilities = device.by_rows(jax.nn.softmax(self(x, in_float32=True)))
        weights, chosen = jax.lax.top_k(probabilities, self.chosen)
        if self.is_normalized:
            weights /= weights.sum(axis=-1, keepdims=True)
        return Routing(probabilities, chosen), weights


class ExpertMatrices(Linear):
    """A linear layer for each expert, along a first axis of its weight and its adapters."""

    multiplies_in_fp8 = False  # Such a weight is unpacked, as the other kinds are.

    def of_tiles(self, tiles: Array, owners: Array) -> Array:
        """Returns each tile's result under its own expert, by `grouped.times_own`."""
        added = None
        if self.lora_A is not None and self.lora_B is not None:
            low = grouped.times_own(tiles, self.lora_A[...].astype(tiles.dtype), owners)
            up = (self.scale * self.lora_B[...]).astype(tiles.dtype)
            added = grouped.times_own(checkpoint_name(low, PRODUCT), up, owners)

        # The backward pass unpacks it again, or XLA would keep every layer's unpacked copy.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def with_base(weight: Any, tiles: Array, added: Array | None) -> Array:
            return grouped.times_own(tiles, products.whole(weight), owners, added)

        return with_base(self.weight, tiles, added)


class Experts(nnx.Module):
    """Gated feed-forward networks, of which each token passes through a few."""

    def __init__(
        self, parts: Parts, count: int, hidden_size: int, inner: int, activation: str
    ) -> None:
        def matrices(name: str, *shape: int) -> ExpertMatrices:
            return ExpertMatrices(parts.param(name, count, *shape, storage="quantizable"))

        self.activation = activation
        self.gate_up_proj = matrices("gate_up_proj", 2 * inner, hidden_size)
        self.down_proj = matrices("down_proj", hidden_size, inner)

    def __call__(self, x: Array, chosen: Array, weights: Array) -> Array:
        """Returns the sum of the `chosen` experts' results, each times its entry of `weights`."""
        shards = len(x) // device.rows_per_device(len(x))
        tiling = _Tiling.of(chosen.reshape(shards, -1), self.gate_up_proj.weight.shape, x.dtype)
        tiles = tiling.tiles_of(x.reshape(shards, -1, x.shape[-1]))
        both = _by_expert(self.gate_up_proj, tiles, tiling, model_axis=1)
        activated = self.activated(checkpoint_name(both, PRODUCT), tiling.owners)
        # Weighed before the last product, whose result the backward pass then has no need of.
        factors = tiling.tiles_of(weights.reshape(shards, -1, 1))
        inner = (activated * factors).astype(x.dtype)
        results = _by_expert(self.down_proj, inner, tiling, model_axis=2)
        return device.by_rows(tiling.sums_of(results, chosen.shape[-1]).reshape(x.shape))

    def activated(self, both: Array, owners: Array) -> Array:
        """Maps each tile's result of `gate_up_proj` to its input of `down_proj`."""
        return gated(self.activation, *jnp.split(both, 2, axis=-1))


class _Tiling(NamedTuple):
    """Where each choice of an expert goes in the tiles, which are [shards, steps, tiles, size].

    Attributes:
      slots: For each choice, its index in all the tiles of its shard.
      sources: For each slot, the index of its choice. A spare slot has one beyond the last.
      owners: Each tile's expert. Those after the last tile in use have one that does not exist.
      steps: How many steps have a tile in use.
      is_grouped: Whether the kernel takes them, as one step.
    """

    slots: Array
    sources: Array
    owners: Array
    steps: Array
    size: int
    is_grouped: bool

    @classmethod
    def of(cls, chosen: Array, weight_shape: tuple[int, ...], dtype: Any) -> "_Tiling":
        choices, count = chosen.shape[1], weight_shape[0]
        # With tiles of half an expert's average share, padding adds at most half as much again.
        size = min(1 << max((choices // (2 * count)).bit_length() - 1, 0), _LARGEST_TILE)
        # With fewer choices than experts, as for a few answers, unpacking all would cost more.
        if is_grouped := choices > count and _has_kernel(choices // count, dtype):
            size = _kernels_tile(choices // count)
        most = (choices + min(count, choices) * (size - 1)) // size
        fits = 1 if device.is_cpu() else max(_WEIGHTS_IN_A_STEP // math.prod(weight_shape[1:]), 1)
        # As in sampling, few tiles go in one step, since a loop starts with a copy of all experts.
        steps = 1 if most <= count or is_grouped else -(-most // fits)
        in_a_step = -(-most // steps)

        def on_one_shard(chosen: Array) -> tuple[Array, Array, Array]:
            counts = (chosen[:, None] == jnp.arange(count)).sum(axis=0)
            padding, order = -counts % size, jnp.argsort(chosen, stable=True)
            in_order = jnp.arange(choices) + (jnp.cumsum(padding) - padding)[chosen[order]]
            slots = jnp.zeros_like(in_order).at[order].set(in_order, unique_indices=True)
            starts = size * jnp.arange(steps * in_a_step).reshape(steps, in_a_step)
            spare = jnp.full(starts.size * size, choices)
            sources = spare.at[in_order].set(order, unique_indices=True)
            return slots, sources, (jnp.cumsum(counts + padding) <= starts[..., None]).sum(axis=-1)

        slots, sources, owners = map(device.by_rows, jax.vmap(on_one_shard)(chosen))
        return cls(
            slots, sources, owners, (owners < count).any(axis=(0, 2)).sum(), size, is_grouped
        )

    def tiles_of(self, rows: Array) -> Array:
        """Copies the row of each token, or of each choice, to its slots. Spare ones hold zeros."""
        slots = self.slots.reshape(*rows.shape[:2], -1)
        tiles = _to_slots(rows, slots, self.sources // slots.shape[2])
        return device.by_rows(tiles.reshape(*self.owners.shape, self.size, -1))

    def sums_of(self, tiles: Array, per_token: int) -> Array:
        """Returns the sum over each token's slots."""
        rows, slots = tiles.reshape(*self.sources.shape, -1), self.slots
        return _from_slots(
            rows, slots.reshape(len(slots), -1, per_token), self.sources // per_token
        )


def _kernels_tile(share: int) -> int:
    return min(max(1 << (share.bit_length() - 1), kernels.SMALLEST_SIDE), grouped.LARGEST_TILE)


def _has_kernel(share: int, dtype: Any) -> bool:
    if not COPIES_WEIGHTS.value:
        return False
    if dtype.itemsize != 2:
        grouped.GROUPED.warn_of_fallback(trials.IN_FLOAT32)
    elif shards_along(Axes.current().tensor) > 1:
        grouped.GROUPED.warn_of_fallback('it cannot be split along the mesh\'s axis "model"')
    else:
        return grouped.GROUPED.passes_or_warns(dtype, _kernels_tile(share))
    return False


# Each of these two is the other's gradient. Both only gather, where JAX's own would scatter.
@jax.custom_vjp
def _to_slots(rows: Array, slots: Array, sources: Array) -> Array:
    return jax.vmap(lambda x, at: x.at[at].get(mode="fill", fill_value=0))(rows, sources)


@jax.custom_vjp
def _from_slots(rows: Array, slots: Array, sources: Array) -> Array:
    return jax.vmap(lambda x, at: x.at[at].get(mode="promise_in_bounds"))(rows, slots).sum(axis=2)


_to_slots.defvjp(lambda *x: (_to_slots(*x), x[1:]), lambda at, y: (_from_slots(y, *at), None, None))
_from_slots.defvjp(
    lambda *x: (_from_slots(*x), x[1:]), lambda at, y: (_to_slots(y, *at), None, None)
)


def _by_expert(matrices: ExpertMatrices, tiles: Array, tiling: _Tiling, model_axis: int) -> Array:
    """Multiplies each tile by its expert's matrix, whose `model_axis` a mesh may keep split."""
    if tiling.is_grouped:
        return matrices.of_tiles(tiles[:, 0], tiling.owners[:, 0])[:, None]
    arrays, tree = jax.tree.flatten(matrices)
    # Left split as FSDP stores them, they would be gathered again in each step of the loop.
    arrays = [device.gathered(x, model_axis) for x in arrays]
    return _products(tree, arrays, tiles, tiling.owners, tiling.steps)


def _one_step(tree: Any, picked: list[Array], tiles: Array) -> Array:
    return jax.vmap(jax.vmap(lambda own, tile: tree.unflatten(own)(tile)))(picked, tiles)


def _picked(arrays: list[Array], owners: Array) -> list[Array]:
    return [device.by_rows(jnp.take(x, owners, axis=0, mode="clip")) for x in arrays]


def _over_steps(owners: Array, steps: Array, step: Callable[[Array, Any], Any], carry: Any) -> Any:
    if owners.shape[1] == 1:  # Without a loop, XLA reads only the chosen experts of a layer.
        return step(jnp.int32(0), carry)
    with jax.named_scope(f"up_to_{owners.shape[1]}_times"):  # The count of FLOPs reads this scope.
        return jax.lax.fori_loop(0, steps, step, carry)


def _at(x: Array, index: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(x, index, axis=1, keepdims=False)


def _with(x: Array, index: Array, part: Array) -> Array:
    return device.by_rows(jax.lax.dynamic_update_index_in_dim(x, part, index, axis=1))


def _forward(tree: Any, arrays: list[Array], tiles: Array, owners: Array, steps: Array) -> Array:
    def step(index: Array, results: Array) -> Array:
        picked = _picked(arrays, _at(owners, index))
        return _with(results, index, _one_step(tree, picked, _at(tiles, index)))

    shape = *tiles.shape[:-1], tree.unflatten(arrays).weight.shape[1]
    return _over_steps(owners, steps, step, jnp.zeros_like(tiles, shape=shape))


# JAX's own gradient of the loop would add an array of all experts' size in every step.
_products = jax.custom_vjp(_forward, nondiff_argnums=(0,))


def _forward_and_keep(tree: Any, arrays: list[Any], *others: Any) -> tuple[Array, Any]:
    inputs: Any = [x.value for x in arrays], *(x.value for x in others)
    trained = {place: x.value for place, x in enumerate(arrays) if x.perturbed}
    return _forward(tree, *inputs), (trained, *inputs)


def _backward(tree: Any, saved: Any, cotangent: Any) -> tuple[Any, ...]:
    trained, arrays, tiles, owners, steps = saved
    if isinstance(cotangent, SymbolicZero):
        return None, None, None, None

    def step(index: Array, carry: Any) -> Any:
        (totals, by_tiles), own = carry, _at(owners, index)
        picked = _picked(arrays, own)

        def product(changing: dict[int, Array], tile: Array) -> Array:
            return _one_step(tree, [changing.get(i, x) for i, x in enumerate(picked)], tile)

        _, pull_back = jax.vjp(product, {i: picked[i] for i in trained}, _at(tiles, index))
        by_picked, by_tile = pull_back(_at(cotangent, index))
        totals = jax.tree.map(functools.partial(_added_by_expert, own), totals, by_picked)
        return totals, _with(by_tiles, index, by_tile)

    totals = {
        place: jnp.zeros_like(tiles, jnp.float32, shape=(len(tiles), *x.shape))
        for place, x in trained.items()
    }
    totals, by_tiles = _over_steps(owners, steps, step, (totals, jnp.zeros_like(tiles)))
    sums = {place: x.sum(axis=0).astype(trained[place].dtype) for place, x in totals.items()}
    return [sums.get(place) for place in range(len(arrays))], by_tiles, None, None


def _added_by_expert(owners: Array, totals: Array, by_tile: Array) -> Array:
    def add(totals: Array, owners: Array, by_tile: Array) -> Array:
        return totals.at[owners].add(by_tile.astype(totals.dtype), mode="drop")

    return device.by_rows(jax.vmap(add)(totals, owners, by_tile))


_products.defvjp(_forward_and_keep, _backward, symbolic_zeros=True)
