"""Element types. A type is its NumPy name, such as "float32"."""

from __future__ import annotations

BITS = {
    "bool": 1,
    **{f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits for bits in (16, 32, 64)},
}


def is_float(dtype: str) -> bool:
    return dtype[0] == "f"


def is_integer(dtype: str) -> bool:
    return dtype[0] in "iu"


def is_signed(dtype: str) -> bool:
    return dtype[0] == "i"


def size_in_bytes(dtype: str) -> int:
    return max(BITS[dtype] // 8, 1)


def integer_limits(dtype: str) -> tuple[int, int]:
    """The lowest and the highest value of an integer type or of bool."""
    bits = BITS[dtype]
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if is_signed(dtype) else (0, (1 << bits) - 1)


def wrap(value: int, dtype: str) -> int:
    """`value` modulo the range of the integer type."""
    low, high = integer_limits(dtype)
    return (value - low) % (high - low + 1) + low


def promote(first: str, second: str) -> str:
    """The type in which operands of two types meet: a float beats an integer, then the wider, then the unsigned."""
    return max(first, second, key=lambda dtype: (is_float(dtype), BITS[dtype], dtype[0] == "u"))
