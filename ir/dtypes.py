"""Element types. A type is its NumPy name, such as "float32", and `TYPES` holds all that we know of each."""

from __future__ import annotations

import enum

import attrs


class Kind(enum.Enum):
    BOOL = enum.auto()
    SIGNED = enum.auto()
    UNSIGNED = enum.auto()
    FLOAT = enum.auto()


@attrs.frozen
class ElementType:
    """One row of the table.

    `c_name` is the type in an exported header, and `dlpack_code` its DLDataTypeCode. A float is an IEEE format with
    `fraction_bits` stored bits. One with `computed_in` is only stored: each operation widens, computes and rounds.
    """

    name: str
    kind: Kind
    bits: int
    c_name: str
    dlpack_code: int
    fraction_bits: int = 0
    computed_in: str | None = None

    @property
    def exponent_bias(self) -> int:
        return (1 << self.bits - self.fraction_bits - 2) - 1

    @property
    def epsilon(self) -> float:
        return 2.0**-self.fraction_bits

    @property
    def largest_float(self) -> float:
        return (2 - self.epsilon) * 2.0**self.exponent_bias


TYPES = {
    row.name: row
    for row in (
        ElementType("bool", Kind.BOOL, 1, "bool", 6),
        *(ElementType(f"int{bits}", Kind.SIGNED, bits, f"int{bits}_t", 0) for bits in (8, 16, 32, 64)),
        *(ElementType(f"uint{bits}", Kind.UNSIGNED, bits, f"uint{bits}_t", 1) for bits in (8, 16, 32, 64)),
        ElementType("float16", Kind.FLOAT, 16, "uint16_t", 2, fraction_bits=10, computed_in="float32"),
        ElementType("bfloat16", Kind.FLOAT, 16, "uint16_t", 4, fraction_bits=7, computed_in="float32"),
        ElementType("float32", Kind.FLOAT, 32, "float", 2, fraction_bits=23),
        ElementType("float64", Kind.FLOAT, 64, "double", 2, fraction_bits=52),
    )
}

BITS = {name: row.bits for name, row in TYPES.items()}


def _names_of(*kinds: Kind) -> frozenset[str]:
    return frozenset(name for name, row in TYPES.items() if row.kind in kinds)


_FLOATS, _SIGNED, _UNSIGNED = _names_of(Kind.FLOAT), _names_of(Kind.SIGNED), _names_of(Kind.UNSIGNED)
_INTEGERS = _SIGNED | _UNSIGNED


def load_types(*dtypes: str) -> None:
    """Make NumPy know these types by name. That can take longer than all our own imports, so it waits for a use."""
    if "bfloat16" in dtypes:
        import ml_dtypes  # noqa: F401


def is_float(dtype: str) -> bool:
    return dtype in _FLOATS


def is_integer(dtype: str) -> bool:
    return dtype in _INTEGERS


def is_signed(dtype: str) -> bool:
    """Whether it is a signed integer type."""
    return dtype in _SIGNED


def is_unsigned(dtype: str) -> bool:
    return dtype in _UNSIGNED


def computed_in(dtype: str) -> str:
    """The type in which operations on `dtype` are carried out."""
    return TYPES[dtype].computed_in or dtype


def integer_type(bits: int, *, signed: bool = True) -> str:
    return f"{'' if signed else 'u'}int{bits}"


def size_in_bytes(dtype: str) -> int:
    return BITS[dtype] // 8 or 1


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
    if first != second and is_float(first) and is_float(second) and BITS[first] == BITS[second]:
        return computed_in(first)  # Neither holds the other.
    return max(first, second, key=lambda dtype: (is_float(dtype), BITS[dtype], is_unsigned(dtype)))
