"""Random small programs whose accesses are all in bounds, and whose results are exact in any order of summation."""

import dataclasses
import itertools
import math
import textwrap

import numpy as np

from support.generators.random_functions import perhaps_in_function

CONSTANT_SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4, 5, 5, 6, 6, 7, 7, 8, 8, 9, 12, 16, 17, 19, 24, 35]
SYMBOLIC_VALUES = [0, 1, 2, 3, 4, 5, 7, 8, 9, 11, 17]
MAX_POINTS = 1200
LARGEST_INPUT = 4


@dataclasses.dataclass(frozen=True)
class Extent:
    """`size + offset`, where `size` is a number or the name of a symbolic one."""

    size: int | str
    offset: int = 0

    @property
    def least(self):
        return self.offset + (0 if isinstance(self.size, str) else self.size)

    @property
    def most(self):
        return self.offset + (max(SYMBOLIC_VALUES) if isinstance(self.size, str) else self.size)

    def __add__(self, more):
        return Extent(self.size, self.offset + more)

    def __str__(self):
        if isinstance(self.size, int):
            return str(self.least)
        return f"({self.size} {'+' if self.offset > 0 else '-'} {abs(self.offset)})" if self.offset else self.size


@dataclasses.dataclass(eq=False)
class Array:
    """`bound` is at least the magnitude of any element."""

    name: str
    shape: list[Extent]
    bound: float = LARGEST_INPUT
    is_parameter: bool = True
    is_index: bool = False


@dataclasses.dataclass
class Axis:
    """A block iterator, which runs over range(start, start + extent)."""

    name: str
    extent: Extent
    kind: str = "spatial"
    start: int = 0

    @property
    def position(self):
        return f"(v{self.name} - {self.start})" if self.start else f"v{self.name}"


@dataclasses.dataclass
class Program:
    text: str
    parameters: list[Array]
    symbols: list[str]
    dtype: str

    def arguments(self, rng, is_tiny=False):
        sizes = {name: rng.choice([0, 0, 1, 2] if is_tiny else SYMBOLIC_VALUES) for name in self.symbols}
        data = np.random.default_rng(rng.randrange(1 << 16))
        shapes = [[sizes.get(e.size, e.size) + e.offset for e in array.shape] for array in self.parameters]
        return [
            np.array(data.integers(-LARGEST_INPUT, LARGEST_INPUT + 1, shape), "int32" if array.is_index else self.dtype)
            for array, shape in zip(self.parameters, shapes, strict=True)
        ]


class _Generator:
    def __init__(self, rng):
        self.rng = rng
        self.arrays = []
        self.written = []
        self.nests = []
        self.needs_integers = False
        # A tame program seldom has an oddity, so that long sequences of steps are accepted on it.
        self.is_tame = rng.random() < 0.4
        self.sizes = [name if self.chance(0.15) else rng.choice(CONSTANT_SIZES) for name in "nmp"]

    def chance(self, probability):
        return self.rng.random() > 1 - (probability / 4 if self.is_tame and probability < 0.15 else probability)

    def new_array(self, shape, **options):
        self.arrays.append(
            array := Array(
                f"{'ABCDEFGHJKLMNOPQRSUVWXYZ'[len(self.arrays) % 24]}{len(self.arrays) // 24 or ''}",
                list(shape),
                **options,
            )
        )
        return array

    def new_output(self, shape, **options):
        self.written.append(array := self.new_array(shape, is_parameter=self.chance(0.15), **options))
        return array

    def random_extent(self):
        return Extent(self.rng.choice(self.sizes), self.rng.choice([0, 0, 0, 1, 2]))

    def source(self):
        """The array that the next stage's domain follows: usually the last result."""
        candidates = [array for array in self.written if not array.is_index]
        if candidates and not self.chance(0.1):
            return self.rng.choice(candidates) if self.chance(0.25) else candidates[-1]
        shape = [self.random_extent() for _ in range(self.rng.choice([2, 2, 2, 1, 1, 3]))]
        while math.prod(extent.most for extent in shape) > MAX_POINTS // 2:
            shape.pop()
        return self.new_array(shape)

    def axes_over(self, array, kinds):
        axes = []
        for name, extent, kind in zip("ijlqrs", array.shape, kinds, strict=False):
            trim = self.rng.choice([1, 2]) if self.chance(0.3) else 0
            start = self.rng.choice([1, 2, -3]) if self.chance(0.07) else 0
            axes.append(Axis(name, extent + -trim if extent.least >= trim else extent, kind, start))
        return axes

    def wild_index(self, axes):
        a, b = (self.rng.choice(axes).position if axes else "1" for _ in range(2))
        forms = [f"{a} - 1", f"{a} + 1", f"{a} + {b}", f"{a} * 2", f"{a} // 2", f"({a} - 3) // 2", f"{a} - {b}"]
        forms += [f"3 - {a}", f"{a} * {b}", f"{a} % 3", f"{a} * 3 + {b}", f"T.min({a}, 2)"]
        forms.append(f'T.Cast("int32", T.floor(T.Cast("float32", {a}) * 0.5))')
        if axes and self.chance(0.15):
            axis = self.rng.choice(axes)
            return f"{self.new_array([axis.extent], is_index=True).name}[{axis.position}]"
        return self.rng.choice(forms)

    def index_within(self, extent, preferred, axes, guards):
        """A subscript for an axis of this extent. It may need conditions, which are added to `guards`."""
        fitting = [axis for axis in axes if axis.extent.size == extent.size and axis.extent.offset <= extent.offset]
        if fitting and not self.chance(0.12):
            axis = preferred if preferred in fitting and not self.chance(0.1) else self.rng.choice(fitting)
            if self.chance(0.06):
                return f"{extent + -1} - {axis.position}"
            shift = self.rng.randint(0, extent.offset - axis.extent.offset)
            return axis.position + (f" + {shift}" if shift else "")
        index = self.wild_index(axes)
        if extent.least > 0 and self.chance(0.5):
            return self.rng.choice([f"({index}) % {extent}", f"T.max(T.min({index}, {extent + -1}), 0)", "0"])
        guards.append(f"0 <= {index} and {index} < {extent}")
        return index

    def load(self, array, axes):
        guards = []
        pairs = itertools.zip_longest(array.shape, axes[: len(array.shape)])
        element = f"{array.name}[{', '.join(self.index_within(*pair, axes, guards) for pair in pairs) or '()'}]"
        return f"T.if_then_else({' and '.join(guards)}, {element}, {self.rng.randint(0, 1)})" if guards else element

    def value(self, source, axes):
        """An expression over `axes` that reads `source`, and a bound on it."""
        text, bound = self.load(source, axes), source.bound + 1
        for _ in range(self.rng.choice([0, 0, 1, 1, 2])):
            others = [array for array in self.written if not array.is_index]
            other, own = (self.rng.choice(others) if others and self.chance(0.3) else source), axes
            if axes and self.chance(0.3):
                own = self.rng.sample(axes, self.rng.randint(1, min(len(axes), 2)))
                other = self.new_array([axis.extent for axis in own])
            term, size = self.load(other, own), other.bound + 1
            if axes and self.chance(0.1):
                term, size = f'T.Cast("DTYPE", {self.rng.choice(axes).position} % 5)', 5
            form = self.rng.choice(["{} + {}", "{} + {}", "({}) * {}", "({}) * 2 - {}", "T.max({}, {})"])
            text, bound = form.format(text, term), bound * size if form == "({}) * {}" else bound * 2 + size
        return perhaps_in_function(text, bound)

    def element(self, array, axes):
        return f"{array.name}[{', '.join(axis.position for axis in axes) or '()'}]"

    def map_stage(self):
        source = self.source()
        axes = self.axes_over(source, itertools.repeat("spatial"))
        if len(axes) < 2 and math.prod(axis.extent.most for axis in axes) < 20 and self.chance(0.6):
            axes.append(Axis("w", self.random_extent()))
        value, bound = self.value(source, axes)
        order = self.rng.sample(axes, len(axes)) if self.chance(0.2) else axes
        target = self.new_output([axis.extent for axis in order], bound=2 * bound + LARGEST_INPUT)
        own = self.element(target, order)
        self.emit(target.name, order, self.odd_body(own, value, axes) if self.chance(0.14) else [f"{own} = {value}"])

    def reshape_stage(self):
        """The elements of an array in row-major order, or the first of them, in another shape."""
        source = self.source()
        sizes = [extent.least for extent in source.shape]
        if not sizes or min(sizes) < 1 or any(isinstance(extent.size, str) for extent in source.shape):
            return self.map_stage()
        columns = self.rng.choice([n for n in (1, 2, 3, 4, 6) if n <= math.prod(sizes)])
        axes = [Axis("i", Extent(math.prod(sizes) // columns)), Axis("j", Extent(columns))]
        digits = [f"(vi * {columns} + vj) // {math.prod(sizes[n + 1 :])} % {size}" for n, size in enumerate(sizes)]
        target = self.new_output([axis.extent for axis in axes], bound=source.bound + 1)
        return self.emit(target.name, axes, [f"{self.element(target, axes)} = {source.name}[{', '.join(digits)}] + 1"])

    def odd_body(self, own, value, axes):
        """Another way to write an element: in branches, in several statements, or through an inner loop or block."""
        test = self.rng.choice([f"{value} > 0", f"{self.wild_index(axes)} < 2"])
        private = ["own = T.alloc_buffer((2,), 'DTYPE')", "for z in range(3):", f"    own[z % 2] += {value}"]
        return self.rng.choice(
            [
                [f"if {test}:", f"    {own} = {value}", "else:", f"    {own} = 3"],
                [f"if {test}:", f"    {own} = {value}"],
                [f"x = {value}", f"{own} = T.Select(x > 1, x, -x)"],
                [f"{own} = {value}", f"{own} = -{own}"],
                ["for z in range(2):", f"    {own} = {value} - {own}"],
                ['with T.sblock("inner"):', *_indented([*private, f"{own} = own[0] - own[1]"])],
            ]
        )

    def reduction_axes(self, source):
        kinds = [self.rng.choice(["spatial", "spatial", "reduce"]) for _ in source.shape]
        axes = self.axes_over(source, kinds)
        points = math.prod(max(axis.extent.most, 1) for axis in axes)
        if "reduce" not in kinds or self.chance(0.2):
            extent = self.random_extent()
            axes.append(Axis("k", extent if points * extent.most <= MAX_POINTS else Extent(2), "reduce"))
        return axes, [axis for axis in axes if axis.kind == "spatial"], [axis for axis in axes if axis.kind == "reduce"]

    def reduce_stage(self):
        source = self.source()
        axes, kept, folded = self.reduction_axes(source)
        value, bound = self.value(source, axes)
        count = math.prod(max(axis.extent.most, 1) for axis in folded)
        target = self.new_output([axis.extent for axis in kept], bound=bound * count + 200)
        own = self.element(target, kept)
        any_order = ["{0} + ({1})"] * 5 + ["({1}) + {0}", "{0} - ({1})", "T.max({0}, {1})", "T.min({1}, {0})"]
        on_integers = ["{0} * (({1}) | 1)", "{0} ^ ({1})", "{0} | ({1})", "{0} & ({1})", "{0} * 3 + ({1})"]
        in_order = ["({1}) - {0}", "T.max({0}, {1}) - 1", "({1})"]
        form = self.rng.choice(any_order if self.is_tame else [*any_order, *on_integers, *in_order])
        self.needs_integers |= form in on_integers
        init = [f"{own} = {self.rng.choice([0, 0, 0, 1, -100, 7])}"]
        if self.chance(0.08):
            init = [f"{own} = {self.load(self.new_array(target.shape), kept)}"]
        order = kept + folded if not self.chance(0.2) else self.rng.sample(axes, len(axes))
        self.emit(target.name, order, [f"{own} = {form.format(own, value)}"], [] if self.chance(0.08) else init)

    def argmax_stage(self):
        source = self.source()
        axes, kept, folded = self.reduction_axes(source)
        value, bound = self.value(source, axes)
        where = self.new_output([axis.extent for axis in kept], is_index=True)
        best = self.new_output(where.shape, bound=bound + 100)
        where.is_parameter = True
        index, top, k = self.element(where, kept), self.element(best, kept), f"v{folded[-1].name}"
        tests = [f"{top} > {value} or {top} == {value} and {index} < {k}", f"{top} >= {value}", f"{top} > {value}"]
        test = self.rng.choice([tests[0], *tests])
        body = [f"x = T.Select({test}, {index}, {k})", f"y = T.Select({top} > {value}, {top}, {value})"]
        self.emit(best.name, kept + folded, [*body, f"{index} = x", f"{top} = y"], [f"{index} = -1", f"{top} = -100"])

    def update_stage(self):
        """Write to an array that exists already: in place, from its neighbours, or from another array."""
        target = self.source()
        if self.chance(0.3):
            target = self.rng.choice([array for array in self.arrays if not array.is_index])
        axes, guards = self.axes_over(target, itertools.repeat("spatial")), []
        value, bound = self.value(self.source() if self.chance(0.35) else target, axes)
        indices = [self.index_within(*pair, axes, guards) for pair in zip(target.shape, axes, strict=True)]
        own = f"{target.name}[{', '.join(indices) or '()'}]"
        is_recurrent = value.count(f"{target.name}[") > 0
        store = f"{own} = {own} + {value}" if self.chance(0.3) else f"{own} = {value}"
        count = math.prod(axis.extent.most for axis in axes)
        target.bound = math.inf if is_recurrent and bound > target.bound + 1 else (target.bound + bound) * (count + 1)
        if is_recurrent and store.count(f"{target.name}[") > 2:
            target.bound = math.inf
        self.written.append(target)
        if self.chance(0.1):
            axes.insert(0, Axis("t", Extent(2), self.rng.choice(["spatial", "reduce", "scan"])))
        self.emit(
            f"{target.name}_again{len(self.nests)}",
            axes,
            [f"if {' and '.join(guards)}:", f"    {store}"] if guards else [store],
        )

    def emit(self, name, axes, body, init=()):
        loops, lines = [], []
        for axis in axes:
            stop, kind = str(axis.extent + axis.start), axis.kind
            # An output axis that is called a reduce axis would, when empty, run the init out of bounds.
            if self.chance(0.03) and (not init or axis.extent.least > 0):
                kind = self.rng.choice(["spatial", "reduce", "opaque"])
            lines.append(f"v{axis.name} = T.axis.{kind}(({axis.start}, {stop}), {axis.name})")
            if loops and axis.start == 0 and self.chance(0.03):
                stop = f"T.min({axes[0].name} + 1, {stop})"
            loops.append(f"for {axis.name} in range({axis.start}, {stop}):")
        if len(axes) > 1 and axes[0].start == axes[1].start == 0 and self.chance(0.05) and "min" not in "".join(loops):
            a, b = axes[:2]
            if min(a.extent.least, b.extent.least) > 0:
                loops[:2] = [f"for {a.name} in range({a.extent} * {b.extent}):"]
                lines[0] = lines[0].replace(f", {a.name})", f", {a.name} // {b.extent})")
                lines[1] = lines[1].replace(f", {b.name})", f", {a.name} % {b.extent})")
        elif axes and self.chance(0.12):
            a, b = self.rng.choice(axes).name, self.rng.choice(axes).name
            tests = [f"{a} < 3", f"{a} + {b} < 5", f"{a} % 2 == 0", f"{a} >= 1", f"{a} <= {b}"]
            lines.append(f"T.where({self.rng.choice(tests)})")
        if self.chance(0.03):
            lines.append("T.reads()")
        if axes and self.chance(0.05):
            body = [f"if {self.rng.choice(axes).position} != 1:", *_indented(body)]
        lines += [*(["with T.init():", *_indented(init)] if init else []), *body]
        shared = 0
        if self.nests and self.chance(0.15):
            shared = len(
                list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(loops, self.nests[-1][0], strict=False)))
            )
            shared = self.rng.randint(min(shared, 1), shared)
            # Stages that share loops may feed each other in turns.
            self.needs_integers |= shared > 0 and "_again" in name
        self.nests.append((loops, shared, [f'with T.sblock("{name}"):', *_indented(lines)]))

    def program(self):
        stages = [self.map_stage] * 5 + [self.reduce_stage] * 4 + [self.update_stage] * 2 + [self.argmax_stage]
        stages.append(self.reshape_stage)
        for _ in range(self.rng.choice([1, 2, 2, 2, 3, 3, 4])):
            self.rng.choice(stages)()
        self.written[-1].is_parameter = True
        dtype = self.rng.choice(
            ["int32", "int32", "float32", "float32", "float32", "float64", "int64", "int16", "int8"]
        )
        if dtype.startswith("float") and (self.needs_integers or max(array.bound for array in self.arrays) > 2**23):
            dtype = "int32"
        symbols = sorted(
            {e.size for array in self.arrays for e in array.shape if isinstance(e.size, str)}
            | {size for size in self.sizes if isinstance(size, str)}
        )
        if symbols:
            self.new_array([Extent(name) for name in symbols])
        parameters = [array for array in self.arrays if array.is_parameter]
        return Program(self.text(parameters, symbols).replace("DTYPE", dtype), parameters, symbols, dtype)

    def text(self, parameters, symbols):
        def declared(array):
            shape = "".join(
                f'"{extent}", ' if isinstance(extent.size, str) else f"{extent}, " for extent in array.shape
            )
            return f'({shape}), "{"int32" if array.is_index else "DTYPE"}"'

        lines = [f"{name} = T.{self.rng.choice(['int32', 'int32', 'int64'])}()" for name in symbols]
        lines += [
            f"{array.name} = T.alloc_buffer({declared(array)})" for array in self.arrays if not array.is_parameter
        ]
        for loops, shared, block in self.nests:
            lines += ["    " * depth + loop for depth, loop in enumerate(loops)][shared:]
            lines += ["    " * len(loops) + line for line in block]
        signature = ", ".join(f"{array.name}: T.Buffer({declared(array)})" for array in parameters)
        return f"@T.prim_func\ndef main({signature}):\n" + textwrap.indent("\n".join(lines), "    ")


def _indented(lines):
    return [f"    {line}" for line in lines]


def random_program(rng):
    """A pipeline of one to four stages. `rng` is a `random.Random`, or hypothesis's stand-in for one."""
    return _Generator(rng).program()
