"""Estimates a GPU program's time on an H100 from its optimised HLO. Nothing is run.

A kernel takes a launch, and the longer of its FLOPs at the peak and its bytes at the bandwidth.
Nothing overlaps or stays in a cache. Products in float32 have half the peak, those in fp8 twice,
and our own kernels 60%. A loop of unknown length takes the bound in its `up_to_N_times` scope, and
a trip to the host for each test. A conditional takes its slowest branch, but attention's takes the
one that the step would. Real steps are probably 1.2 to 1.5 times slower, and the estimate ranks
programs better than it times them.

    python benchmarks/compiled/roofline.py step.txt --top 20    # Of a file with compiled.as_text()
"""

import argparse
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hlo import Body, Op, bodies_in, files_by_frame, traffic
from maxengine.pretrained.model.attention.fused import SPARSE

PEAK, BANDWIDTH, HOST_LINK, LAUNCH, ROUND_TRIP = 790e12, 3e12, 40e9, 3e-6, 15e-6
_OUR_KERNELS = 0.6
_WIDEST_ADAPTERS = 104  # Three of rank 32 side by side, and a bias.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_COPIES = {"copy", "transpose", "concatenate", "slice", "dynamic-slice", "dynamic-update-slice"}
_MOVES, _SYNCS = "experts' moves", "host syncs"
# A kernel's category is that of the first of these that is among its callers' files.
_SOURCES = {"attention/": "attention", "cache.py": "attention", "_head.py": "head"}
_SOURCES |= {"picking.py": "head", "recurrence.py": "recurrence", "chunks.py": "recurrence"}
_SOURCES |= {"experts.py": _MOVES}
_PRODUCTS_IN = {"flash_forward": 2, "flash_by_query": 3, "flash_by_key": 4}


class Cost(NamedTuple):
    """A kernel that runs this many `times`. Each time `busy` for that long, it does `flops`."""

    category: str
    op: Op
    times: float
    busy: float = 0
    flops: float = 0

    @property
    def seconds(self) -> float:
        return self.times * (self.busy + (ROUND_TRIP if self.category == _SYNCS else LAUNCH))


class Estimate:
    """A program's kernels.

    Attributes:
      seen: The share of a causal row's tiles that attention needs. It is 1 for one long document.
      blind_spots: Unknown kernels, which count by their bytes, and loops that count once.
    """

    def __init__(self, text: str, seen: float = 1.0) -> None:
        self._bodies, self._files = bodies_in(text), files_by_frame(text)
        self.seen, self.blind_spots = seen, set[str]()
        self.costs = list(self._of_body("entry", 1, ""))
        self.seconds = sum(x.seconds for x in self.costs)

    def by_category(self, digits: int = 0) -> str:
        totals = defaultdict[str, float](float)
        for cost in self.costs:
            totals[cost.category] += 1e3 * cost.seconds
        ranked = sorted(totals.items(), key=lambda x: -x[1])
        return ", ".join(f"{name} {ms:,.{digits}f}" for name, ms in ranked if round(ms, digits))

    def slowest(self, count: int) -> Iterator[str]:
        for x in sorted(self.costs, key=lambda x: -x.seconds)[:count]:
            where = f"{x.category:18} {x.op.name} {x.op.shape:.90}"
            yield f"{1e3 * x.seconds:8.1f} {x.times:6.0f}x {where}"

    def _of_body(self, name: str, times: float, within: str) -> Iterator[Cost]:
        for op in (body := self._bodies[name]).values():
            files = self._files.get(op.find(r"stack_frame_id=(\d+)"), "")
            source = next((y for x, y in _SOURCES.items() if x in files), within)
            if op.kind == "while":
                yield from self._of_loop(op, times, source)
            elif op.kind == "conditional":
                yield Cost(source or "elementwise", op, times)  # It is in the CUDA graph.
                yield from self._of_branch(op, times, source)
            elif op.kind == "call":
                yield from self._of_body(op.find(r"to_apply=%([\w.-]+)"), times, source)
            elif op.kind not in _FREE and not op.kind.endswith("-done"):
                yield self._of_kernel(op, body, times, source, is_thin="sampling/" in files)

    def _of_loop(self, op: Op, times: float, source: str) -> Iterator[Cost]:
        if not (trips := float(op.find(r'"known_trip_count":{"n":"(\d+)"') or 0)):
            if not (bound := op.find(r"up_to_(\d+)_times\)*/while\"")):
                self.blind_spots.add(op.name)
            trips = float(bound or 1)
            trips = self.seen * (trips + 1) / 2 if source == "attention" else trips
            yield Cost(_SYNCS, op, tests := times * (trips + 1))
            yield from self._of_body(op.find(r"condition=%([\w.-]+)"), tests, source)
        yield from self._of_body(op.find(r"body=%([\w.-]+)"), times * trips, source)

    def _of_branch(self, op: Op, times: float, source: str) -> list[Cost]:
        """Attention's branches are cuDNN for one text, cuDNN with a mask, and our kernel."""
        names = re.findall(r"%([\w.-]+)", op.rest.partition("metadata")[0])
        branches = [list(self._of_body(name, times, source)) for name in names]
        if any("flash_" in x.op.rest and "triton" in x.op.rest for x in branches[-1]):
            # Where there is a mask, even one text is counted as needing it.
            return branches[-2 if self.seen >= (SPARSE if len(branches) == 3 else 1) else -1]
        return max(branches, key=lambda costs: sum(x.seconds for x in costs))

    def _of_kernel(self, op: Op, body: Body, times: float, source: str, is_thin: bool) -> Cost:
        alone = {x: body[x]._replace(kind="parameter", inputs=[]) for x in op.inputs}
        inner = self._bodies.get(op.find(r"calls=%([\w.-]+)")) or alone | {op.name: op}
        flops, work, sides = 0.0, 0.0, list[int]()
        for x in inner.values():
            own, dims = _flops(x, [inner[name] for name in x.inputs])
            dtype = inner[x.inputs[0]].shape if own else ""
            slowness = 2 if dtype.startswith("f32") else 0.5 if dtype.startswith("f8") else 1
            flops, work, sides = flops + own, work + own * slowness, dims or sides
        moved = traffic(inner)
        if 'name = "attend_in_place"' in op.rest:
            flops, moved = self._of_decoding([body[name] for name in op.inputs])
            work = flops / _OUR_KERNELS
        elif re.search("mosaic|triton", op.find(r'custom_call_target="(.*?)"')):
            flops = self._flops_of_ours(op, [body[name] for name in op.inputs])
            work = flops / _OUR_KERNELS
        link = HOST_LINK if any("S(5)" in x.shape for x in inner.values()) else BANDWIDTH
        # In sampling the rows are few, so one short side is no sign of an adapter.
        is_adapter = sum(x <= _WIDEST_ADAPTERS for x in sides) > is_thin
        category = _category(op, inner, source, flops > 0, is_adapter)
        return Cost(category, op, times, max(work / PEAK, moved / link), flops)

    def _of_decoding(self, inputs: list[Op]) -> tuple[float, float]:
        """Returns the FLOPs and the bytes, if each row reads its prompt and `seen` of its slot."""
        (*rows, queries, features), prompt, slot = inputs[0].dims, inputs[2].dims, inputs[3].dims
        keys = math.prod(rows) * (prompt[4] + self.seen * slot[3]) * features
        return 4 * keys * queries, 4 * keys

    def _flops_of_ours(self, op: Op, inputs: list[Op]) -> float:
        """Counts every tile of experts, in use or not."""
        if (name := op.find(r'name = "(\w+)"')) in _PRODUCTS_IN:
            queries = next(x.dims for x in inputs if len(x.dims) == 4)
            return _PRODUCTS_IN[name] * math.prod(queries) * queries[1] * self.seen
        if name.startswith("grouped_"):
            return 2 * math.prod(inputs[1].dims) * op.dims[-1]
        self.blind_spots.add(op.name)
        return 0


def _category(op: Op, inner: Body, source: str, multiplies: bool, is_adapter: bool) -> str:
    if "cudnn_fmha" in op.rest or re.search('name = "(flash_|attend_)', op.rest):
        return "attention"
    if 'name = "grouped_' in op.rest:
        return "experts' products"
    if multiplies and source in ("", _MOVES):
        return "LoRA" if is_adapter else "experts' products" if source else "weights' products"
    if any(x.shape.startswith("u8") and x.kind == "shift-right-logical" for x in inner.values()):
        return "NF4 unpacking"
    return source or (
        "copies" if {x.kind for x in inner.values()} <= _COPIES | _FREE else "elementwise"
    )


def _flops(op: Op, inputs: list[Op]) -> tuple[float, list[int]]:
    """Returns the FLOPs of XLA's or a library's product, and the lengths of its matrices' sides."""
    if "fmha" in (target := op.find(r'custom_call_target="(.*?)"')):
        share = 1 if op.find(r'"mask_type": ?"(\w+)"') == "NO_MASK" else 0.5
        full = 4 * math.prod(inputs[0].dims) * inputs[1].dims[1]
        return full * share * (2.5 if "Backward" in target else 1), []
    if op.kind != "dot" and not re.search(r"cublas.*(gemm|matmul)", target):
        return 0, []
    axes = re.findall(r"\d+", op.find(r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]'))
    depth = math.prod(inputs[0].dims[int(x)] for x in axes)
    return 2 * math.prod(op.dims) * depth, [depth, *op.dims[-2:]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--top", type=int, default=0, help="lists this many of the slowest kernels")
    args = parser.parse_args()
    estimate = Estimate(args.file.read_text())
    print(f"{1e3 * estimate.seconds:,.1f} ms: {estimate.by_category()}")
    if estimate.blind_spots:
        print("Blind spots:", *sorted(estimate.blind_spots))
    print(*estimate.slowest(args.top), sep="\n")


if __name__ == "__main__":
    main()
