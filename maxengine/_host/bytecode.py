"""Reads from a function's bytecode which names it uses, and how."""

import dis
import functools
import types
from typing import NamedTuple

_SCOPES = {"LOAD_GLOBAL": "global", "LOAD_NAME": "global", "LOAD_DEREF": "cell"}
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"
_CONSTANTS = "LOAD_CONST", "LOAD_SMALL_INT"
_FILLERS = "EXTENDED_ARG", "PRECALL", "PUSH_NULL"


class Expression(NamedTuple):
    """A name, and the attributes and constant indices after it, such as `cfg.weights["kl"]`.

    Attributes:
      scope: "global", "cell" or "local".
      path: Pairs of "attribute" or "index", and the key. `len(x)` counts as `x.__len__`.
    """

    scope: str
    name: str
    path: list[tuple[str, object]]


@functools.lru_cache(4096)
def read_bytecode(code: types.CodeType) -> tuple[list[Expression], list[str]]:
    """Returns the expressions in a function and its inner ones, and the attributes they read."""
    ops = [op for op in dis.get_instructions(code) if op.opname not in _FILLERS]
    attributes = [op.argval for op in ops if op.opname in _ATTRIBUTES]
    if {"getattr", "hasattr"} & set(code.co_names):
        attributes += [constant for constant in code.co_consts if isinstance(constant, str)]
    expressions = []
    for index, op in enumerate(ops):
        scope = "local" if "LOAD_FAST" in op.opname else _SCOPES.get(op.opname)
        if scope is not None:
            # From Python 3.13 on, one instruction may load two locals.
            *others, name = op.argval if isinstance(op.argval, tuple) else [op.argval]
            expressions += [Expression(scope, other, []) for other in others]
            expressions.append(Expression(scope, name, _path_after(ops, index)))
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        more_expressions, more_attributes = read_bytecode(inner)
        expressions += [each for each in more_expressions if each.scope != "local"]
        attributes += more_attributes
    return expressions, attributes


def _path_after(ops: list[dis.Instruction], start: int) -> list[tuple[str, object]]:
    path: list[tuple[str, object]] = []
    index = start + 1
    while True:
        op, following = ops[index], ops[min(index + 1, len(ops) - 1)]
        is_constant = op.opname in _CONSTANTS
        if op.opname in _ATTRIBUTES:
            path.append(("attribute", op.argval))
            index += 1
        elif is_constant and (following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"):
            path.append(("index", op.argval))
            index += 2
        elif is_constant and following.opname == "STORE_SUBSCR":
            return [*path, ("attribute", "__setitem__")]
        else:
            is_len = op.opname == "CALL" and op.arg == 1 and ops[start - 1].argval == "len"
            return [*path, ("attribute", "__len__")] if is_len else path
