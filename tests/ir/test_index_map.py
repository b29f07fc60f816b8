"""Index maps as values, against Python's own evaluation of the functions that they came from."""

import itertools
import random

import numpy as np
import pytest

import loopwright as lw

LAYOUTS = {
    "transposed": (lambda i, j: (j, i), (6, 10), (10, 6)),
    "panels": (lambda i, j: (j // 4, i, j % 4), (6, 10), (3, 6, 4)),
    "oversized": (lambda i, j: (i, j // 16, j % 16), (6, 10), (6, 1, 16)),
    "three digits": (lambda i: (i // 8, i % 8 // 2, i % 2), (20,), (3, 4, 2)),
    "flat with gaps": (lambda i, j: i * 12 + j, (6, 10), (70,)),
    "reshaped": (lambda i, j: ((i * 12 + j) // 16, (i * 12 + j) // 4 % 4, (i * 12 + j) % 4), (6, 12), (5, 4, 4)),
    "reversed": (lambda i, j: (5 - i + j * 7,), (6, 10), (69,)),
    "shifted": (lambda i, j: ((j + 5) // 4, (j + 5) % 4, i * 2), (6, 10), (4, 4, 11)),
    "rotated": (lambda i, j: (i, (i + j) % 10), (6, 10), (6, 10)),
    "unit dropped": (lambda i, j: (j,), (1, 10), (10,)),
}


def check_against_python(function, shape):
    index_map = lw.IndexMap.from_func(function, len(shape))
    inverse, array = index_map.inverse(shape), np.arange(np.prod(shape)).reshape(shape)
    mapped = index_map.map_array(array, pad_value=-1)
    for point in np.ndindex(*shape):
        place = tuple(np.atleast_1d(function(*point)))
        assert index_map.map_indices(point) == place and inverse.map_indices(place) == point
        assert mapped[place] == array[point]
    assert (mapped == -1).sum() == mapped.size - array.size
    np.testing.assert_array_equal(index_map.unmap_array(mapped, shape), array)
    return index_map


@pytest.mark.parametrize(("function", "shape", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_maps_inverts_and_prints(function, shape, expected):
    index_map = check_against_python(function, shape)
    assert index_map.map_shape(shape) == expected
    assert str(lw.IndexMap.parse(str(index_map))) == str(index_map)


def random_function(rng):
    def term():
        a, b, c = rng.choice([0, 1, 1, 3, 5]), rng.choice([0, 1, 1, 2]), rng.choice([0, 0, 1])
        return f"({a} * i + {b} * j + {c}){rng.choice(['', '', ' // 2', ' // 4'])}{rng.choice(['', ' % 2', ' % 4'])}"

    return eval(f"lambda i, j: ({', '.join(term() for _ in range(rng.randint(1, 3)))},)")


def test_random_maps_are_judged_as_enumeration_judges_them():
    rng, inverted = random.Random(0), 0
    for _ in range(150):
        function, shape = random_function(rng), (rng.randint(1, 4), rng.randint(1, 5))
        places = {function(*point) for point in itertools.product(*map(range, shape))}
        index_map = lw.IndexMap.from_func(function)
        assert index_map.is_injective(shape) == (len(places) == np.prod(shape)), (index_map, shape)
        try:
            index_map.inverse(shape)
        except lw.ArgumentError:
            continue
        check_against_python(function, shape)
        inverted += 1
    assert inverted > 30


def test_star_arguments_and_defaults():
    index_map = lw.IndexMap.from_func(lambda n, *rest, width=4: (*rest, n // width, n % width), ndim=3)
    assert str(index_map) == "lambda n, rest_0, rest_1: (rest_0, rest_1, n // 4, n % 4,)"
    assert str(lw.IndexMap.from_func(lambda i, width=2: i * width)) == "lambda i: (i * 2,)"


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda: lw.IndexMap.from_func(lambda *i: i), "number of indices"),
        (lambda: lw.IndexMap.from_func(3), "must be a Python function"),
        (lambda: lw.IndexMap.from_func(lambda i: i if i < 2 else 0), "no truth value"),
        (lambda: lw.IndexMap.from_func(lambda i: [1, 2][i]), "raised TypeError"),
        (lambda: lw.IndexMap.from_func(lambda i: "i"), "not str"),
        (lambda: lw.IndexMap.from_func(lambda i: [i] * 33), "at most 32"),
        (lambda: lw.IndexMap.from_func(lambda i: i // 2).inverse([4]), r"takes both \[\d\] and \[\d\]"),
        (lambda: lw.IndexMap.from_func(lambda i: i - 1).map_shape([4]), "negative"),
        (lambda: lw.IndexMap.from_func(lambda i: i ^ 1).map_shape([4]), "integers and"),
        (lambda: lw.IndexMap.from_func(lambda i: i).map_shape([4, 4]), "takes 1 axes"),
        (lambda: lw.IndexMap.from_func(lambda i: i * 2).unmap_array(np.zeros(4), [4]), "the array has"),
        (lambda: lw.IndexMap.parse("lambda i: i * n").map_shape([4]), "only in a schedule"),
        (lambda: lw.IndexMap.parse("lambda i: print(i)"), "cannot be called"),
        (lambda: lw.IndexMap.parse("i + 1"), "one lambda"),
    ],
)
def test_bad_input_names_its_cause(action, cause):
    with pytest.raises(lw.LoopwrightError, match=cause):
        action()
