"""Reads the optimised HLO of a compiled program, as `compiled.as_text()` gives it."""

import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

_LINE = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_WORKSPACE = re.compile(r", [su]8\[\d+\]\S*\)$")  # The last result of a library's call.
_READS_ALL = {"dot", "reduce", "reduce-window", "sort", "scatter", "custom-call"}
_UPDATE_OF = {"dynamic-update-slice": 1, "scatter": -1}  # These write only this input, in place.


class Op(NamedTuple):
    """One instruction. `inputs` are the names of others, and `rest` is its attributes as text."""

    name: str
    shape: str
    kind: str
    inputs: list[str]
    rest: str

    def find(self, pattern: str) -> str:
        return found[1] if (found := re.search(pattern, self.rest)) else ""

    @property
    def dims(self) -> list[int]:
        """Those of its first result."""
        return [int(x) for x in re.findall(r"\d+", self.shape.split("[")[1].split("]")[0])]

    @property
    def bytes(self) -> float:
        arrays = re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", _WORKSPACE.sub("", self.shape))
        sizes = ((bits, map(int, re.findall(r"\d+", dims))) for bits, dims in arrays)
        return sum(int(bits or 8) / 8 * math.prod(dims) for bits, dims in sizes)


Body = dict[str, Op]  # A computation's instructions, with its result last.


def bodies_in(text: str) -> dict[str, Body]:
    """Returns each computation under its name. The program's own is "entry"."""
    bodies, name = defaultdict[str, Body](dict), ""
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            name = "entry" if header[1] else header[2]
        elif x := _LINE.match(line):
            bodies[name][x[1]] = Op(x[1], x[2], x[3], re.findall(r"%([\w.-]+)", x[4]), x[5] or "")
    return bodies


def files_by_frame(text: str) -> dict[str, str]:
    """Returns, for each stack frame's id, the joined names of its file and its callers' files."""
    files = dict(re.findall(r'^(\d+) "(.*)"', text.partition("FunctionNames")[0], re.M))
    places = dict(re.findall(r"^(\d+) {file_name_id=(\d+)", text, re.M))
    stacks: dict[str, str] = {}
    for own, place, parent in re.findall(r"^(\d+) {file_location_id=(\d+) \w+=(\d+)", text, re.M):
        stacks[own] = stacks.get(str(int(parent) - 1), "") + files[places[place]]
    return stacks


def traffic(kernel: Body) -> float:
    """Returns the bytes that a kernel moves. It reads only what it slices, and updates in place."""
    root, needed, total = list(kernel.values())[-1], Counter[str](), 0.0
    for x in [kernel[name] for name in root.inputs] if root.kind == "tuple" else [root]:
        while x.kind == "bitcast":
            x = kernel[x.inputs[0]]
        needed[x.name] = math.prod(x.dims)
        total += kernel[x.inputs[_UPDATE_OF[x.kind]]].bytes if x.kind in _UPDATE_OF else x.bytes
    # From the results back to the parameters, this counts the entries that each op has to give.
    for x in (x for x in reversed(kernel.values()) if x.kind != "tuple"):
        own = min(needed[x.name], math.prod(x.dims))
        if x.kind == "parameter":
            total += x.bytes * own / max(math.prod(x.dims), 1)
        for name in x.inputs[x.kind in _UPDATE_OF :]:
            needed[name] += math.prod(kernel[name].dims) if x.kind in _READS_ALL else own
    return total
