"""One causal decoder, scanned over its layers, for all the families that `load` reads."""

import dataclasses
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from maxengine._checkpoint.arrays import digests
from maxengine.post_training import Room
from maxengine.pretrained.model import remat as rematting
from maxengine.pretrained.model.attention import Layout, attend
from maxengine.pretrained.model.config import Config
from maxengine.pretrained.model.device import by_rows
from maxengine.pretrained.model.groups import PackedGroups
from maxengine.pretrained.model.layers import Layer, Linear, Norm, Tensors, TokenRows
from maxengine.pretrained.model.remat import Remat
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
      remat: As it was given to `load`.
    """

    score: Any  # A reward model's head, if it has one.

    def __init__(self, config: Config, tensors: Tensors, *, remat: Remat | None = None) -> None:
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
        if self.trainable is nnx.LoRAParam:
            self.vocabulary.check_adapter_would_stop(tokenizer)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end an answer: the folder's, the tokenizer's and the chat template's."""
        return self.vocabulary.stops

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the computation."""
        return self.norm.weight.dtype

    @property
    def quantize(self) -> str | None:
        """How the layers' matrices are stored: "nf4", "int8", or None for `dtype`."""
        return getattr(self.layers.mlp.down_proj.weight, "kind", None)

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
        logits, cap = self.lm_head(hidden, in_float32=True), self.config.soft_cap
        if self.token_rows is not None:
            logits = self.token_rows.add_to_logits(logits, hidden)
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def answer_states(self, prompt: Array, answers: Array, room: Room | None = None) -> Array:
        """Runs each prompt once for all of its answers. `LanguageModel` has the arguments."""
        groups = PackedGroups.of(prompt, answers, room)
        return groups.by_answer(self.norm(self._run(groups.tokens, groups.layout)[0]))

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
        segments = jnp.int32(0 if segment_ids is None else segment_ids)
        return self._run(tokens, Layout.of(tokens < 0, segments, segments, places))

    def per_layer(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each layer's window and its frequencies."""
        return np.array(self.config.windows, np.int32), np.array(self.config.frequencies, "f4")

    def _run(self, tokens: Array, layout: Layout) -> tuple[Array, tuple[Array, Array]]:
        config, remat = self.config, self.remat
        rematting.check(remat)
        if remat is None:
            remat = rematting.choose(config, tokens.shape, self.dtype.itemsize, self._state_bytes())
        run = rematting.tiling(config, len(tokens)) if remat else operator.call

        def apply(x: Array, inputs: tuple[Layer, Array, Array]) -> tuple[Array, Any]:
            layer, window, frequencies = inputs

            def attend_and_keep(query: Array, key: Array, value: Array) -> tuple[Array, Any]:
                attended = attend(query, key, value, layout, window, config.attention_scale)
                return attended, (key, value)

            x, angles = checkpoint_name(x, rematting.LAYER_INPUT), layout.positions[..., None]
            return layer(x, angles * frequencies, attend_and_keep, run)

        step = rematting.rematerialised(apply, remat)
        states, kept = jax.lax.scan(step, self.embed(tokens), (self.layers, *self.per_layer()))
        return rematting.announced(config, remat, states) if self.remat is None else states, kept

    def _state_bytes(self) -> int:
        """Returns about what each device holds besides activations, when Adam trains the model."""
        weights = jax.tree.leaves(nnx.state(self, nnx.Param))
        trained = sum(x.size for x in jax.tree.leaves(nnx.state(self, self.trainable)))
        shards = 1 if self.mesh is None else self.mesh.size
        held = sum(x.size * x.dtype.itemsize for x in weights) // shards
        # Adapters are on every device. A gradient and two moments take 12 bytes.
        return held + 12 * trained // (1 if self.trainable is nnx.LoRAParam else shards)


def base_checksum(model: Decoder) -> int:
    """Returns a checksum of all weights but the adapters, however they are sharded."""
    weights = jax.tree.leaves(nnx.state(model, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))))
    return hash(tuple(digests(weights)))
