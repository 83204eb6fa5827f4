"""The shape and the order of batches, and each process's share of them."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from maxengine._numerics.checks import flag, whole_number
from maxengine.pretrained.data import packing
from maxengine.pretrained.data.tokenizing import Tokenized
from maxengine.pretrained.data.trees import Row


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    """`chat_batches` documents the fields."""

    length: int
    rows: int
    seed: int
    shuffle: bool
    shard: tuple[int, int]

    @classmethod
    def checked(
        cls, length: int, rows: int, seed: int, shuffle: bool, shard: tuple[int, int] | None
    ) -> Self:
        shard = shard or (jax.process_index(), jax.process_count())
        if not 0 <= shard[0] < shard[1]:
            raise ValueError(f"shard={shard} is no part of the data. Pass engine.data_shard.")
        length, rows = whole_number("length", length), whole_number("rows", rows)
        return cls(
            length, rows, whole_number("seed", seed, minimum=0), flag("shuffle", shuffle), shard
        )

    @property
    def all_rows(self) -> int:
        """The rows in one batch of all processes together."""
        return self.rows * self.shard[1]

    def plan(self, data: Tokenized, *seeds: int) -> list[list[Row]]:
        """Returns what goes in each row, for all processes together."""
        plan, rng = list(data.examples), np.random.default_rng([self.seed, *seeds])
        if self.shuffle:
            rng.shuffle(plan)  # type: ignore[arg-type]
        if data.kind == "pairs":
            return plan
        plan = packing.fill_rows([row for example in plan for row in example], self.length)
        if self.shuffle:  # Or the longest would always come first.
            rng.shuffle(plan)  # type: ignore[arg-type]
        return plan

    def batch(
        self, data: Tokenized, plan: list[list[Row]], number: int, encodes: bool = True
    ) -> dict[str, Any]:
        """Returns this process's rows of one of the plan's batches."""
        index, parts = self.shard
        own = plan[number * self.all_rows : (number + 1) * self.all_rows][index::parts]
        if data.kind == "pairs":
            batch = packing.grouped(own, self.rows, *data.widths)
        else:
            batch = packing.packed(own, self.rows, self.length, data.has_branches)
        return data.pictures.in_batch(batch, encodes=encodes)
