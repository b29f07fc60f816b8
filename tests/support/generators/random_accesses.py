"""Random loops with strided, masked and recurrent accesses, on arrays that end exactly where the accesses do."""

import collections
import contextlib
import random
from unittest import mock

import attrs
import numpy as np

import loopwright as lw
from loopwright.backends.targets import cpu
from support.compiled import assert_matches_interpreter
from support.kernels import program

_TYPES = ["uint8", "uint8", "int16", "int32", "float32", "float32", "float64", "float16", "bfloat16"]
_UNITS = ["host", "host", "avx512bw", "avx512vbmi", "narrow"]
_EXTENTS = [2, 3, 5, 7, 8, 13, 15, 16, 19, 32, 49, 64, 70]
#: Subscripts of the lane variable `x`, which runs to `n`. The first ones give each lane an element of its own.
_ONE_TO_ONE = ["x", "2 * x", "2 * x", "3 * x", "3 * x", "4 * x", "n - 1 - x", "3 * (n - 1 - x)", "6 * x", "21 * x"]
_ONE_TO_ONE += ["x // 2 * 5 + x % 2", "x % 2 * 40 + x // 2"]
_REPEATING = ["x // 2", "x // 4", "x % 2", "x % 4 * 4", "x // 4 * 4", "x // 2 + x % 2 * 2", "(x + 1) // 2", "x // 3"]
_CONDITIONS = ["x % 2 == 0", "x > 0", "x < n - 2", "x < m", "x + c >= m", "m > 2", "M[x] > 0", "c != 1", "x // 4 != 1"]


@contextlib.contextmanager
def vector_unit(name):
    """A target that this machine runs. For AVX-512 the graph is that CPU's, and LLVM emulates it where it must."""
    host = cpu.host_target()
    if name.startswith("avx512"):
        pretended = attrs.evolve(host, features=host.features | {"avx", "avx512bw", name})
        with mock.patch.object(cpu, "host_target", lambda: pretended):
            yield pretended
    else:
        yield host if name == "host" else attrs.evolve(host, features=host.features - {"avx", "avx2", "avx512bw"})


class _Case:
    """Buffers are as long as their subscripts need, so that a page that faults lies right behind the last element."""

    def __init__(self, rng, **extents):
        self.rng, self.extents, self.ends = rng, extents, collections.defaultdict(int)
        self.dtype = rng.choice(_TYPES)

    def element(self, buffer, subscript, condition="True"):
        grid = np.meshgrid(*map(range, self.extents.values()))
        names = dict(zip(self.extents, grid, strict=True), n=self.extents["x"], m=3, M=np.ones(200))
        offsets, *tests = np.broadcast_arrays(
            grid[0] * 0 + eval(subscript, names), *(eval(c, names) for c in condition.split(" and "))
        )
        self.ends[buffer] = max(self.ends[buffer], int(offsets[np.all(tests, axis=0)].max(initial=0)) + 1)
        return f"{buffer}[{subscript}]"

    def build(self, body):
        n, rng = self.extents["x"], self.rng
        sizes = self.ends
        views = {name: rng.choice(["", "", "", ", strides=(1,)"]) for name in sizes}
        parameters = [f"{name}: ({size},), '{self.dtype}'{views[name]}" for name, size in sizes.items()]
        text = body.replace(" n ", f" {n} ").replace("(n ", f"({n} ").replace("[n ", f"[{n} ").replace("(n)", f"({n})")
        func = program([*parameters, f"M: ({n},), 'int32'", "m: T.int32"], text, sizes="")
        numbers = np.random.default_rng(rng.getrandbits(32))
        arrays = [numbers.integers(0, 40, size).astype(self.dtype) for size in sizes.values()]
        return func, [*arrays, numbers.integers(0, 2, n).astype("int32"), 3]


def _strided(rng):
    """Channels `c` of lanes `x`, summed over steps `k`."""
    case = _Case(rng, x=rng.choice(_EXTENTS), c=rng.choice([1, 2, 3, 4, 4, 5, 16]), k=rng.choice([1, 1, 3]))
    n, channels, steps = case.extents.values()
    guard = rng.choice([None, None, *rng.sample(_CONDITIONS, 2)])

    def load():
        subscript = f"{rng.choice(_ONE_TO_ONE + _REPEATING)} + {rng.choice(['c', 'c', '0', f'c * {n}'])} + k * 2"
        if rng.random() < 0.7:
            return case.element(rng.choice("AB"), subscript, guard or "True")
        condition = rng.choice(_CONDITIONS)
        return f"T.if_then_else({condition}, {case.element(rng.choice('AB'), subscript, condition)}, T.{case.dtype}(1))"

    lanes = [f"x * {channels + rng.choice([0, 0, 0, 1, 17])} + {rng.choice(['c', f'{channels - 1} - c'])}"] * 3
    subscript = rng.choice([*lanes, f"c * {n} + x", f"c * 1500 + {rng.choice(_ONE_TO_ONE)}"])
    target = case.element("Y", subscript, guard or "True")
    lines = [f"{target} = {' + '.join([target] * (steps > 1 or rng.random() < 0.3) + [load(), load()])}"]
    lines[:0] = [f"if {guard}:"] * bool(guard)
    loops = [f"for x in T.vectorized({n}):", f"for c in T.unroll({channels}):"]
    rng.shuffle(loops)
    loops.insert(rng.choice([0, 0, 2]), f"for k in {rng.choice(['range', 'T.unroll'])}({steps}):")
    return case.build("\n".join("  " * depth + line for depth, line in enumerate(loops + lines)))


def _recurrence(rng):
    """Steps `k`, of which `u` are unrolled, in each of the rows `x`."""
    case = _Case(rng, x=rng.choice([1, 1, 3, 8, 13, 16]), k=rng.choice([1, 2, 3, 7]), u=rng.choice([1, 1, 2, 4]))
    rows, trips, unrolled = case.extents.values()
    steps, reach = trips * unrolled, rng.choice([0, 5])
    is_backward, layout = rng.random() < 0.4, rng.choice([f"x * {steps + reach} + ({{}})", f"x + ({{}}) * {rows}"])

    def at(distance):
        step = f"k * {unrolled} + u + {reach - distance}"
        return layout.format(f"{steps + reach - 1} - ({step})" if is_backward else step)

    def earlier():
        distance = rng.choice([0, 1, 1, 1, 2, 3, 5])
        condition = f"k * {unrolled} + u + {reach} >= {distance}"
        condition += rng.choice(["", "", "", " and k != 2", " and M[x] > 0", " and x < m"])
        return f"T.if_then_else({condition}, {case.element('Y', at(distance), condition)}, T.{case.dtype}(1))"

    def store(distance):
        value = f"T.max({earlier()}, {case.element('A', at(0))}) - T.min({earlier()}, T.{case.dtype}(9))"
        guard = rng.choice(["", "", "", "", "if k != 1: ", "if x < m: ", "if M[x] > 0: "])
        return f"{guard}{case.element('Y', at(distance))} = {value}"

    stores = [store(0), *[store(rng.choice([0, 1, 2]))] * (reach > 0 and rng.random() < 0.4)]
    rng.shuffle(stores)
    extent = rng.choice([str(trips), f"T.min({trips}, m - {rng.randrange(4)})"])
    loops = [f"for k in range({extent}):", f"for u in T.unroll({unrolled}):"]
    loops.insert(rng.randrange(3), f"for x in {rng.choice(['T.vectorized', 'T.vectorized', 'T.unroll'])}({rows}):")
    return case.build(
        "\n".join(["  " * depth + line for depth, line in enumerate(loops)] + ["      " + s for s in stores])
    )


def run_access_seed(seed):
    """The counts of one case, and its failure or None."""
    rng = random.Random(seed)
    make, unit = rng.choice([_strided, _strided, _recurrence]), rng.choice(_UNITS)
    func, arguments = make(rng)
    try:
        with vector_unit(unit) as target:
            assert_matches_interpreter(func, *arguments, kernel=lw.build(func, target))
    except Exception as error:
        return collections.Counter(), f"{type(error).__name__} in accesses for {unit}\n{error}\n{func.script()}"
    return collections.Counter({(make.__name__[1:], True): 1}), None
