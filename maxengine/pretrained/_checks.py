"""Checks of arguments."""

import numbers


def count(name: str, value: object, *, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name}={value!r} is out of range. Pass an integer of {minimum} or more.")
    return int(value)
