"""Random `te` formulas and ready programs against NumPy itself, since the interpreter shares the front end.

Where the language differs from NumPy on purpose, as in how types meet, the rule is spelled out here again.
"""

import operator

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import loopwright as lw
from loopwright import te
from support.generators.random_indices import for_random_cases
from support.numbers import DTYPES, FLOATS, ROUTES, assert_close, assert_same, draw_data, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]


def placeholders(*arrays):
    return [te.placeholder(array.shape, array.dtype, f"X{number}") for number, array in enumerate(arrays)]


def draw_run(rng, tensors, *arrays):
    """The result, and a note that says how it came about."""
    route, func = rng.choice(list(ROUTES)), te.create_prim_func(tensors)
    return run(route, func, *arrays), f"by {route}:\n{func.script()}"


def meet(*dtypes):
    """The float, then the wider, then the unsigned. Arithmetic on booleans is in int32."""
    dtype = max(map(np.dtype, dtypes), key=lambda each: (each.kind == "f", each.kind != "b", each.itemsize, each.kind))
    return np.dtype("int32") if dtype.kind == "b" else dtype


def convert(values, dtype):
    """A float saturates in an integer type, and NaN gives 0."""
    if values.dtype.kind != "f" or np.dtype(dtype).kind not in "iu":
        return values.astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    whole = [0 if x != x else int(min(max(x, low), high)) for x in values.ravel().tolist()]
    return np.array(whole, dtype).reshape(values.shape)


def draw_operation(rng, a, b):
    """A function of two te values, and its result on two arrays."""
    dtype = meet(a.dtype, b.dtype)
    x, y, is_float = a.astype(dtype), b.astype(dtype), dtype.kind == "f"
    op = rng.choice([*ARITHMETIC, *([operator.truediv] if is_float else BITWISE)])
    compare, target = rng.choice(COMPARISONS), rng.choice(DTYPES)
    if a.dtype == b.dtype == bool:
        logical = rng.choice(BITWISE[:3])
        return rng.choice([(logical, logical(a, b)), (operator.add, x + y), (lambda p, q: ~p, ~a)])
    own = a.astype(meet(a.dtype))
    unary = [(operator.neg, np.negative), (abs, np.abs)]
    unary += [(te.floor, np.floor), (te.round, np.rint), (te.trunc, np.trunc), (te.sqrt, np.sqrt)] * (
        own.dtype.kind == "f"
    )
    ours, theirs = rng.choice(unary)
    # A sum may fuse with a product that has no other reader, so each side gets two.
    shared = (lambda p, q: te.select(p < q, p + q, q)), np.where(x < y, x + y, y)
    signed = np.signbit(x) if is_float else x < 0  # NumPy leaves open which of two zeros is the larger.
    return rng.choice(
        [
            *[shared if op is operator.add and is_float else (op, op(x, y))] * 4,
            (operator.mul, x * y),
            (compare, compare(x, y)),
            (te.max, np.where(x == y, np.where(signed, y, x), np.maximum(x, y))),
            (te.min, np.where(x == y, np.where(signed, x, y), np.minimum(x, y))),
            (lambda p, q: te.if_then_else(compare(p, q), p, q), np.where(compare(x, y), x, y)),
            (lambda p, q: p.astype(target), convert(a, target)),
            (lambda p, q: ours(p), theirs(own)),
        ]
    )


@for_random_cases(40)
def test_stages_of_exact_operations(rng):
    shape, favourite = (rng.choice([1, 3]), rng.choice([5, 37])), rng.choice(DTYPES + FLOATS)
    arrays = [draw_data(rng, shape, rng.choice([favourite, favourite, rng.choice(DTYPES)])) for _ in range(3)]
    inputs = placeholders(*arrays)
    stages = list(zip(inputs, arrays, strict=True))
    for number in range(rng.randint(1, 5)):
        (first, a), (second, b) = rng.sample([stages[-1], rng.choice(stages)], 2)
        function, result = draw_operation(rng, a, b)
        stage = te.compute(shape, lambda i, j: function(first[i, j], second[i][j]), f"S{number}")  # noqa: B023
        stages.append((stage, result))
    found, note = draw_run(rng, [*inputs, stages[-1][0]], *arrays)
    assert_same(found, stages[-1][1], note)


@for_random_cases(25)
def test_literals_take_the_precision_of_what_they_meet(rng):
    dtype, number = rng.choice(["float32", "float64"]), rng.uniform(0.1, 3)
    scalar = np.dtype(rng.choice(FLOATS)).type(number)
    (tensor,) = placeholders(x := draw_data(rng, (20,), dtype))
    index, literal = np.arange(20).astype(dtype), np.dtype(dtype).type(number)
    term, value = rng.choice(
        [
            (lambda i: number, number),
            (lambda i: te.const(number), number),
            (lambda i: te.compute((20,), lambda j: j * number)[i], index * number),
            (lambda i: scalar, scalar),
            (lambda i: i * scalar, np.arange(20).astype(scalar.dtype) * scalar),
            (lambda i: -(i * number), -(index * number)),
            (lambda i: (i + number) / 3, (index + number) / 3),
            (lambda i: te.sqrt(i), np.sqrt(index)),
            (lambda i: te.sqrt(number), np.sqrt(literal)),
            (lambda i: te.max(i * number, 1), np.maximum(index * number, 1)),
            (lambda i: te.select(i < 7, number, 0.1), np.where(index < 7, literal, 0.1)),
            (lambda i: (i * number).astype("float32"), index.astype("float32") * number),
        ]
    )
    op = rng.choice([operator.mul, operator.truediv, operator.lt])
    result = te.compute((20,), lambda i: op(term(i), tensor[i]))
    found, note = draw_run(rng, [tensor, result], x)
    assert_same(found, op(value, x), note)


def draw_reduction(rng, x, reducer, **options):
    """`reducer` over the rows, the columns or all of `x`: our result, a note, and NumPy's `axis`."""
    (tensor,), axis = placeholders(x), rng.choice([0, 1, None])
    r, c = te.reduce_axis((0, x.shape[0]), "r"), te.reduce_axis((0, x.shape[1]), "c")
    if axis is None:
        result = te.compute((), lambda: reducer(tensor[r, c], axis=[r, c], **options))
    elif axis:
        result = te.compute(x.shape[:1], lambda i: reducer(tensor[i, c], axis=c, **options))
    else:
        result = te.compute(x.shape[1:], lambda j: reducer(tensor[r, j], axis=r, **options))
    return *draw_run(rng, [tensor, result], x), axis


def draw_matrix(rng, dtypes=DTYPES):
    return draw_data(rng, (rng.choice([1, 2, 9]), rng.choice([1, 7, 70, 300])), rng.choice(dtypes))


@for_random_cases(40)
def test_extremes_and_their_positions(rng):
    x, name = draw_matrix(rng, DTYPES + FLOATS * 2), rng.choice(["max", "min", "argmax", "argmin"])
    found, note, axis = draw_reduction(rng, x, getattr(te, name))
    assert_same(found, np.asarray(getattr(np, name)(x, axis=axis)), note, signs=False)


@pytest.mark.filterwarnings("ignore:a sum or product of")
@for_random_cases(25)
def test_sums(rng):
    x = draw_matrix(rng)
    dtype = rng.choice(
        ["float32", "float64"] + [None] * (x.itemsize > 2) if x.dtype.kind == "f" else [None, *DTYPES[1:9]]
    )
    name = "sum" if x.dtype.kind == "f" else rng.choice(["sum", "sum", "prod"])
    found, note, axis = draw_reduction(rng, x, getattr(te, name), dtype=dtype)
    dtype = dtype or (None if x.dtype == bool else x.dtype)  # NumPy would widen integers too.
    expected = np.asarray(getattr(np, name)(x, axis=axis, dtype=dtype))
    if x.dtype.kind != "f":
        return assert_same(found, expected, note)
    # In any order, each of n terms is rounded fewer than n times.
    error = x.size / found.size * np.finfo(found.dtype).eps * np.abs(x).sum(axis, "float64")
    assert found.dtype == expected.dtype
    assert_close(found, np.asarray(x.sum(axis, "float64")), error, note)


@for_random_cases(10)
def test_scans(rng):
    x = draw_matrix(rng, DTYPES[1:]).T.copy()
    ours, theirs = rng.choice([(operator.add, np.add), (te.max, np.maximum), (operator.sub, np.subtract)])
    tensor, state = placeholders(x, x)
    first = te.compute((1, x.shape[1]), lambda _, j: tensor[0, j])
    later = te.compute(x.shape, lambda t, j: ours(state[t - 1, j], tensor[t, j]))
    found, note = draw_run(rng, [tensor, te.scan(first, later, state)], x)
    assert_same(found, theirs.accumulate(x, 0, x.dtype), note, signs=False)


def windows(x):
    return sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), axis=(1, 2))


def einsum(spec, *shapes):
    return lambda dtype: lw.ops.einsum(spec, *shapes, dtype=dtype), lambda *operands: np.einsum(spec, *operands)


def ready(name, *sizes):
    return lambda dtype: getattr(lw.ops, name)(*sizes, dtype=dtype)


def draw_sum_of_products(rng, m, n, k):
    """A ready program, and its formula. On absolute values that formula bounds every partial sum."""
    return rng.choice(
        [
            (ready("matmul", m, n, k), lambda a, b: np.einsum("ik,kj", a, b)),
            (ready("batch_matmul", 2, m, n, k), lambda q, keys: np.einsum("bik,bjk->bij", q, keys)),
            (ready("gemv", m, k), lambda a, x: np.einsum("ik,k", a, x)),
            (ready("dense_relu", m, n, k), lambda x, w, bias: np.maximum(np.einsum("ik,jk", x, w) + bias, 0)),
            (
                ready("conv2d", 1, m, 3, k // 9 + 1, n),
                lambda x, w, bias: np.maximum(np.einsum("bijchw,hwco->bijo", windows(x), w) + bias, 0),
            ),
            (ready("depthwise", 1, m, 4, n), lambda x, w: np.einsum("bijchw,hwc->bijc", windows(x), w)),
            (ready("transpose_add", m, n), lambda a, b: 2 * a.T + b),
            einsum("ik->i", (m, k)),
            einsum("k,k", (k,), (k,)),
            einsum("ik,k,k->i", (m, k), (k,), (k,)),
            einsum("i,j,j->ij", (m,), (n,), (n,)),
        ]
    )


def run_ready(rng, func, **options):
    arrays = [draw_data(rng, [*map(int, param.shape)], param.dtype, **options) for param in func.params[:-1]]
    route = rng.choice(list(ROUTES))
    found = run(route, func, *arrays)
    assert found.dtype == arrays[0].dtype
    return found, arrays, f"by {route}:\n{func.script()}"


def unit(dtype):
    """The rounding error of one step in a ready program, which never computes in fewer than 32 bits."""
    return float(np.finfo(np.promote_types(dtype, "float32")).eps)


@for_random_cases(25)
def test_ready_sums_of_products(rng):
    k, dtype = rng.choice([1, 8, 100, 700]), rng.choice(DTYPES[1:] + FLOATS + ["float16"] * 3)
    make, formula = draw_sum_of_products(rng, rng.choice([1, 5]), rng.choice([1, 3, 18]), k)
    found, arrays, note = run_ready(rng, make(dtype))
    if dtype not in FLOATS:
        return assert_same(found, np.asarray(formula(*arrays)), note)
    wide = [array.astype("float64") for array in arrays]
    assert_close(found, np.asarray(formula(*wide)), (k + 12) * unit(dtype) * formula(*map(np.abs, wide)), note)


def softmax(x):
    shifted = x - x.max(1, keepdims=True)
    result = np.exp(shifted) / np.exp(shifted).sum(1, keepdims=True)
    return result, result * (1 + np.abs(np.nan_to_num(shifted, neginf=0))) + 1e-30


def layernorm(x, gamma, beta):
    """An error of the mean moves the result by that many deviations. A one-pass variance would square that ratio."""
    deviation = np.sqrt(x.var(1, keepdims=True) + 1e-5)
    normal = (x - x.mean(1, keepdims=True)) / deviation
    size = (1 + np.abs(normal)) * (1 + np.abs(x).mean(1, keepdims=True) / deviation)
    return normal * gamma + beta, size * np.abs(gamma) + np.abs(beta)


def norm(x):
    return (np.sqrt((x * x).sum((1, 2))),) * 2


def blur(x):
    return [sliding_window_view(each, (3, 3)).mean((2, 3)) for each in (x, np.abs(x))]


@for_random_cases(20)
def test_ready_normalizations(rng):
    """Each formula gives the result, and the size that its rounding errors are relative to."""
    formula, dtype, cols = (
        rng.choice([softmax, layernorm, norm, blur]),
        rng.choice(FLOATS),
        rng.choice([1, 9, 70, 2100]),
    )
    func = getattr(lw.ops, formula.__name__)(*[2] * (formula is norm), 2, cols, dtype=dtype)
    options = {"flavours": ("ordinary", "ties", "large mean")} if formula is layernorm else {}
    found, arrays, note = run_ready(rng, func, **options)
    exact, size = formula(*(array.astype("float64") for array in arrays))
    assert_close(found, exact, (2 * cols + 8) * unit(dtype) * size, note)
