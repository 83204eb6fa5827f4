"""What `fit` and `evaluate` know of data that is sampled from a model's live weights."""

import abc
from collections.abc import Iterator

from maxengine._numerics.norm import PyTree


class Sampled(Iterator[PyTree]):
    """An endless iterator over a set of examples, which `fit` and `evaluate` take in passes.

    Attributes:
      engine: The engine whose model it samples. Any other refuses its batches.
      fingerprint: What a checkpoint records of the data, since no batch can be drawn twice.
      older_fingerprints: What the checkpoints of earlier releases record instead.
      has_failed_everywhere: Whether the last draw raised in all processes, which can then save.
      has_a_loss: Whether the engine's loss takes its batches. If not, only rewards are evaluated.
    """

    engine: object
    fingerprint: str
    older_fingerprints: tuple[str, ...] = ()
    has_failed_everywhere = False
    has_a_loss = True

    @abc.abstractmethod
    def batches_in(self, epoch: int) -> int | None:
        """Returns how many batches make up this pass over the examples, if that is known ahead."""

    @abc.abstractmethod
    def has_ended(self, epoch: int, drawn: int) -> bool:
        """Returns whether this pass is over, of which `drawn` batches have been drawn."""

    @abc.abstractmethod
    def for_one_step_each(self) -> Iterator[PyTree]:
        """Returns the same batches, for a loop that takes one step on each before the next."""

    @abc.abstractmethod
    def for_evaluation(self, averaged: bool) -> Iterator[PyTree]:
        """Returns one pass, from the weights or their EMA. It leaves the iterator where it is."""

    @abc.abstractmethod
    def check_can_be_followed(self, metric: str) -> None:
        """Raises if this result of an evaluation says nothing about how good the model is."""
