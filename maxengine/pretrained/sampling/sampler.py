"""The host's part of sampling: a queue of answers, which it advances a token at a time."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from maxengine._host import out_of_memory
from maxengine._numerics.metrics import to_host
from maxengine._numerics.sizes import power_of_two
from maxengine.pretrained.data.pictures import Pictures
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.sampling.decoding import Decoding, Packed
from maxengine.pretrained.sampling.drafts import NOT_FINITE, Draft
from maxengine.pretrained.sampling.picking import Picking
from maxengine.pretrained.sampling.placing import on_auto_axes
from maxengine.pretrained.sampling.settings import Settings, Stops
from maxengine.pretrained.sampling.sizes import Demand, sizes_for
from maxengine.pretrained.sampling.slots import Seat, Slots, next_rows

_ROWS_READ = _TOKENS_READ = 16  # The shape in which replies, and answers that go on, are read.
_STEPS_APART = 8  # Several processes compare how many answers they have left this often.
_FOR_SMALLER_SAMPLING = (
    "Lower max_tokens, or shorten the longest prompt.",
    'Load the model with quantize="nf4", or onto more devices with mesh=.',
)


class Sampler:
    """Samples turns of answers. Each keeps its slot between turns, until it is released.

    What it does depends on the order of the calls alone, and never on how long anything takes.
    Several processes must call `advance` together.

    Args:
      pictures: Those that the prompts have, if the model has a processor.

    Attributes:
      steps: How many decoding steps it has launched.
    """

    def __init__(
        self,
        model: Decoder,
        settings: Settings,
        demand: Demand,
        key: Array,
        pictures: Pictures | None = None,
    ) -> None:
        self._stops = Stops.of(model, settings.stop)
        self._model, self._shards = model, shards = on_auto_axes(model)
        shards.wait_for(model)
        with jax.set_mesh(None):
            key = jax.random.fold_in(key, shards.first) if shards.first else key
            key_data = np.asarray(jax.random.key_data(key))
        self._picking = Picking(
            key_data,
            np.int32(model.vocabulary.size),
            np.float32(settings.temperature),
            None if settings.top_k is None else np.float32(settings.top_k),
            None if settings.top_p == 1 else np.float32(settings.top_p),
        )
        demand = Demand(*shards.largest(demand._replace(has_images=bool(pictures))))
        self._pictures = pictures if demand.has_images else None
        with jax.set_mesh(shards.mesh):
            self._sizes = sizes_for(model, demand, shards.local, settings.n, settings.max_tokens)
        packs = not any(x.layer.is_recurrent for x in model.stacks())
        self._slots, self._numbers = Slots(self._sizes, shards.local, packs), itertools.count()
        self._decoding: Decoding | None = None
        self._launched: tuple[list[list[Seat]], Any] | None = None
        self.steps = self._sampled = 0

    @property
    def busy_share(self) -> float:
        """The share of slots that have drawn a token, over all steps."""
        slots = self._sizes.slots * self._shards.local
        return self._sampled / (self.steps * slots) if self.steps else math.nan

    def add(self, prompt: np.ndarray, drafts: Sequence[Draft]) -> None:
        """Queues answers to a prompt. Those that have tokens already go on after them."""
        saved = 0 if self._pictures is None else self._pictures.positions_saved(prompt)
        self._slots.add(prompt, [(next(self._numbers), draft) for draft in drafts], saved)

    def resume(self, draft: Draft) -> None:
        """Starts the next turn of an answer to which a reply has been added."""
        seat = self._slots.seats[draft]
        # After an empty reply the slot may be a token ahead, and a state cannot be taken back.
        cached = seat.cached if seat.cached <= len(draft.tokens) else 0
        self._slots.seats[draft] = dataclasses.replace(seat, cached=cached, is_running=True)

    def release(self, draft: Draft) -> None:
        """Frees the slot of an answer whose last turn has ended."""
        self._slots.release(draft)

    def close(self) -> None:
        """Frees the caches and any copy of the weights, since training needs their room."""
        self._decoding = self._launched = None

    def advance(self) -> list[Draft] | None:
        """Takes a step. Returns the answers whose turns have ended, or None if none can go on."""
        need = out_of_memory.Need("Sampling", None, 0, _FOR_SMALLER_SAMPLING)
        with out_of_memory.explained(need), jax.set_mesh(self._shards.mesh):
            if not (busiest := self._prepare()):
                return self._collect() if self._launched else None
            height, ended = next(x for x in self._sizes.heights if x >= busiest), []
            for _ in range(_STEPS_APART if self._shards.spans_processes else 1):
                by_shard = self._slots.by_shard(self._running())
                rows = next_rows(by_shard, height, 1)
                launched = by_shard, self._device().read(rows, self._picking)
                # The host reads the step before, and lays out the next, while this one runs.
                ended += self._collect()
                self._launched, self.steps = launched, self.steps + 1
            if self._shards.spans_processes or self._device().is_apart:
                ended += self._collect()
        return ended

    def _device(self) -> Decoding:
        if self._decoding is None:
            self._decoding = Decoding(self._model, self._shards, self._sizes)
        return self._decoding

    def _running(self) -> list[Seat]:
        return [x for x in self._slots.seats.values() if x.is_running and x.cached < x.draft.limit]

    def _prepare(self) -> int:
        """Fills the slots up to their last tokens. Returns the most answers that a shard has."""
        slots, height = self._slots, min(_ROWS_READ, self._sizes.slots)
        while True:
            wants_prompts, running = slots.fill(), self._running()
            behind = [x for x in running if x.cached < len(x.draft.tokens)]
            own = wants_prompts, len(behind), max(map(len, slots.by_shard(running)))
            wants_prompts, is_behind, busiest = self._shards.largest(own)
            if wants_prompts:
                self._device().prefill(self._with_images(slots.next_prompts()))
            elif is_behind:  # The longest go first, so that the last calls are full too.
                behind.sort(key=lambda x: x.cached - len(x.draft.tokens))
                chosen = [seats[:height] for seats in slots.by_shard(behind)]
                self._device().read(next_rows(chosen, height, _TOKENS_READ))
            else:
                return busiest

    def _with_images(self, packed: Packed) -> Packed:
        if (pictures := self._pictures) is None:
            return packed._replace(tokens=packed.tokens.astype(np.int32))
        images = pictures.images(np.concatenate(packed.tokens))
        images = jax.tree.map(lambda x: x.reshape(*packed.tokens.shape, -1), images)
        return packed._replace(tokens=pictures.ids(packed.tokens), images=images)

    def _collect(self) -> list[Draft]:
        """Waits for the launched step, and returns the answers whose turns it has ended."""
        if self._launched is None:
            return []
        (by_shard, picked), self._launched = self._launched, None
        ended, stops = [], self._stops
        for seats, *results in zip(by_shard, *(to_host(x).tolist() for x in picked), strict=True):
            for seat, token, logprob in zip(seats, *results, strict=False):
                if not seat.is_running:  # It was launched before the host knew of its stop.
                    continue
                (draft := seat.draft).add_sampled([token], [logprob])
                draft.finished = token in stops.ids or not math.isfinite(logprob)
                if stops.strings and not draft.finished:
                    draft.finished = stops.has_string(draft.tokens, draft.turn_start)
                if draft.finished or not draft.room:
                    seat.is_running = False
                    ended.append(draft)
                self._sampled += 1
        return ended


def sample_all(
    model: Decoder,
    prompts: Sequence[np.ndarray],
    settings: Settings,
    key: Array,
    pictures: Pictures | None = None,
) -> Iterator[tuple[int, Draft]]:
    """Yields each answer as it ends. Answer `i` of prompt `p` has the index `p * n + i`."""
    demand = Demand(power_of_two(len(prompts)), max(map(len, prompts)))
    sampler, indices = Sampler(model, settings, demand, key, pictures), dict[Draft, int]()
    for ids in prompts:
        drafts = [Draft(settings.limit_after(ids, model)) for _ in range(settings.n)]
        indices.update(zip(drafts, itertools.count(len(indices))))
        sampler.add(ids, drafts)
    is_finite = True
    while (ended := sampler.advance()) is not None:
        for draft in ended:
            sampler.release(draft)
            is_finite &= draft.is_finite
            yield indices.pop(draft), draft
    if not is_finite:  # Only now, or the other processes would wait for this one.
        raise FloatingPointError(NOT_FINITE)
