"""The stride library, against NumPy and against plain division."""

import doctest
import itertools
import random

import numpy as np
import pytest

import loopwright as lw
from loopwright import strides


def offsets(shape, steps):
    """Each element's offset, with the first axis fastest."""
    return [sum(i * s for i, s in zip(point[::-1], steps, strict=True)) for point in np.ndindex(*shape[::-1])]


def random_layouts(count=300):
    rng = random.Random(0)
    for _ in range(count):
        shape = [rng.randint(1, 3) for _ in range(rng.randint(0, 4))]
        yield shape, [[rng.choice([0, 1, 1, 2, 3, 6, -1, -2]) for _ in shape] for _ in range(rng.randint(1, 2))]


def test_the_examples_hold():
    outcome = doctest.testmod(strides)
    assert outcome.attempted and not outcome.failed


def test_compressing_visits_the_same_elements_in_the_same_order():
    for shape, operands in random_layouts():
        short, steps = strides.compress_axes(shape, operands)
        assert short == (1,) or 1 not in short
        assert [offsets(short, operand) for operand in steps] == [offsets(shape, operand) for operand in operands]


def test_an_operand_broadcast_along_both_axes_does_not_prevent_fusion():
    assert strides.fuse_axes((3, 4), [(1, 3), (0, 0)]) == (12, 1)
    assert strides.fuse_axes((3, 4), [(1, 3), (1, 0)]) == (3, 4)
    assert strides.compress_axes((3, 1, 4), [(-1, 77, -3)]) == ((12,), [(-1,)])


def test_ranges_and_distinctness_agree_with_enumeration():
    for shape, (steps, *_) in random_layouts():
        found = offsets(shape, steps)
        assert strides.offset_range(shape, steps) == (min(found), max(found))
        assert not strides.is_one_to_one(shape, steps) or len(set(found)) == len(found)


def test_broadcasting_agrees_with_numpy():
    shapes = [shape for rank in range(3) for shape in itertools.product((0, 1, 3), repeat=rank)]
    for first, second in itertools.product(shapes, repeat=2):
        try:
            expected = np.broadcast_shapes(first, second)
        except ValueError:
            with pytest.raises(lw.ArgumentError, match="do not broadcast"):
                strides.broadcast_shape(first, second)
        else:
            assert strides.broadcast_shape(first, second) == expected


def test_inputs_order_only_the_axes_that_the_output_leaves_open():
    assert strides.order_axes((4, 4, 4), (0, 0, 1), [(1, 4, 16)] * 9) == (2, 0, 1)
    assert strides.order_axes((4, 1, 4), (8, 1, -2)) == (2, 0, 1)


def test_a_strided_operand_or_an_odd_extent_allows_no_vector():
    assert strides.widest_vector((64,), [(1,), (2,)], 0, 8) == strides.widest_vector((7,), [(1,)], 0, 8) == 1
    assert strides.widest_vector((64,), [(1,), (-1,), (0,)], 0, 12) == 8


@pytest.mark.parametrize("bits", [8, 32, 64])
def test_a_divider_is_exact(bits):
    rng, top = random.Random(bits), 2 ** (bits - 1) - 1
    for divisor in {*range(1, 128), top, top // 2 + 1, top // 2 + 2, *(rng.randint(1, top) for _ in range(200))}:
        divider, last = strides.Divider.prepare(divisor, bits), top - top % divisor
        assert divider.multiplier < 2**bits
        for number in (0, divisor - 1, divisor, last - 1, last, top, rng.randint(0, top)):
            assert divider.divide(number) == number // divisor


def test_coordinates_agree_with_numpy():
    dividers = [strides.Divider.prepare(extent) for extent in (1, 7, 4)]
    assert [strides.coordinates(index, dividers) for index in range(84)] == list(np.ndindex(3, 1, 7, 4))


@pytest.mark.parametrize(
    "call",
    [
        lambda: strides.fuse_axes((2, 3), [(1,)]),
        lambda: strides.split_axis((6,), (1,), 0, (4, 2)),
        lambda: strides.split_axis((6,), (1,), 1, (6,)),
        lambda: strides.broadcast_strides((2,), (1,), (1,)),
        lambda: strides.Divider.prepare(0),
    ],
)
def test_what_does_not_fit_is_an_argument_error(call):
    with pytest.raises(lw.ArgumentError):
        call()
