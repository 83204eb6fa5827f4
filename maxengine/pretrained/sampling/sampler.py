"""The host's part of sampling: which answers are still being written, and what each has so far."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax import Array

from maxengine._forest import PADDING
from maxengine._host import out_of_memory
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.sampling.cache import Rows
from maxengine.pretrained.sampling.decoding import Decoding
from maxengine.pretrained.sampling.picking import Picking
from maxengine.pretrained.sampling.placing import on_auto_axes, power_of_two
from maxengine.pretrained.sampling.settings import Settings, Stops

_FEWEST_ROWS = 8  # With fewer, a step takes as long: it still reads every weight.
_SMALLEST_CACHE = 128
_ROWS_READ = _TOKENS_READ = 16  # The shape in which the replies between turns are read.
_STEPS_APART = 8  # Several processes compare how many answers they have left this often.
_FOR_SMALLER_SAMPLING = (
    "Sample for fewer prompts at once, or lower n or max_tokens.",
    'Load the model with quantize="nf4", or onto more devices with mesh=.',
)


class Drafts:
    """Answers that are being written. Answer `i` of prompt `p` has the index `p * n + i`.

    Attributes:
      tokens, logprobs, is_sampled: [answers, max_tokens]. A reply's tokens are not sampled.
      lengths: How many tokens each has.
      limits: How many it may have, within `max_tokens` and the model's positions.
      finished: Whether its latest turn has reached a stop.
    """

    def __init__(self, prompts: Sequence[np.ndarray], settings: Settings, positions: int) -> None:
        shape = len(prompts) * settings.n, settings.max_tokens
        self.tokens = np.full(shape, PADDING, np.int32)
        self.logprobs, self.is_sampled = np.zeros(shape, np.float32), np.zeros(shape, bool)
        self.lengths, self.finished = np.zeros(shape[0], np.int32), np.zeros(shape[0], bool)
        free = np.array([positions - len(prompt) for prompt in prompts], int)
        self.limits = np.minimum(free, settings.max_tokens).repeat(settings.n)

    def add(
        self, answers: np.ndarray | int, tokens: np.ndarray, logprobs: np.ndarray | None
    ) -> None:
        """Adds a row of tokens to each of these answers. Those of a reply have no `logprobs`."""
        rows = np.asarray(answers)[..., None]
        at = rows, self.lengths[rows] + np.arange(tokens.shape[-1])
        self.tokens[at] = tokens
        self.lengths[answers] += tokens.shape[-1]
        if logprobs is not None:
            self.logprobs[at], self.is_sampled[at] = logprobs, True

    def check_is_finite(self) -> None:
        if not np.isfinite(self.logprobs).all():
            raise FloatingPointError("The model's logits are not finite. Restore a checkpoint.")


class Sampler:
    """Samples turns of answers, and keeps its cache between them.

    A slot's first place holds the prompt's last token, so that the first token of an answer is
    sampled like any other. Place `i` holds the token before the answer's token `i`.
    """

    def __init__(
        self, model: Decoder, prompts: Sequence[np.ndarray], settings: Settings, key: Array
    ) -> None:
        self._stops = Stops.of(model, settings.stop)
        self.drafts = Drafts(prompts, settings, model.config.positions)
        model, self._shards = on_auto_axes(model)
        self._shards.wait_for(model)
        with jax.set_mesh(None):
            key_data = np.asarray(jax.random.key_data(key))
        self._picking = Picking(
            key_data,
            np.int32(model.vocabulary.size),
            np.float32(settings.temperature),
            None if settings.top_k is None else np.float32(settings.top_k),
            None if settings.top_p == 1 else np.float32(settings.top_p),
        )
        self._openers = np.array([ids[-1] for ids in prompts], np.int32).repeat(settings.n)
        self._starts = np.array([len(ids) - 1 for ids in prompts], np.int32).repeat(settings.n)
        self._cached = np.zeros_like(self._starts)  # How many places of each slot are filled.

        padded = self._shards.padded([ids[:-1] for ids in prompts])
        self._slots = len(padded) // self._shards.local * settings.n  # On each shard.
        capacity = _capacity_for(min(settings.max_tokens, model.config.positions))
        with self._on_the_devices():
            placed = self._shards.place(padded)
            self._decoding = Decoding(model, self._shards, placed, settings.n, capacity)

    def take_turn(self, answers: np.ndarray) -> None:
        """Samples on these answers, until each has reached a stop or its limit."""
        drafts, turn_starts = self.drafts, self.drafts.lengths.copy()
        with self._on_the_devices():
            self._read_replies(answers)
            while busiest := self._busiest_shard(answers):
                height = min(power_of_two(max(busiest, _FEWEST_ROWS)), self._slots)
                for _ in range(_STEPS_APART if self._shards.spans_processes else 1):
                    self._sample_one_token(answers, height, turn_starts)
                    has_room = drafts.lengths[answers] < drafts.limits[answers]
                    answers = answers[has_room & ~drafts.finished[answers]]

    def _read_replies(self, answers: np.ndarray) -> None:
        """Fills the answers' slots up to their last tokens, which the next step reads."""
        height, lengths = min(_ROWS_READ, self._slots), self.drafts.lengths
        while self._busiest_shard(answers := answers[self._cached[answers] < lengths[answers]]):
            now = answers[self._rank_in_shard(answers) < height]
            counts = np.minimum(lengths[now] - self._cached[now], _TOKENS_READ)
            self._decoding.read(*self._next_inputs(now, counts, (height, _TOKENS_READ)))

    def _sample_one_token(self, answers: np.ndarray, height: int, turn_starts: np.ndarray) -> None:
        drafts, stops = self.drafts, self._stops
        inputs = self._next_inputs(answers, np.ones_like(answers), (height, 1))
        at = answers // self._slots, self._rank_in_shard(answers)
        results = self._decoding.sample(*inputs, self._slots, self._picking)
        tokens, logprobs = (x[at] for x in results)
        drafts.add(answers, tokens[:, None], logprobs[:, None])
        drafts.finished[answers] = np.isin(tokens, stops.ids) | ~np.isfinite(logprobs)
        for answer in answers if stops.strings else ():
            turn = drafts.tokens[answer, turn_starts[answer] : drafts.lengths[answer]]
            drafts.finished[answer] |= stops.has_string(turn)

    def _next_inputs(
        self, answers: np.ndarray, counts: np.ndarray, shape: tuple[int, int]
    ) -> tuple[np.ndarray, Rows]:
        """Lays out the next `counts` tokens that these answers' slots lack, and counts them in."""
        at, offsets = (answers // self._slots, self._rank_in_shard(answers)), np.arange(shape[1])
        places = np.where(offsets < counts[:, None], self._cached[answers, None] + offsets, -1)
        tokens = self.drafts.tokens[answers[:, None], np.maximum(places - 1, 0)]
        self._cached[answers] += counts

        def laid_out(x: np.ndarray, filler: int) -> np.ndarray:
            result = np.full((self._shards.local, shape[0], *x.shape[1:]), filler, np.int32)
            result[at] = x
            return result

        slots = laid_out(answers % self._slots, self._slots)
        rows = Rows(slots, laid_out(self._starts[answers], 0), laid_out(places, -1))
        return laid_out(np.where(places == 0, self._openers[answers, None], tokens), 0), rows

    def _rank_in_shard(self, answers: np.ndarray) -> np.ndarray:
        """Returns the row of each of these answers, which are in order, on its shard."""
        shards = answers // self._slots
        return np.arange(len(answers)) - np.searchsorted(shards, shards)

    def _busiest_shard(self, answers: np.ndarray) -> int:
        """Returns the most of these answers that any shard has, in any process."""
        return self._shards.largest(int(np.bincount(answers // self._slots, minlength=1).max()))

    @contextlib.contextmanager
    def _on_the_devices(self) -> Iterator[None]:
        need = out_of_memory.Need("Sampling", None, 0, _FOR_SMALLER_SAMPLING)
        with out_of_memory.explained(need), jax.set_mesh(self._shards.mesh):
            yield


def _capacity_for(tokens: int) -> int:
    """Rounds up to one of two sizes in each doubling, so that few programs are compiled."""
    size = power_of_two(max(tokens, _SMALLEST_CACHE))
    return size * 3 // 4 if _SMALLEST_CACHE < tokens <= size * 3 // 4 else size
