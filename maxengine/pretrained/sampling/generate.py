"""Samples answers, from one pass over each prompt and a cache of keys and values."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from maxengine._host import out_of_memory
from maxengine._numerics.checks import whole_number
from maxengine._numerics.metrics import to_host
from maxengine._sharding.mesh import with_auto_axes
from maxengine.post_training._groups import PADDING
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.sampling.decoding import Decoding
from maxengine.pretrained.sampling.picking import pick

_SHORTEST = 32
_LARGEST_COPY = 2**30  # In weights. Up to this size, a CPU samples from a copy in float32.
_FOR_SMALLER_SAMPLING = (
    "Sample for fewer prompts at once, or lower n or max_tokens.",
    'Load the model with quantize="nf4", or onto more devices with mesh=.',
)


class Samples(NamedTuple):
    """What `generate` returns, as NumPy arrays.

    Attributes:
      tokens: [prompts, n, max_tokens], with the stop token, and -100 after it.
      logprobs: Of each token at the temperature, or at 1 if that is 0, and 0 after the stop token.
      finished: [prompts, n]. Whether the answer reached a stop token.
    """

    tokens: np.ndarray
    logprobs: np.ndarray
    finished: np.ndarray


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int,
    key: Array,
    n: int = 1,
    temperature: float = 1.0,
    top_p: float = 1.0,
    stop: int | Sequence[int] | None = None,
) -> Samples:
    """Samples `n` answers to each prompt from the model's present weights.

    It ends as soon as every answer has. Prompts are padded to a power of two, in length and in
    number, so that few shapes are compiled. With several processes, all must call it with the same
    key, and each passes its own prompts.

    Args:
      model: One from `load`.
      prompts: Lists of token ids, of any lengths.
      max_tokens: The most tokens in an answer.
      key: A `jax.random.key`.
      n: How many answers each prompt gets.
      temperature: Divides the logits. 0 always takes the most likely token.
      top_p: Samples among the fewest most likely tokens that have this much probability.
      stop: The ids that end an answer. By default `model.stop_tokens`.
    """
    if not isinstance(model, Decoder):
        raise TypeError(f"model is a {type(model).__name__}. Pass one that load made.")
    max_tokens, n = whole_number("max_tokens", max_tokens), whole_number("n", n)
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature={temperature} is out of range. Pass a number of 0 or more.")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p={top_p} is out of range. Pass a number above 0, up to 1.")
    rows = [_checked(index, ids, model.config.vocab_size) for index, ids in enumerate(prompts)]
    if not rows:
        raise ValueError("There are no prompts. Pass a list of lists of token ids.")
    stops = np.array(model.stop_tokens if stop is None else stop, np.int32).reshape(-1)
    known = np.int32(model.vocabulary.size)
    model, mesh = on_auto_axes(model)
    with jax.set_mesh(None):
        key_data = np.asarray(jax.random.key_data(key))
        padded = padded_on_devices(rows, mesh)
    is_cpu = jax.default_backend() == "cpu"
    size = sum(math.prod(x.weight.shape) for name, x in model.linear_layers() if "{}" in name)
    settings = np.float32(temperature), None if top_p == 1 else np.float32(top_p)
    need = out_of_memory.Need("Sampling", None, 0, _FOR_SMALLER_SAMPLING)
    with out_of_memory.explained(need), jax.set_mesh(mesh):
        unrolls = is_cpu and mesh is None and size <= _LARGEST_COPY
        results = _sample(model, padded, key_data, stops, known, *settings, n, max_tokens, unrolls)
        jax.block_until_ready(results)
    tokens, logprobs, finished = (to_host(x)[: len(rows)] for x in results)
    if not np.isfinite(logprobs).all():
        raise FloatingPointError("The model's logits are not finite. Restore a checkpoint.")
    return Samples(tokens, logprobs, finished)


def _checked(index: int, ids: Any, vocabulary: int) -> np.ndarray:
    row = np.asarray(ids)
    if row.ndim != 1 or not row.size or row.dtype.kind not in "iu":
        raise ValueError(
            f"Prompt {index} is not a list of token ids. Pass one for each prompt, as "
            "tokenizer.apply_chat_template(..., add_generation_prompt=True)['input_ids'] gives it."
        )
    if row.min() < 0 or row.max() >= vocabulary:
        raise ValueError(
            f"Prompt {index} has ids from {row.min()} to {row.max()}, and the vocabulary has "
            f"{vocabulary}. Use the model's own tokenizer, and no padding."
        )
    return row


def on_auto_axes(model: Decoder) -> tuple[Decoder, Mesh | None]:
    """An engine may have put the weights on a mesh of its own. Renaming its axes copies nothing."""
    sharding = model.embed_tokens[...].sharding
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)):
        return model, None
    mesh = with_auto_axes(sharding.mesh)
    if mesh == sharding.mesh:
        return model, mesh
    with jax.set_mesh(None):
        return jax.tree.map(
            lambda x: jax.device_put(x, NamedSharding(mesh, x.sharding.spec)), model
        ), mesh


def _row_axis(mesh: Mesh | None) -> str | None:
    return None if mesh is None or mesh.axis_names[0] == "model" else mesh.axis_names[0]


def padded_on_devices(rows: list[np.ndarray], mesh: Mesh | None) -> Array:
    """Pads rows to a power of two, in length and in number, so that few shapes are compiled."""
    sizes = np.array([len(rows), max(_SHORTEST, *map(len, rows))])
    if mesh is not None and mesh.is_multi_process:
        sizes = multihost_utils.process_allgather(sizes).max(axis=0)
    height, width = (1 << (int(size) - 1).bit_length() for size in sizes)
    if mesh is not None and _row_axis(mesh):
        height += -height % mesh.shape[mesh.axis_names[0]]
    padded = np.full((height, width), PADDING, np.int32)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    if mesh is None:
        return jnp.asarray(padded)
    return jax.make_array_from_process_local_data(
        NamedSharding(mesh, jax.P(_row_axis(mesh))), padded
    )


class _Loop(NamedTuple):
    place: Array  # How many tokens each answer has so far.
    tokens: Array
    logprobs: Array
    finished: Array
    caches: Any


@functools.partial(jax.jit, static_argnums=(7, 8, 9))
def _sample(
    model: Decoder,
    prompts: Array,
    key_data: Array,
    stops: Array,
    known: Array,
    temperature: Array,
    top_p: Array | None,
    n: int,
    max_tokens: int,
    unrolls: bool,
) -> tuple[Array, Array, Array]:
    config, groups, lengths = model.config, len(prompts), (prompts >= 0).sum(axis=1)
    states, keys_and_values = model.run_rows(prompts, None, None)
    last = jnp.take_along_axis(states, jnp.maximum(lengths - 1, 0)[:, None, None], axis=1)
    decode = Decoding(model, [x.swapaxes(2, 3) for x in keys_and_values], lengths, unrolls)

    def emit(loop: _Loop, state: Array) -> _Loop:
        logits = decode.head.project(model.norm(state))
        logits = jnp.broadcast_to(logits, (groups, n, config.vocab_size))
        key = jax.random.fold_in(jax.random.wrap_key_data(key_data), loop.place)
        token, logprob = pick(logits, key, temperature, top_p, known)
        return loop._replace(
            place=loop.place + 1,
            tokens=loop.tokens.at[..., loop.place].set(jnp.where(loop.finished, PADDING, token)),
            logprobs=loop.logprobs.at[..., loop.place].set(jnp.where(loop.finished, 0, logprob)),
            finished=loop.finished | jnp.isin(token, stops),
        )

    def advance(loop: _Loop) -> _Loop:
        state, caches = decode(loop.tokens[..., loop.place - 1], loop.place - 1, loop.caches)
        return emit(loop._replace(caches=caches), state)

    shape = groups, n, max_tokens
    start = _Loop(
        jnp.int32(0),
        jnp.full(shape, PADDING, jnp.int32),
        jnp.zeros(shape, jnp.float32),
        jnp.broadcast_to(lengths[:, None] == 0, shape[:2]),  # The rows that only fill up.
        decode.empty_caches(n, max_tokens),
    )
    end = jax.lax.while_loop(
        lambda loop: (loop.place < max_tokens) & ~loop.finished.all(), advance, emit(start, last)
    )
    results, mesh = (end.tokens, end.logprobs, end.finished), jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return results
    return jax.lax.with_sharding_constraint(results, jax.P(_row_axis(mesh)))  # type: ignore[arg-type]
