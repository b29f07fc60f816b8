"""Random hand-written loop nests, which reach corners of the compiler that schedules of tidy programs do not."""

import random

from support.compiled import program

SIZE = 40


class NestWriter:
    """Subscripts are mostly inside by construction, and otherwise guarded. Integers make every result exact."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.dtype = self.random.choice(["int32", "int32", "int32", "int64", "int8", "uint16"])
        self.extents = {}
        self.lets = []
        self.count = 0

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def variable(self):
        names = list(self.extents)
        return self.random.choice(names + names[-1:] * 2) if names else "0"

    def index(self):
        a, b, pick = self.variable(), self.variable(), self.random
        near, far = self.extents.get(a, 1), self.extents.get(b, 1)
        forms = [a] * 6 + [str(pick.randrange(3)), f"{SIZE - 1} - {a}", f"{a} // 2", f"({a} * 7 + {b}) % {SIZE}"]
        forms += [f"T.min({a} + {b}, {SIZE - 1})", f"({a} - 3) % 8", f"({a} + {b}) // 3"]
        forms += [f"{a} + {pick.randrange(3)}"] * 3 * (near + 2 <= SIZE) + [f"{a} * 2"] * (near * 2 <= SIZE)
        forms += [f"{a} * {far} + {b}"] * 4 * (near * far <= SIZE) + [f"{a} + {b}"] * 2 * (near + far <= SIZE)
        return pick.choice([*forms, f'T.Cast("int32", A[1, {a}]) % {SIZE}'])

    def element(self, names):
        name = self.random.choice(names)
        return f"{name}[{self.index()}]" if name == "t" else f"{name}[{self.index()}, {self.index()}]"

    def condition(self, depth):
        a, b, pick = self.variable(), self.variable(), self.random
        forms = [f"{a} * {self.extents.get(b, 1)} + {b} < {pick.choice(['n', pick.randrange(60)])}"] * 3
        forms += [f"{a} >= {pick.randrange(6)}", f"{a} == 0", f"{a} % 3 != 1", f"{b} <= {a}", f"{a} < n"]
        forms += [f"{self.element('AC')} > 0"] * 2
        first = pick.choice(forms)
        if depth and pick.random() < 0.25:
            return f"({first} {pick.choice(['and', 'and', 'or'])} {self.condition(depth - 1)})"
        return first

    def value(self, depth=2):
        pick, roll = self.random, self.random.random()
        if depth == 0 or roll < 0.35:
            return pick.choice([self.element("AAAABCt")] * 5 + [f'T.Cast("{self.dtype}", {self.index()})', *self.lets])
        if roll < 0.45:
            at, zero = f"{self.variable()} + {self.variable()} - 2", f"T.{self.dtype}(0)"
            return f"T.if_then_else(0 <= {at} and {at} < {SIZE}, A[{pick.choice([0, SIZE - 1])}, {at}], {zero})"
        a, b = self.value(depth - 1), self.value(depth - 1)
        if roll < 0.55:
            return f"T.{pick.choice(['Select', 'if_then_else'])}({self.condition(1)}, {a}, {b})"
        return pick.choice([f"({a} + {b})", f"({a} * {b})", f"({a} - {b})", f"T.max({a}, {b})", f"({a} // {b})"])

    def statement(self, depth, budget):
        pick, roll = self.random, self.random.random()
        if depth and budget > 1 and roll < 0.6:
            return self.loop(depth, budget)
        if depth and roll < 0.7:
            return self.statement(depth - 1, budget) + self.statement(depth - 1, budget)
        if depth and roll < 0.82:
            lines = [f"if {self.condition(1)}:", *indented(self.statement(depth - 1, budget))]
            return lines + (["else:", *indented(self.statement(0, budget))] if pick.random() < 0.25 else [])
        if depth and roll < 0.86:
            line = f"{(name := self.fresh('x'))}: T.let[T.{self.dtype}] = {self.value()}"
            self.lets.append(name)
            body = self.statement(depth - 1, budget)
            self.lets.pop()
            return [line, *body]
        target = self.element("BBCt")
        return [pick.choice([f"{target} = {self.value()}", f"{target} = {target} + {self.value(1)}"])]

    def loop(self, depth, budget):
        pick, name = self.random, self.fresh("i")
        most = min(pick.choice([2, 3, 4, 4, 5, 8, 8, 13, 16, 32, 37, SIZE]), budget)
        bounds = pick.choice([f"{most}"] * 6 + [f"T.min(n, {most})", f"1, {most}", f"T.min({self.variable()}, {most})"])
        kind = pick.choice(["serial"] * 5 + ["vectorized"] * 3 + ["parallel"] + ["unroll"] * 2 * (most <= 8))
        pragma = ', annotations={"pragma_auto_unroll_max_step": 64}' * (pick.random() < 0.15)
        self.extents[name] = most
        body = self.statement(depth - 1, budget // most)
        del self.extents[name]
        return [f"for {name} in T.{kind}({bounds}{pragma}):", *indented(body)]


def indented(lines):
    return [f"    {line}" for line in lines]


def random_nest(seed):
    """A function of the SIZE x SIZE arrays A, B and C, and an int32 n."""
    writer = NestWriter(seed)
    arrays = ", ".join(f'{name}: T.Buffer(({SIZE}, {SIZE}), "{writer.dtype}")' for name in "ABC")
    lines = [f't = T.alloc_buffer(({SIZE},), "{writer.dtype}")', *writer.loop(5, 1500)]
    return program(f"{arrays}, n: T.int32", "\n".join(lines))
