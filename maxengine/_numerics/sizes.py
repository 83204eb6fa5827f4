"""Rounds sizes up, so that inputs of many sizes compile few programs."""


def power_of_two(size: int) -> int:
    """Returns the least one that is at least `size`."""
    return 1 << max(int(size) - 1, 0).bit_length()


def two_in_a_doubling(size: int, unit: int) -> int:
    """Returns the next of 1, 2, 3, 4, 6, 8, 12 and so on, times `unit`, which is a power of two."""
    return size + -size % max(power_of_two(size) // 4, unit)
