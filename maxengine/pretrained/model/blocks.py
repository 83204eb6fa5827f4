"""Finds the blocks of layers that repeat, and scans over them, so that each is compiled once."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxengine.pretrained.model.attention import Layout, attend
from maxengine.pretrained.model.balancing import Usage
from maxengine.pretrained.model.config import Config, Constants
from maxengine.pretrained.model.layers import Layer
from maxengine.pretrained.model.recurrence import Order
from maxengine.pretrained.model.remat import LAYER_INPUT, Plan


class Stack(NamedTuple):
    """The layers at one place of a block, with their weights stacked along a first axis."""

    numbers: range
    layer: Layer


@functools.lru_cache(64)
def blocks_of(config: Config) -> tuple[tuple[range, ...], ...]:
    """Returns, for each block and each place in it, the numbers of the layers at that place.

    Layers of the kinds A A B A A B C are two blocks: the stacks (0, 3), (1, 4) and (2, 5), and then
    the stack (6,).
    """
    kinds = [config.kind(number) for number in range(config.layers)]
    blocks, start = [], 0
    while start < len(kinds):
        period, repeats = _longest_repetition(kinds[start:])
        end = start + period * repeats
        blocks.append(tuple(range(start + place, end, period) for place in range(period)))
        start = end
    return tuple(blocks)


def locate(config: Config, number: int) -> tuple[int, int]:
    """Returns the first number of a layer's stack, and the layer's index in that."""
    stack = next(x for block in blocks_of(config) for x in block if number in x)
    return stack.start, stack.index(number)


def _longest_repetition(kinds: Sequence[Hashable]) -> tuple[int, int]:
    """Returns the period and the count of the repeats that cover most of the start."""
    best = 1, 1
    for period in range(1, len(kinds) // 2 + 1):
        repeats = 1
        while kinds[repeats * period : (repeats + 1) * period] == kinds[:period]:
            repeats += 1
        if repeats > 1 and period * repeats > best[0] * best[1]:
            best = period, repeats
    return best


def mixer_for(
    layer: Layer, constants: Constants, layout: Layout, order: Order | None, shared: Any
) -> Callable[..., tuple[Array, Any]]:
    """Returns a layer's `mix` for whole rows. `shared` has its source's keys and values, if any."""

    def mix(*inputs: Array) -> tuple[Array, Any]:
        if layer.is_recurrent:
            return layer.mixer.recur(*inputs, order)
        query, (key, value) = inputs[0], inputs[1:] or shared
        mixer = layer.mixer
        own = layout if mixer.looks_ahead else layout._replace(reach=None)
        attended = attend(
            query, key, value, own, constants.window, mixer.scale, mixer.sink_scores()
        )
        return attended, inputs[1:]

    return mix


def run_blocks(
    config: Config,
    blocks: list[list[Stack]],
    plan: Plan,
    x: Array,
    own_inputs: Array | None,
    layout: Layout,
    positions: Array,
    order: Order | None,
    counted: Array | None,
) -> tuple[Array, dict[int, Any], Usage | None]:
    """Runs rows of tokens through all layers.

    Args:
      x, own_inputs: As `Decoder.embed` returns them.
      positions: As `Config.turned_positions` returns them.
      order: For recurrent layers.
      counted: The tokens over which to sum the usage of experts, if that is wanted.

    Returns:
      The last layer's output. Then, under each stack's first number, its layers' keys and values or
      their last states. Then the usage, for each layer that has experts.
    """
    kept: dict[int, Any] = {}
    usages: list[tuple[range, Usage]] = []

    def apply(x: Array, layer: Layer, constants: Constants, own_input: Any, shared: Any) -> Any:
        mix = mixer_for(layer, constants, layout, order, shared)
        run = plan.runner(layer.mlp_width, len(x))
        x = checkpoint_name(x, LAYER_INPUT)
        rotation = constants.rotation(positions)
        x, own, routing = layer(x, rotation, own_input, mix, run)
        return x, (own, None if routing is None or counted is None else Usage.of(routing, counted))

    def shared_with(layer: Layer) -> tuple[Array, ...]:
        if layer.source is None:
            return ()
        first, index = locate(config, layer.source)
        return tuple(each[index] for each in kept[first])

    def inputs_of(numbers: range) -> Array | None:
        own = slice(numbers.start, numbers.stop, numbers.step)
        return None if own_inputs is None else jnp.moveaxis(own_inputs[:, :, own], 2, 0)

    def through_block(shared: list[Any], repeats: int, x: Array, block: list[Any]) -> Any:
        outputs = []
        for inputs, keys_and_values in zip(block, shared, strict=True):
            x, output = plan.checkpointed(apply, repeats)(x, *inputs, keys_and_values)
            outputs.append(output)
        return x, outputs

    for block in blocks:
        inputs = [(layer, config.constants(each), inputs_of(each)) for each, layer in block]
        shared = [shared_with(stack.layer) for stack in block]
        body = functools.partial(through_block, shared, len(block[0].numbers))
        x, outputs = jax.lax.scan(body, x, inputs)
        for stack, (own, usage) in zip(block, outputs, strict=True):
            kept[stack.numbers.start] = own
            usages += [] if usage is None else [(stack.numbers, usage)]
    return x, kept, _by_layer(usages) if usages else None


def _by_layer(usages: list[tuple[range, Usage]]) -> Usage:
    numbers, parts = zip(*usages, strict=True)
    order = np.argsort(np.concatenate(numbers))
    return jax.tree.map(lambda *each: jnp.concatenate(each)[order], *parts)
