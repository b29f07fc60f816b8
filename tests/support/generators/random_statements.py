"""Random programs with while loops, scalars that change, steps, jumps and tuple assignments.

One kind has no blocks, and Python runs its text to check the parser. The other puts such statements in and around the
stages of `random_programs`, to check the steps.
"""

import random
import textwrap
import warnings

import numpy as np

import loopwright as lw
from support.generators.random_programs import Array, Extent, Program, _Generator
from support.generators.random_schedules import Case, results_of
from support.gpu import GPU
from support.numba_nests import run_in_python

_COLUMNS = 7


class _PlainWriter:
    """Every value stays below 97 * 97, so none wraps. `known` names have a value on every path to a place."""

    def __init__(self, rng):
        self.rng, self.lines, self.rows = rng, [], rng.choice([1, 3, 5, 9, 19])
        self._loops = 0

    def emit(self, depth, text):
        self.lines.append("    " * depth + text)

    def element(self, array, known):
        own_row = "r" in known and self.rng.random() < (0.99 if array != "A" else 0.7)
        row = "r" if own_row else f"({self.atom(known)}) % {self.rows}"
        return f"{array}[{row}, ({self.atom(known)}) % {_COLUMNS}]"

    def atom(self, known):
        return self.rng.choice([*sorted(known), *sorted(known), str(self.rng.randint(0, 5))])

    def value(self, known):
        a, b = (
            self.element(self.rng.choice("AAAB"), known) if self.rng.random() < 0.4 else self.atom(known) for _ in "ab"
        )
        forms = ["{0}", "({0} + {1}) % 97", "({0} * {1} + 1) % 97", "abs({0} - {1}) % 97", "min({0}, {1})", "{0} // 2"]
        return self.rng.choice(forms).format(a, b)

    def test(self, known):
        forms = ["{0} < {1}", "({0}) % 2", "({0}) % 3 != 1", "{0} > 1 and not ({1}) % 2", "{0} == {1} or {0} > 3"]
        return self.rng.choice(forms).format(self.value(known), self.value(known))

    def suite(self, depth, known, budget, in_loop):
        """Gives the names that are known at its end."""
        for _ in range(self.rng.randint(1, 3)):
            kinds = [self.assign] * 3 + [self.store] * 2 + [self.jump] * in_loop
            kinds += [self.branch, self.branch, self.counted, self.counted, self.repeated] * (budget > 0)
            known = self.rng.choice(kinds)(depth, known, budget - 1, in_loop)
        return known

    def assign(self, depth, known, budget, in_loop):
        a, b = self.rng.sample("xyzw", 2)
        first, second, place = self.value(known), self.value(known), self.element("B", known)
        forms = [f"{a} = {first}"] * 3 + [f"{a}, {b} = {first}, {second}", f"{a} = {b} = {first}"]
        forms += [f"{a}, {place} = {place}, {second}"]
        forms += [f"{a} ^= {first} & 63", f"{a} = max({a}, {first})", f"{a} //= 2"] * (a in known)
        self.emit(depth, text := self.rng.choice(forms))
        return known | {a} | ({b} if text.startswith((f"{a}, {b} =", f"{a} = {b} =")) else set())

    def store(self, depth, known, budget, in_loop):
        place = self.element("B", known)
        self.emit(depth, f"{place} = {self.rng.choice([f'({place} * 3 + {{}}) % 97', '{}']).format(self.value(known))}")
        return known

    def jump(self, depth, known, budget, in_loop):
        self.emit(depth, f"if {self.test(known)}:")
        if self.rng.random() < 0.4:
            self.suite(depth + 1, known, 0, in_loop)
        self.emit(depth + 1, self.rng.choice(["break", "continue"]))
        return known

    def branch(self, depth, known, budget, in_loop):
        self.emit(depth, f"if {self.test(known)}:")
        then = self.suite(depth + 1, known, budget, in_loop)
        if self.rng.random() < 0.4:
            return known
        self.emit(depth, "else:")
        return then & self.suite(depth + 1, known, budget, in_loop)

    def counted(self, depth, known, budget, in_loop):
        rng, self._loops = self.rng, self._loops + 1
        var = f"i{self._loops}"
        low, high = (rng.choice([str(rng.randint(-2, 2) + end), f"({self.value(known)}) % 5"]) for end in (0, 4))
        step = rng.choice(["1", "2", "3", f"({self.atom(known)}) % 2 + 1"])
        sure = ["range(3)", "range(9, 0, -4)", "reversed(range(1, 8, 3))"]
        others = [f"range({low}, {high})", f"range({low}, {high}, {step})", f"range({high}, {low}, -({step}))"]
        others += [f"reversed(range({low}, {high}, {step}))", f"T.serial({low}, {high}, step={step})"]
        self.emit(depth, f"for {var} in {(over := rng.choice(sure + others))}:")
        self.suite(depth + 1, known | {var}, budget, True)
        self.orelse(depth, known, in_loop)
        return known | ({var} if over in sure and rng.random() < 0.4 else set())

    def repeated(self, depth, known, budget, in_loop):
        """A counter of its own makes it end."""
        self._loops += 1
        left, is_endless = f"left{self._loops}", self.rng.random() < 0.3
        self.emit(depth, f"{left} = ({self.value(known)}) % 5")
        test = self.rng.choice([left, f"{left} > 0", f"{left} > 0 and ({self.test(known)})"])
        self.emit(depth, f"while {'True' if is_endless else test}:")
        self.emit(depth + 1, f"{left} -= 1")
        known = self.assign(depth + 1, known | {left}, 0, True) if is_endless else known | {left}
        if is_endless:
            self.emit(depth + 1, f"if {left} < 0:\n{'    ' * (depth + 2)}break")
        self.suite(depth + 1, known, budget, True)
        self.orelse(depth, known, in_loop and not is_endless)
        return known

    def orelse(self, depth, known, in_loop):
        if self.rng.random() < 0.2:
            self.emit(depth, "else:")
            self.suite(depth + 1, known, 0, in_loop)

    def program(self):
        known = set()
        for _ in range(self.rng.choice([1, 1, 2])):
            if self.rng.random() < 0.25:
                known = self.suite(1, known, 2, False)
            self.emit(1, f"for r in range({self.rows}):")
            inside = self.suite(2, self.assign(2, known | {"r"}, 0, False), 3, False)
            self.emit(2, f"C[r] = {' + '.join(sorted(inside))}")
        shapes = {"A": [self.rows, _COLUMNS], "B": [self.rows, _COLUMNS], "C": [self.rows]}
        dtype = self.rng.choice(["int32", "int64"])
        signature = ", ".join(f'{name}: T.Buffer({tuple(shape)}, "{dtype}")' for name, shape in shapes.items())
        arrays = [Array(name, list(map(Extent, shape))) for name, shape in shapes.items()]
        return Program("\n".join([f"@T.prim_func\ndef main({signature}):", *self.lines]), arrays, [], dtype)


class _StageWriter(_Generator):
    """Stages are repeated, which may make floats too large to be exact."""

    def emit(self, name, axes, body, init=()):
        if not any(line.startswith("with") for line in body) and self.rng.random() < 0.3:
            count = self.rng.choice(["1", "2", f"{self.rng.choice(axes).position} % 3" if axes else "0"])
            head = self.rng.choice(
                [[f"left = {count}", "while left > 0:", "    left -= 1"], ["for t in range(5, 0, -3):"]]
            )
            body = [*head, *(f"    {line}" for line in body), *["    break"] * (self.rng.random() < 0.3)]
        super().emit(name, axes, body, init)
        self.needs_integers = True

    def _repeat_between_loops(self, at):
        loops, shared, block = self.nests[at]
        if at + 1 == len(self.nests) or not self.nests[at + 1][1]:
            kept = self.rng.randint(shared, len(loops))
            inner = ["    " * depth + loop for depth, loop in enumerate(loops[kept:], 1)]
            inner += ["    " * (len(inner) + 1) + line for line in block]
            self.nests[at] = (loops[:kept], shared, ["turns = 2", "while turns:", *inner, "    turns -= 1"])

    def text(self, parameters, symbols):
        """A while loop goes around some stages in a row, or between the loops of one."""
        starts = [at for at, (_, shared, _) in enumerate(self.nests) if not shared]
        if (way := self.rng.random()) < 0.3:
            self._repeat_between_loops(self.rng.randrange(len(self.nests)))
        elif way < 0.8:
            first = self.rng.choice(starts)
            last = self.rng.choice([*(at for at in starts if at > first), len(self.nests)])
            lines = []
            for loops, shared, block in self.nests[first:last]:
                lines += ["    " * depth + loop for depth, loop in enumerate(loops)][shared:]
                lines += ["    " * len(loops) + line for line in block]
            head = [f"turns = {self.rng.choice([0, 1, 2, 2, 3])}", "while turns > 0:", "    turns -= 1"]
            self.nests[first:last] = [([], 0, [*head, *textwrap.indent("\n".join(lines), "    ").split("\n")])]
        return super().text(parameters, symbols)


def random_plain_program(rng):
    return _PlainWriter(rng).program()


def random_repeated_stages(rng):
    return _StageWriter(rng).program()


def _check_plain(case):
    """The interpreter agrees with Python, and with the rows in lanes, among threads and on a GPU, where that builds."""
    text, (given,), (expected,) = case.program.text, case.inputs, case.expected
    assert all(map(np.array_equal, run_in_python(text, given), expected)), "Python disagrees"
    builds = {
        "rows in lanes": lambda: lw.build(lw.parse(text.replace("r in range", "r in T.vectorized"))),
        "rows among threads": lambda: lw.build(lw.parse(text.replace("r in range", "r in T.parallel"))),
        "rows on a GPU": lambda: lw.build(lw.auto_schedule(case.func, GPU), GPU),
    }
    for name, build in builds.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                kernel = build()
        except lw.BuildError:
            case.counts[name, False] += 1
        else:
            case.counts[name, not kernel.notes] += 1
            assert all(map(np.array_equal, results_of(kernel, given), expected)), f"wrong with the {name}"


def run_statement_seed(seed):
    """The counts of one case, and its failure or None."""
    rng, is_plain = random.Random(seed), seed % 2 == 0
    case = Case(rng, random_plain_program if is_plain else random_repeated_stages)
    try:
        if is_plain:
            _check_plain(case)
    except Exception as error:
        return case.counts, f"{type(error).__name__}: {error}\n\n{case.program.text}"
    if rng.random() < (0.9 if is_plain else 0.5):
        case.sch.make_blocks("root")
    try:
        case.run()
    except AssertionError as failure:
        return case.counts, str(failure)
    return case.counts, None
