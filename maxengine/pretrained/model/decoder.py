"""One causal decoder, scanned over its layers, for all the families that `load` reads."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from maxengine._forest import Forest, Images, take
from maxengine._numerics.metrics import Mean
from maxengine._state.graph import Path
from maxengine._state.parts import BUDGET, Budget, Part, trainable_in
from maxengine.pretrained.model import balancing
from maxengine.pretrained.model import remat as rematting
from maxengine.pretrained.model.attention import Layout
from maxengine.pretrained.model.blocks import Stack, blocks_of, run_blocks
from maxengine.pretrained.model.config import Config
from maxengine.pretrained.model.device import by_rows, rows_per_device
from maxengine.pretrained.model.experts import ExpertMatrices, Router
from maxengine.pretrained.model.inputs import forest_of, is_malformed
from maxengine.pretrained.model.linear import Linear, TokenRows
from maxengine.pretrained.model.origin import Origin
from maxengine.pretrained.model.parts import Parts, Tensor, names_in
from maxengine.pretrained.model.recurrence import Order
from maxengine.pretrained.model.remat import Remat
from maxengine.pretrained.model.separate import for_separate_layers
from maxengine.pretrained.model.sums import look_up
from maxengine.pretrained.model.vision import Processor
from maxengine.pretrained.model.vocabulary import Vocabulary


class Named(NamedTuple):
    """A module or a variable of a model. `name` and `layers` are as for `Tensor`."""

    name: str
    layers: range | None
    node: Any

    @property
    def names(self) -> list[str]:
        return names_in(self.name, self.layers)


class Decoder(Part):
    """A pretrained language model, which `load` makes.

    The layers' weights are stacked along a first axis, so that few layers are compiled and not all.
    A negative id is padding, which changes no other token's result.

    Attributes:
      config: Its shape and switches.
      layers: One stack of all layers, or a list of stacks if they are not all alike.
      mesh: The mesh that it was loaded onto, on which an engine then trains it.
      remat: As it was given to `load`.
      balancing_weight: The factor on the experts' balancing loss, by default the config's.
    """

    score: Any  # A reward model's head, if it has one.

    def __init__(
        self, config: Config, read: Callable[[Tensor], Any], *, remat: Remat | None = None
    ) -> None:
        self.config, self.remat, self.balancing_weight = config, remat, config.balancing_weight
        self.mesh: jax.sharding.Mesh | None = None
        self.origin: Origin | None = None
        self.frozen_paths = frozenset[Path]()
        self._record: balancing.Record | None = None
        self.vocabulary = Vocabulary(None, config.vocab_size, config.end_tokens)
        self.token_rows: TokenRows | None = nnx.data(None)
        parts = Parts(
            read, config.given["rms_norm_eps"], config.norm_offset, config.biased, config.transposed
        )
        table = config.vocab_size, config.hidden_size
        self.embed_tokens = head = parts.param("embed_tokens.weight", *table)
        if not config.is_tied:
            head = nnx.Param(read(Tensor("lm_head.weight", table)))
        self.lm_head = Linear(head)
        self.layer_inputs: Any = nnx.data(config.layer_inputs(parts))
        numbers = [each for block in blocks_of(config) for each in block]
        stacks = [config.layer(parts.of_layers(each), each.start) for each in numbers]
        self.layers: Any = stacks[0] if len(stacks) == 1 else nnx.List(stacks)
        self.norm = parts.norm("norm", config.hidden_size)

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that was given to `load`, or else the folder's, if it has one."""
        return self.vocabulary.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self.vocabulary.check_ids(tokenizer)
        self.vocabulary.take(tokenizer)

    @property
    def processor(self) -> Any:
        """What takes the place of the tokenizer for data with images. None unless `images=True`."""
        return self.vocabulary.processor

    @property
    def tower_bytes(self) -> int:
        """What the vision tower takes of a device. It is no part of an engine's state."""
        return 0 if self.processor is None else self.processor.bytes

    def check_tokenizer(self, tokenizer: Any) -> None:
        """Raises unless the model can be trained on what this tokenizer writes."""
        self.vocabulary.check_ids(tokenizer)
        self.vocabulary.check_end_can_be_learned(tokenizer)

    def accept_data(self, source: object, trains: bool) -> None:
        """Checks the tokenizer that made the batches, and keeps it for the export if it trains."""
        tokenizer = getattr(source, "tokenizer", None)
        if hasattr(tokenizer, "backend_tokenizer"):  # A user's loader may hold any other kind.
            self.check_tokenizer(tokenizer)
            if self.has_adapters and getattr(source, "lacks_base_stops", False):
                self.vocabulary.check_adapter_would_stop(tokenizer)
            if trains:
                self.tokenizer = tokenizer
        if isinstance(processor := getattr(source, "processor", None), Processor):
            processor.check_is_like(self.processor)
            if trains:
                self.vocabulary.processor = processor

    def optimizer_for(self, tx: optax.GradientTransformation, path: Path, params: Any) -> Any:
        """Returns an optimizer that treats each layer as `tx` would if they were not stacked."""
        places = [(x,) for x in range(len(self.layers))] if len(self.stacks()) > 1 else [()]
        return for_separate_layers(tx, params, [(*path, "layers", *x) for x in places])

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
        """How the layers' matrices are stored: "nf4", "int8", "fp8", or None for `dtype`."""
        kinds = (getattr(x.node.weight, "kind", None) for x in self.linear_layers())
        return next(filter(None, kinds), None)

    @property
    def has_adapters(self) -> bool:
        return any(x.node.lora_A is not None for x in self.linear_layers())

    @property
    def trainable(self) -> nnx.filterlib.Filter:
        """What an engine trains unless it is given `wrt`: all but a base under adapters."""
        return trainable_in(self)

    @property
    def loaded_as(self) -> int:  # type: ignore[override]
        return 0 if self.origin is None else self.origin.loaded_as

    @property
    def has_experts(self) -> bool:
        return any(isinstance(x.node, ExpertMatrices) for x in self.linear_layers())

    def blocks(self) -> list[list[Stack]]:
        """Returns the stacks of layers, grouped into the blocks that a scan repeats."""
        layers = iter(self.layers if isinstance(self.layers, nnx.List) else [self.layers])
        return [[Stack(x, next(layers)) for x in block] for block in blocks_of(self.config)]

    def stacks(self) -> list[Stack]:
        return [stack for block in self.blocks() for stack in block]

    def inner_nodes(self) -> Iterator[Named]:
        """Yields the modules and the variables between the embedding and the last norm."""
        roots = [Named("model.layers.{}", *stack) for stack in self.stacks()]
        for name, layers, root in [Named("model", None, self.layer_inputs), *roots]:
            for path, node in nnx.iter_graph(root) if root is not None else ():
                if isinstance(node, nnx.Module | nnx.Variable):
                    yield Named(".".join([name, *map(str, path)]), layers, node)

    def linear_layers(self) -> Iterator[Named]:
        yield from (x for x in self.inner_nodes() if isinstance(x.node, Linear))
        yield Named("lm_head", None, self.lm_head)

    def __call__(
        self,
        tokens: ArrayLike,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        *,
        parents: ArrayLike | None = None,
        images: Images | None = None,
    ) -> Array:
        """Returns the logits of each token, in float32. The arguments are `hidden_states`'s."""
        hidden = self.hidden_states(tokens, segment_ids, positions, parents=parents, images=images)
        return self.project(hidden)

    def hidden_states(
        self,
        tokens: ArrayLike,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        is_padding: ArrayLike | None = None,
        *,
        parents: ArrayLike | None = None,
        images: Images | None = None,
        forest: Forest | None = None,
    ) -> Array:
        """Runs the model up to its head.

        Args:
          tokens: Ids, as [rows, length].
          segment_ids: Tokens depend only on those with the same one.
          positions: By default each token's place in its own text.
          is_padding: Marks more tokens as padding.
          parents: The place of the token before each in its own text, or -1, in depth-first order.
          images: The field of this name in a batch from `chat_batches`.
          forest: All of the above, already laid out, as the engines pass it.
        """
        if forest is not None:
            return self.norm(self.run(forest)[0])
        given = tokens, segment_ids, positions, is_padding, parents, images
        forest, places, counted = forest_of(*given)
        return by_rows(take(self.norm(self.run(forest, counted)[0]), places))

    def project(self, hidden: Array) -> Array:
        """Runs the head."""
        logits, cap = self.lm_head(hidden, in_float32=True), self.config.soft_cap
        if self.token_rows is not None:
            logits = self.token_rows.add_to_logits(logits, hidden)
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def with_own_loss(
        self, compute: Callable[[], tuple[Mean, dict[str, Any]]], wrt: nnx.filterlib.Filter
    ) -> tuple[Mean, dict[str, Any]]:
        """Returns `compute()`. If routers are trained, adds their balancing loss and their load."""
        is_trained = nnx.filterlib.to_predicate(wrt)
        routers = ((path, x) for path, x in nnx.iter_modules(self) if isinstance(x, Router))
        variables = (
            (*at, *path, x) for at, r in routers for path, x in nnx.to_flat_state(nnx.state(r))
        )
        if not any(is_trained(tuple(path), x) for *path, x in variables):
            return compute()
        # The loss runs on a copy of the model that is dropped afterwards, so it may hold this.
        self._record = balancing.Record(self, is_needed=self.balancing_weight != 0)
        loss, aux = compute()
        passes, self._record = self._record.passes, None
        if not passes:
            return loss, aux
        term, described = balancing.balancing_loss(passes)
        return loss + self.balancing_weight * term, described | aux

    def embed(self, tokens: Array, images: Images | None = None) -> tuple[Array, Array | None]:
        """Returns the first layer's input, and those that each layer has for itself, if any."""
        ids = jnp.maximum(tokens, 0)
        x = look_up(self.embed_tokens[...], ids)
        if self.token_rows is not None:
            x = self.token_rows.add_to_embeddings(x, tokens)
        x = by_rows(x.astype(self.dtype) * self.config.embedding_scale)
        if images is not None:
            x = by_rows(jnp.where(images.are_here[..., None], images.embeddings.astype(x.dtype), x))
            ids = jnp.where(images.are_here, self.config.given.get("pad_token_id") or 0, ids)
        return x, None if self.layer_inputs is None else self.layer_inputs(ids, x)

    def run(self, forest: Forest, counted: Array | None = None) -> tuple[Array, dict[int, Any]]:
        """Returns the last layer's output, and what `run_blocks` keeps of each stack.

        Args:
          counted: The tokens that count towards the experts' load. By default all but padding.
        """
        config, tokens = self.config, forest.tokens
        order = Order.of(forest) if any(x.layer.is_recurrent for x in self.stacks()) else None
        passes = None if self._record is None else self._record.passes_of(self)
        rematting.check(self.remat)
        sizes = rows_per_device(len(tokens)) * tokens.shape[1], self.dtype.itemsize
        budget = BUDGET.value or Budget(self.state_bytes())
        plan = rematting.choose(self.remat, self._widths(), *sizes, budget, self.tower_bytes)
        counted = None if passes is None else ~forest.padding if counted is None else counted
        x, own_inputs = self.embed(tokens, forest.images)
        # On the device nothing can be refused, so the step is skipped instead.
        if forest.levels > 1:
            x += jnp.where(is_malformed(forest, order), jnp.nan, 0).astype(x.dtype)[:, None, None]
        inputs = x, own_inputs, Layout.of(forest), config.turned_positions(forest), order, counted
        states, kept, usage = run_blocks(config, self.blocks(), plan, *inputs)
        if passes is not None and usage is not None:
            passes.append(usage)
        return rematting.announced(config, plan, states) if self.remat is None else states, kept

    def _widths(self) -> rematting.Widths:
        hidden, stacks = self.config.hidden_size, self.stacks()
        inner = [x.layer.mlp_width + x.layer.mixer.width for x in stacks]
        counts = np.array([len(x.numbers) for x in stacks])
        mixed, products = zip(*(x.layer.named_widths for x in stacks), strict=True)
        sums = [int(counts @ each) for each in (mixed, products, inner)]
        widest = max(inner), max(x.layer.mlp_width for x in stacks), max(map(len, self.blocks()))
        return rematting.Widths._make([hidden, hidden * self.config.layers, *sums, *widest])

    def state_bytes(self) -> int:
        """Outside an engine's step, guesses what a device holds if Adam trains this model alone."""
        weights = jax.tree.leaves(nnx.state(self, nnx.Param))
        trained = sum(x.size for x in jax.tree.leaves(nnx.state(self, self.trainable)))
        shards = 1 if self.mesh is None else self.mesh.size
        held = sum(x.size * x.dtype.itemsize for x in weights) // shards
        # Adapters are on every device. A gradient and two moments take 12 bytes.
        return held + 12 * trained // (1 if self.has_adapters else shards)
