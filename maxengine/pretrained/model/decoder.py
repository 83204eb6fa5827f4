"""One causal decoder, scanned over its layers, for all the families that `load` reads."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from maxengine._checkpoint.arrays import digests
from maxengine.pretrained.model.attention import Prompt, attend, attend_after, causal
from maxengine.pretrained.model.config import Config
from maxengine.pretrained.model.layers import Layer, Linear, Norm, Tensors, TokenRows, by_rows
from maxengine.pretrained.model.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a model came from.

    Attributes:
      name: What an adapter names as its base.
      revision: The commit of that name, if it was downloaded.
      folder: Where its config is.
      identity: Checksums of its files' tensors, whatever dtype they are loaded in.
      checksum: Of the base as it was loaded, which shows whether that has been trained.
    """

    name: str
    revision: str | None
    folder: Path
    identity: tuple[tuple[str, str], ...]
    checksum: int


class Decoder(nnx.Module):
    """A pretrained language model, which `load` makes.

    The layers' weights are stacked along a first axis, so that one layer is compiled and not all.
    A negative id is padding, which nothing else attends to.

    Attributes:
      config: Its shape and switches.
      mesh: The mesh that it was loaded onto, on which an engine then trains it.
      remat: Whether the backward pass computes each layer again, to save memory.
    """

    score: Any  # A reward model's head, if it has one.

    def __init__(self, config: Config, tensors: Tensors, *, remat: bool = False) -> None:
        self.config, self.remat = config, remat
        self.mesh: jax.sharding.Mesh | None = None
        self.origin: Origin | None = None
        self.vocabulary = Vocabulary(None, config.vocab_size, config.end_tokens)
        self.token_rows: TokenRows | None = nnx.data(None)
        table = config.vocab_size, config.hidden_size
        self.embed_tokens = nnx.Param(tensors("model.embed_tokens.weight", table))
        head = self.embed_tokens if config.is_tied else nnx.Param(tensors("lm_head.weight", table))
        self.lm_head = Linear(head)
        self.layers = Layer(config, tensors)
        self.norm = Norm(config, tensors("model.norm.weight", (config.hidden_size,)))

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that was given to `load`, or else the folder's, if it has one."""
        return self.vocabulary.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self.vocabulary.check_ids(tokenizer)
        self.vocabulary.take(tokenizer)

    def check_tokenizer(self, tokenizer: Any) -> None:
        """Raises unless the model can be trained on what this tokenizer writes."""
        self.vocabulary.check_ids(tokenizer)
        self.vocabulary.check_end_can_be_learned(tokenizer)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end an answer: the folder's, the tokenizer's and the chat template's."""
        return self.vocabulary.stops

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the computation."""
        return self.norm.weight.dtype

    @property
    def trainable(self) -> type[nnx.Param]:
        """What an engine trains unless it is given `wrt`: the adapters, if there are any."""
        has_adapters = any(layer.lora_A is not None for _, layer in self.linear_layers())
        return nnx.LoRAParam if has_adapters else nnx.Param

    def linear_layers(self) -> Iterator[tuple[str, Linear]]:
        """Yields each with its name in a file, where "{}" stands for the number of a layer."""
        for path, module in nnx.iter_modules(self.layers):
            if isinstance(module, Linear):
                yield ".".join(["model.layers.{}", *map(str, path)]), module
        yield "lm_head", self.lm_head

    def __call__(
        self,
        tokens: ArrayLike,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
    ) -> Array:
        """Returns the logits of each token, in float32. The arguments are `hidden_states`'s."""
        return self.project(self.hidden_states(tokens, segment_ids, positions))

    def hidden_states(
        self,
        tokens: ArrayLike,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
    ) -> Array:
        """Runs the model up to its head.

        Args:
          tokens: Ids, as [rows, length].
          segment_ids: Tokens attend only to those with the same one.
          positions: By default each token's place in its row.
        """
        return self.norm(self.run_rows(jnp.asarray(tokens), segment_ids, positions)[0])

    def project(self, hidden: Array) -> Array:
        """Runs the head."""
        logits, cap = self.lm_head(hidden), self.config.soft_cap
        if self.token_rows is not None:
            logits = self.token_rows.add_to_logits(logits, hidden)
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def answer_states(self, prompt: Array, answers: Array) -> Array:
        """Runs each prompt once, and its answers against its keys and values.

        Args:
          prompt: [G, P], padded on the right with negative ids.
          answers: [G, n, A].

        Returns:
          For each answer, the state of its prompt's last token and its own: [G, n, A + 1, width].
        """
        (groups, length), (_, n, size) = prompt.shape, answers.shape
        lengths, own = (prompt >= 0).sum(axis=1), jnp.broadcast_to(jnp.arange(length), prompt.shape)
        scale = self.config.attention_scale

        def split(x: Array) -> tuple[Array, Array]:
            return x[:, :length], x[:, length:].reshape(groups, n, size, *x.shape[2:])

        def attend_to_both(window: Array, *heads: Array) -> tuple[Array, None]:
            (query, key, value), (queries, keys, values) = zip(*map(split, heads), strict=True)
            first = attend(query, key, value, causal(prompt >= 0, own, window), scale)
            if not size:
                return first, None
            second = attend_after(Prompt(key, value, lengths), queries, keys, values, window, scale)
            return jnp.concatenate([first, second.reshape(groups, -1, *first.shape[2:])], 1), None

        # As one row for each group, so that every matrix product takes all of its tokens at once.
        tokens = jnp.concatenate([prompt, answers.reshape(groups, n * size)], axis=1)
        positions = jnp.concatenate([own, lengths[:, None] + jnp.tile(jnp.arange(size), n)], axis=1)
        shared, states = split(self._scan(self.embed(tokens), positions, attend_to_both)[0])
        last = jnp.take_along_axis(shared, jnp.maximum(lengths - 1, 0)[:, None, None], axis=1)
        last = jnp.broadcast_to(last[:, None], (groups, n, 1, last.shape[-1]))
        return self.norm(jnp.concatenate([last, states], axis=2))

    def embed(self, tokens: Array) -> Array:
        # An id beyond the vocabulary gives NaN, where indexing would quietly take the last row.
        x = jnp.take(self.embed_tokens[...], jnp.maximum(tokens, 0), axis=0, mode="fill")
        if self.token_rows is not None:
            x = self.token_rows.add_to_embeddings(x, tokens)
        x = x.astype(self.dtype)
        if self.config.is_gemma:
            x *= jnp.asarray(self.config.hidden_size**0.5, x.dtype)
        return by_rows(x)

    def run_rows(
        self, tokens: Array, segment_ids: ArrayLike | None, positions: ArrayLike | None
    ) -> tuple[Array, tuple[Array, Array]]:
        """Returns the last layer's output, and the keys and the values of every layer."""
        if tokens.ndim != 2:
            raise ValueError(f"tokens has shape {tokens.shape}. Pass ids as [rows, length].")
        places = jnp.arange(tokens.shape[1]) if positions is None else jnp.asarray(positions)
        places = jnp.broadcast_to(places, tokens.shape)
        segments = jnp.where(tokens < 0, -1, 0 if segment_ids is None else jnp.int32(segment_ids))

        def attend_in_rows(window: Array, query: Array, key: Array, value: Array) -> Any:
            visible = causal(segments, places, window)
            return attend(query, key, value, visible, self.config.attention_scale), (key, value)

        return self._scan(self.embed(tokens), places, attend_in_rows)

    def per_layer(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each layer's window and its frequencies."""
        return np.array(self.config.windows, np.int32), np.array(self.config.frequencies, "f4")

    def _scan(self, x: Array, positions: Array, attend_in: Callable[..., Any]) -> tuple[Array, Any]:
        def apply(x: Array, inputs: tuple[Layer, Array, Array]) -> tuple[Array, Any]:
            layer, window, frequencies = inputs
            return layer(
                x, positions[..., None] * frequencies, functools.partial(attend_in, window)
            )

        step: Any = jax.checkpoint(apply) if self.remat else apply
        return jax.lax.scan(step, x, (self.layers, *self.per_layer()))


def base_checksum(model: Decoder) -> int:
    """Returns a checksum of all weights but the adapters, however they are sharded."""
    weights = jax.tree.leaves(nnx.state(model, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))))
    return hash(tuple(digests(weights)))
