"""Keeps a sampler going, and calls the environment whenever the model ends a turn."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from jax import Array

from maxengine._sharding.processes import gather
from maxengine.pretrained.data.messages import Message
from maxengine.pretrained.data.pictures import Pictures
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.rl.answers import Episode, Reply
from maxengine.pretrained.rl.calls import Processes, call_all, is_async, started
from maxengine.pretrained.rl.other_sampler import OtherSampler
from maxengine.pretrained.sampling.drafts import NOT_FINITE, Draft
from maxengine.pretrained.sampling.generate import Samples, generate
from maxengine.pretrained.sampling.sampler import Sampler
from maxengine.pretrained.sampling.settings import Settings
from maxengine.pretrained.sampling.sizes import Demand

Environment: TypeAlias = Callable[[Any, list[Message]], Any]

_JOIN_EVERY = 8  # Steps. The replies that join together are read in one call.
_SHARE_WAITED = 16  # An `async` call has this fraction of `max_tokens` steps before it is awaited.


@dataclasses.dataclass(frozen=True)
class Answering:
    """How prompts are answered. `rollouts` documents the fields."""

    template: Template
    sample: Callable[..., Samples]
    environment: Environment | None
    max_turns: int
    processes: Processes
    pictures: Pictures

    def sampler(
        self, model: Any, settings: Settings, demand: Demand, key: Array
    ) -> Sampler | OtherSampler:
        if self.sample is generate:
            return Sampler(model, settings, demand, key, self.pictures)
        return OtherSampler(self.sample, model, settings, key)


class _Call(NamedTuple):
    """A call of the environment, and the step from which its result is awaited."""

    episode: Episode
    stop: str
    result: Callable[[], Any]
    due: int


class Writing(contextlib.ExitStack):
    """The answers that one set of weights writes. Leaving it frees the caches, and cancels calls.

    A reply joins its answer at a step that depends on counts alone, however long the call takes.

    Args:
      overlaps: Whether replies join while other answers are decoded. If not, they join once every
        turn has ended, so that all calls are awaited together.
    """

    def __init__(
        self,
        answering: Answering,
        sampler: Sampler | OtherSampler,
        model: Any,
        settings: Settings,
        overlaps: bool,
    ) -> None:
        super().__init__()
        self.callback(sampler.close)
        self._answering, self.sampler, self._model = answering, sampler, model
        self._settings, self._overlaps, self._next_join = settings, overlaps, _JOIN_EVERY
        self._episodes, self._calls = dict[Draft, Episode](), dict[Draft, _Call]()

    def add(self, group: list[Episode]) -> None:
        """Queues those of a prompt's answers that are not complete."""
        if own := {x.draft: x for x in group if not x.is_complete}:
            self._episodes |= own
            self.sampler.add(group[0].prompt.tokens, list(own))

    def is_done(self) -> bool:
        return not self._episodes

    def write_until(self, is_enough: Callable[[], bool]) -> None:
        """Goes on until `is_enough()` in every process."""
        while not all(gather(is_enough())):
            with self._answering.processes.failing_together():
                ended = self.sampler.advance()
                for draft in ended or ():
                    self._end_turn(self._episodes[draft])
            if ended is None:
                self.join_all()
            elif self._overlaps and (now := self.sampler.steps) >= self._next_join:
                self._next_join = now + _JOIN_EVERY
                self._join({draft for draft, call in self._calls.items() if call.due <= now})

    def join_all(self) -> None:
        """Awaits every call that is under way."""
        self._join(set(self._calls))

    def _end_turn(self, episode: Episode) -> None:
        if not episode.draft.is_finite:
            raise FloatingPointError(NOT_FINITE)
        answering, environment = self._answering, self._answering.environment
        stop = episode.end_turn(answering.template, self._model, self._settings)
        if environment is None or not episode.draft.finished:
            return self._complete(episode)
        call: Any = functools.partial(environment, episode.prompt.record, episode.conversation())
        due = self.sampler.steps
        if is_async(environment):
            due += self._settings.max_tokens // _SHARE_WAITED
            call = started(call, self) if answering.processes.is_leader else call
        self._calls[episode.draft] = _Call(episode, stop, call, due)

    def _join(self, drafts: set[Draft]) -> None:
        if (answering := self._answering).environment is None:
            return
        calls = [self._calls.pop(draft) for draft in self._episodes if draft in drafts]

        def replies() -> list[Reply]:
            results = zip(calls, call_all([call.result for call in calls]), strict=True)
            most = self._settings.max_tokens
            return [x.episode.reply_in(y, answering.template, x.stop, most) for x, y in results]

        for call, reply in zip(calls, answering.processes.run(replies), strict=True):
            if call.episode.take_reply(reply, answering.max_turns):
                self.sampler.resume(call.episode.draft)
            else:
                self._complete(call.episode)

    def _complete(self, episode: Episode) -> None:
        episode.is_complete = True
        self.sampler.release(episode.draft)
        del self._episodes[episode.draft]
