"""Random index expressions, loop nests and accesses, and their values by plain enumeration."""

import itertools
import operator
import random

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import loopwright as lw
from loopwright.ir.analysis.iterations.sites import Loop, Site
from loopwright.ir.arith.index import Index, constant, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.expr import Binary, Cast, Const, Var
from loopwright.ir.stmt import For, Seq
from support.seeds import fuzz_seeds

SIZE = Var("n")
SIZES = range(5)
ENTRY = Ranges({SIZE: (constant(0), constant(2**31 - 1))})
_OPERATORS = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "min": min, "max": max},
    **{"//": lambda a, b: a // b if b else 0, "%": lambda a, b: a % b if b else 0},
}


class _Seeded(random.Random):
    """Prints as its seed, so that a failure can be repeated."""

    def __init__(self, seed):
        super().__init__(seed)
        self._seed = seed

    def __repr__(self):
        return f"random.Random({self._seed})"


def for_random_cases(examples):
    """Run a test with seeded `random.Random`s: `examples` of them, unless `make fuzz` asks for others."""
    seeds = fuzz_seeds(examples)
    quiet = settings(max_examples=len(seeds), deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    return lambda test: quiet(given(rng=st.integers(0, 2**48).map(lambda drawn: _Seeded(seeds.start + drawn)))(test))


def evaluate(expr, values):
    if isinstance(expr, Index):
        return evaluate(expr.tree(), values)
    if isinstance(expr, Binary):
        return _OPERATORS[expr.op](evaluate(expr.a, values), evaluate(expr.b, values))
    if isinstance(expr, Cast):
        return evaluate(expr.value, values)
    return expr.value if isinstance(expr, Const) else values[expr]


def _binary(op, a, b):
    return Binary(op, a, Const(b) if isinstance(b, int) else b, "int32")


def random_tree(rng, variables, depth=3):
    """Mostly what splits and fusions make, with negative and symbolic operands mixed in."""
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(variables) if rng.random() < 0.85 else Const(rng.randint(-4, 9))
    a, b = (random_tree(rng, variables, depth - 1) for _ in range(2))
    step = rng.choice([2, 2, 3, 4, 4, 6, 8, 12, 1, -2, -3, 0, SIZE, SIZE, _binary("+", SIZE, 1)])
    forms = [
        _binary("+", _binary("*", a, step), b),
        _binary("+", _binary("*", a, step), b),
        _binary("//", a, step),
        _binary("%", a, step),
        _binary("+", _binary("*", _binary("//", a, step), step), _binary("%", a, step)),
        _binary(rng.choice("+-"), a, b),
        _binary(rng.choice("+-"), a, rng.randint(1, 5)),
        _binary(rng.choice(list(_OPERATORS)), a, b),
    ]
    return rng.choice(forms)


def random_site(rng):
    """One to three loops, with some constraints. Bounds may be symbolic, negative, or follow an outer loop."""
    size, loops = to_index(SIZE), []
    for name in "ijk"[: rng.choice([1, 2, 2, 3, 3])]:
        odd = [size, size, size + 1, size - 1, size.ceildiv(2), size * 2, size * size, size.ceildiv(2) * 2]
        odd += [to_index(loop.var) + 1 for loop in loops]
        extent = rng.choice(odd) if rng.random() < 0.3 else constant(rng.choice([2, 2, 3, 3, 4, 4, 6, 8, 0]))
        start = constant(rng.choice([-2, 1, 3]) if rng.random() < 0.15 else 0)
        loops.append(Loop(For(var := Var(name), extent, Seq(())), var, start, extent))
    site = Site(ENTRY, tuple(loops))
    limits = [rng.choice([constant(rng.randint(0, 9)), size - 1]) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
    constraints = [(limit - rng.choice(random_point(rng, site))) * rng.choice([1, 1, 1, -1]) for limit in limits]
    if rng.random() < 0.15:
        gap = rng.choice(random_point(rng, site)) - to_index(rng.choice(site.variables))
        constraints += [gap, -gap]
    return Site(ENTRY, site.loops, tuple(constraints))


def random_point(rng, site):
    """Indices that the loops give through fusions and splits, some of them slightly off; or else arbitrary ones."""
    if rng.random() < 0.25:
        return [to_index(random_tree(rng, [*site.variables, SIZE], 2)) for _ in range(rng.randint(1, 2))]
    axes = [(to_index(loop.var), loop.extent) for loop in site.loops]
    for _ in range(rng.randint(0, 3)):
        rng.shuffle(axes)
        index, extent = axes.pop()
        if axes and rng.random() < 0.6:
            outer, count = axes.pop()
            step = extent + rng.choice([0, 0, 0, 0, -1, 1])
            axes.append((outer * step + index, count * step))
        elif rng.random() < 0.7:
            cut = rng.choice([constant(2), constant(3), constant(4), to_index(SIZE)])
            axes += [(index // cut, extent.ceildiv(cut)), (index % cut, cut)]
        else:
            axes.append(rng.choice([(extent - 1 - index, extent), (index + 1, extent), (index * 2, extent * 2)]))
    return [index for index, _ in axes[: -1 if len(axes) > 1 and rng.random() < 0.3 else None]]


def iterations(site):
    """The variables' values in each iteration that runs, at each size."""
    found = [{SIZE: size} for size in SIZES]
    for loop in site.loops:
        ranges = [(values, evaluate(loop.start, values), evaluate(loop.extent, values)) for values in found]
        found = [{**values, loop.var: at} for values, start, extent in ranges for at in range(start, start + extent)]
    trees = [constraint.tree() for constraint in site.constraints]
    return [values for values in found if all(evaluate(tree, values) >= 0 for tree in trees)]


def elements_by_iteration(site, indices, fixed):
    """For each size and iteration of the `fixed` loops: their values, and the elements that `indices` take there."""
    outer = Site(ENTRY, site.loops[: len(fixed)])
    groups = {tuple(values.values()): (values, []) for values in iterations(outer)}
    trees = [index.tree() for index in indices]
    for values in iterations(site):
        groups[tuple(values.values())[: len(fixed) + 1]][1].append(tuple(evaluate(tree, values) for tree in trees))
    return list(groups.values())


def random_accesses_program(rng):
    """Two or three statements that store to and load from one buffer, under shared loops and loops of their own."""

    def extent():
        return rng.choice([2, 3, 4, 4, 6, "n"])

    def subscript(names):
        a, b = rng.choice(names), rng.choice(names)
        forms = [a, a, a, f"{a} + 1", f"{a} + {b}", f"{a} // 2", f"{a} % 2", f"3 - {a}", "0"]
        return rng.choice([*forms, *(f"{a} * {step} + {b}" for step in (2, 3, 4, 4))])

    lines = [f"for i, j in T.grid({extent()}, {extent()}):"]
    usual = [subscript("ijk") for _ in range(rng.choice([1, 2]))]
    for is_store in itertools.islice(
        itertools.chain([True], iter(lambda: rng.random() < 0.3, None)), rng.randint(2, 3)
    ):
        element = ", ".join(index if rng.random() < 0.7 else subscript("ijk") for index in usual)
        tested = subscript("ijk")  # The parser would decide a condition on constants, and drop the access.
        condition = f"{'k' if tested == '0' else tested} {rng.choice(['<', '<', '>=', '!='])} {extent()}"
        lines += [f"    for k in range({rng.choice([1, 4, extent()])}):"]
        lines += [f"        if {condition if rng.random() < 0.3 else 'True'}:"]
        lines += [f"            B[{element}] = 1" if is_store else f"            A[0] = B[{element}]"]
    head = ["@T.prim_func", 'def main(A: T.Buffer(("n",), "int32")):', "    n = T.int32()"]
    head += [f'    B = T.alloc_buffer(({"99, " * len(usual)}), "int32")']
    return lw.parse("\n".join([*head, *(f"    {line}" for line in lines)]))
