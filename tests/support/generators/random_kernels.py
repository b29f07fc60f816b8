"""Random hand-written GPU programs. Their loops are bound with no regard for legality, so some must be refused."""

import collections
import itertools
import random

import numpy as np

import loopwright as lw
from support.gpu import GPU
from support.kernels import numbers, program

_EXTENTS = {"blockIdx.x": 2, "threadIdx.x": 4, "threadIdx.y": 3, "vthread.x": 2}
_SIDE = 4


class _Writer:
    """Y has a row for each block, and is otherwise indexed as the temporaries are."""

    def __init__(self, rng):
        self.rng, self.lines, self._names = rng, [], itertools.count()

    def emit(self, depth, text):
        self.lines.append("    " * depth + text)

    def nest(self, depth, loops, temporaries, budget):
        """`loops` has the variable and the axis of each loop around this place."""
        for _ in range(self.rng.choice([1, 2, 2, 3]) if budget else 1):
            kinds = [self.store] * 2 + ([self.loop] * 5 + [self.branch, self.allocate, self.repeat]) * bool(budget)
            self.rng.choice(kinds)(depth, loops, temporaries, budget - 1)

    def loop(self, depth, loops, temporaries, budget):
        var, axis = f"i{next(self._names)}", self.rng.choice(["threadIdx.x", None, None, *list(_EXTENTS)[1:]])
        extent = self.rng.choice(["2", "3", f"{self.rng.choice(loops)[0]} + 1"])
        head = f"range({extent})" if axis is None else f'T.thread_binding({_EXTENTS[axis]}, thread="{axis}")'
        self.emit(depth, f"for {var} in {head}:")
        self.nest(depth + 1, [*loops, (var, axis)], temporaries, budget)

    def branch(self, depth, loops, temporaries, budget):
        subject = self.load(loops, temporaries) if self.rng.random() < 0.4 else self.rng.choice(loops)[0]
        self.emit(depth, f"if {subject} {self.rng.choice(['<', '==', '!='])} {self.rng.choice([1, 2])}:")
        self.nest(depth + 1, loops, temporaries, budget)
        if self.rng.random() < 0.3:
            self.emit(depth, "else:")
            self.nest(depth + 1, loops, temporaries, budget)

    def repeat(self, depth, loops, temporaries, budget):
        left = f"left{next(self._names)}"
        self.emit(
            depth, f"{left} = {self.rng.choice(['2', self.rng.choice(loops)[0], self.load(loops, temporaries)])} % 3"
        )
        self.emit(depth, f"while {left}:")
        self.emit(depth + 1, f"{left} -= 1")
        self.nest(depth + 1, loops, temporaries, budget)

    def allocate(self, depth, loops, temporaries, budget):
        """A temporary that is first filled from X, by some of the threads together."""
        name, scope = f"S{next(self._names)}", self.rng.choice(["shared", "shared", "local"])
        self.emit(depth, f'with T.sblock("{name}"):')
        self.emit(depth + 1, f'{name} = T.alloc_buffer({(_SIDE,) * 3}, "int32", scope="{scope}")')
        if self.rng.random() < 0.7:
            self.emit(depth + 1, f'for f in T.thread_binding({_SIDE}, thread="threadIdx.x"):')
            self.emit(depth + 2, f"for g, h in T.grid({_SIDE}, {_SIDE}):")
            self.emit(depth + 3, f"{name}[f, g, h] = X[h, g, f] + {self.rng.choice([*loops[:2], ('1',)])[0]}")
        self.nest(depth + 1, loops, [*temporaries, name], budget + 1 if budget < 2 else budget)

    def element(self, name, loops, is_own):
        """With `is_own`, each bound loop mostly has an axis of its own, as the stores of a legal program do."""
        indices = []
        for axis in list(_EXTENTS)[1:]:
            bound = [var for var, other in loops if other == axis]
            if bound and self.rng.random() < (0.95 if is_own else 0.6):
                indices.append(bound[-1])
            else:
                indices.append(f"({self.rng.choice([*loops, ('0',)])[0]} + {self.rng.randrange(2)}) % {_SIDE}")
        return f"{name}[{', '.join(['b'] * (name == 'Y') + indices)}]"

    def load(self, loops, temporaries, written=None):
        names = [name for name in ("X", "Y", *temporaries, *temporaries) if name != written]
        return self.element(self.rng.choice(names), loops, False)

    def store(self, depth, loops, temporaries, budget):
        name = self.rng.choice(["Y", "Y", *temporaries])
        target = self.element(name, loops, True)
        self.emit(
            depth, f"{target} = {self.rng.choice([target + ' * 3', '1'])} + {self.load(loops, temporaries, name)}"
        )


def random_kernel(rng):
    writer = _Writer(rng)
    writer.emit(0, 'for b in T.thread_binding(2, thread="blockIdx.x"):')
    writer.allocate(1, [("b", "blockIdx.x")], [], 3)
    parameters = [f"X: {(_SIDE,) * 3}, 'int32'", f"Y: {(2, *(_SIDE,) * 3)}, 'int32'"]
    return program(parameters, "\n".join(writer.lines), sizes="")


def run_kernel_seed(seed):
    """The counts of one case, and its failure or None. Only a BuildError may keep it from the interpreter's result."""
    func = random_kernel(random.Random(seed))
    x, got, expected = numbers((_SIDE,) * 3, "int32"), *(numbers((2, *(_SIDE,) * 3), "int32", 1) for _ in range(2))
    try:
        lw.build(func, GPU)(x, got)
    except lw.BuildError:
        return collections.Counter({("hand-written kernel", False): 1}), None
    except Exception as error:
        return collections.Counter(), f"{type(error).__name__} in a hand-written kernel\n{error}\n{func.script()}"
    lw.interpret(func, x, expected)
    failure = None if np.array_equal(got, expected) else f"a hand-written kernel is wrong\n{func.script()}"
    return collections.Counter({("hand-written kernel", True): 1}), failure
