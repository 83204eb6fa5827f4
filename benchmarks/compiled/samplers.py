"""Lowers the programs that would sample a model which has only shapes."""

from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from maxengine.pretrained import Decoder
from maxengine.pretrained.sampling import decoding, weights
from maxengine.pretrained.sampling.picking import Picking
from maxengine.pretrained.sampling.sizes import Demand, Sizes, sizes_for
from maxengine.pretrained.sampling.slots import Slots, next_rows


class Lowered(NamedTuple):
    """The programs by their jobs, and the shapes of the caches and of any merged weights."""

    sizes: Sizes
    programs: dict[str, Any]
    added: Any


def lowered(model: Decoder, demand: Demand, n: int, max_tokens: int) -> Lowered:
    programs, merging = dict[str, Any](), weights.merging

    def only_shapes(*options: Any) -> Any:
        return lambda x: programs.setdefault("merging", merging(*options).lower(x)).out_info

    with jax.set_mesh(model.mesh), mock.patch.object(weights, "merging", only_shapes):
        sizes = sizes_for(model, demand, 1, n, max_tokens)
        flat = weights.Flat.of(weights.merged(model) if sizes.merges else model)
        caches = decoding.start.lower(flat, sizes, False).out_info
        packs = not any(x.layer.is_recurrent for x in model.stacks())
        packed = Slots(sizes, 1, packs).next_prompts()
        picking = Picking(np.zeros(2, np.uint32), np.int32(0), np.float32(1), None, None)
        token, reading = next_rows([[]], sizes.slots, 1), next_rows([[]], min(16, sizes.slots), 16)
        programs["token"] = decoding.step.lower(flat, caches, token, picking, sizes.n)
        programs["reading"] = decoding.step.lower(flat, caches, reading, None, sizes.n)
        programs["prefill"] = decoding.prefill.lower(flat, caches, packed)
    copy = programs["merging"].out_info if "merging" in programs else None
    return Lowered(sizes, programs, (caches, copy))
