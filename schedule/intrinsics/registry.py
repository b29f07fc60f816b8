"""Tensor intrinsics: pairs of small programs that compute the same, and their registry."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal, overload

import attrs
import numpy as np

from loopwright.ir.analysis.accesses import collect_accesses
from loopwright.ir.analysis.boxes import bound_accesses
from loopwright.ir.analysis.dependence import find_carried_dependence
from loopwright.ir.dtypes import TYPES, integer_limits, is_float
from loopwright.ir.errors import KernelError, brief
from loopwright.ir.expr import Buffer, find_constant
from loopwright.ir.interpreter import interpret
from loopwright.ir.limits import MAX_FORMULA_DEPTH, MAX_PATTERN_NODES
from loopwright.ir.stmt import PrimFunc
from loopwright.ir.visit import expr_depth, own_expressions, tree_size, walk
from loopwright.schedule.errors import BadArgumentError, Refusal, UnknownNameError
from loopwright.schedule.intrinsics import dot_products
from loopwright.trace.kinds import suggest

#: Limits that keep the comparison at registration short: an operand's elements, and the statements that a program runs.
MAX_ELEMENTS, MAX_STEPS = 2**16, 2**20
_RANDOM_TRIALS, _MOST_EXTREME_TRIALS = 8, 16
#: In units of the type's precision, times the largest result. That allows sums in another order, and no other change.
_FLOAT_TOLERANCE = 16

_REGISTRY: dict[str, TensorIntrin] = {}


class IntrinsicError(Refusal):
    """A description and an implementation are not a valid pair."""


@attrs.frozen(eq=False)
class TensorIntrin:
    """`desc` is the loop nest that `tensorize` looks for, and `impl` is what it puts there.

    Both take the same buffers, of constant shapes. Making one runs both in the interpreter, on extreme and on random
    inputs, and raises a ScheduleError if they differ.
    """

    desc: PrimFunc
    impl: PrimFunc

    def __attrs_post_init__(self) -> None:
        _check_signatures(self.desc, self.impl)
        _check_size(self.desc)
        _check_footprints(self.desc, self.impl)
        for arrays in _trial_inputs(self.operands):
            _compare_runs(self, arrays)

    @property
    def operands(self) -> list[Buffer]:
        """The parameters of the description."""
        return [param for param in self.desc.params if isinstance(param, Buffer)]

    @staticmethod
    def register(name: str, desc: PrimFunc, impl: PrimFunc, override: bool = False) -> None:
        """Check the pair, and make it known to `tensorize` in this process. A trace holds only the name."""
        if not isinstance(name, str) or not name:
            raise BadArgumentError(f"the name of an intrinsic is {brief(name)}", "pass a string")
        if not override and (name in _REGISTRY or name in dot_products.RESERVED):
            raise IntrinsicError(f"an intrinsic is already called {brief(name)}", "pass override=True to replace it")
        _REGISTRY[name] = TensorIntrin(desc, impl)

    @overload
    @staticmethod
    def get(name: str, allow_missing: Literal[False] = False) -> TensorIntrin: ...
    @overload
    @staticmethod
    def get(name: str, allow_missing: bool) -> TensorIntrin | None: ...
    @staticmethod
    def get(name: str, allow_missing: bool = False) -> TensorIntrin | None:
        """The intrinsic called `name`. If there is none: None with `allow_missing`, and otherwise a ScheduleError."""
        if not isinstance(name, str):
            raise BadArgumentError(f"the name of an intrinsic is {brief(name)}", "pass a string")
        if name not in _REGISTRY and name in dot_products.SHIPPED:
            return _shipped(name)
        if name not in _REGISTRY and not allow_missing:
            cause = f"no intrinsic is called {brief(name)}{suggest(name, TensorIntrin.names())}"
            raise UnknownNameError(cause, "call TensorIntrin.register first, also before replaying a trace")
        return _REGISTRY.get(name)

    @staticmethod
    def names() -> list[str]:
        """The names of the shipped intrinsics and of the registered ones."""
        return sorted({*dot_products.SHIPPED, *_REGISTRY})


@functools.cache
def _shipped(name: str) -> TensorIntrin:
    return TensorIntrin(*dot_products.make_pair(*dot_products.SHIPPED[name]))


def _check_signatures(desc: PrimFunc, impl: PrimFunc) -> None:
    for role, func in (("description", desc), ("implementation", impl)):
        if not isinstance(func, PrimFunc):
            raise BadArgumentError(f"the {role} is {brief(func)}, not a PrimFunc", "use @T.prim_func or lw.parse")
        for param in func.params:
            sizes = [find_constant(size) or 0 for size in param.shape]
            if not isinstance(param, Buffer) or param.strides or not 0 < math.prod(sizes) <= MAX_ELEMENTS:
                way_out = f"give it a constant shape of 1 to {MAX_ELEMENTS} elements, and no strides"
                raise IntrinsicError(f"the {role}'s parameter {param.name} is not a small plain buffer", way_out)
    wanted, found = ([f"{p.dtype}{[find_constant(size) for size in p.shape]}" for p in f.params] for f in (desc, impl))
    if wanted != found:
        cause = f"the description takes ({', '.join(wanted)}), and the implementation ({', '.join(found)})"
        raise IntrinsicError(cause, "give both the same parameters")


def _check_size(desc: PrimFunc) -> None:
    """Matching tries both orders of operands, so it must follow the description as a tree."""
    for expr in (expr for stmt in walk(desc.body) for expr in own_expressions(stmt)):
        if tree_size(expr) > MAX_PATTERN_NODES or expr_depth(expr) > MAX_FORMULA_DEPTH:
            limits = f"{MAX_PATTERN_NODES} operators and operands, {MAX_FORMULA_DEPTH} deep"
            raise IntrinsicError(f"an expression of the description may have at most {limits}", "use a smaller tile")


def _check_footprints(desc: PrimFunc, impl: PrimFunc) -> None:
    """The implementation stays where the description does, so it is in bounds wherever that is."""
    described, implemented = collect_accesses(desc), collect_accesses(impl)
    for role, accesses in (("description", described), ("implementation", implemented)):
        steps = (
            math.prod(site.ranges.bounds(loop.extent)[1] for loop in site.loops) for site in accesses.loops.values()
        )
        if max(steps, default=0) > MAX_STEPS:
            raise IntrinsicError(f"a loop of the {role} may run more than {MAX_STEPS} times", "use a smaller tile")
    for param, twin in zip(desc.params, impl.params, strict=True):
        assert isinstance(param, Buffer) and isinstance(twin, Buffer)
        box = bound_accesses(described.of(param), ()) if described.of(param) else None
        ends = None if box is None else [(span.low.constant, span.high.constant + 1) for span in box if span]
        if ends != [(0, find_constant(size)) for size in param.shape]:
            cause = f"the description does not use {param.name} from its first element to its last"
            raise IntrinsicError(cause, "give it just the shape that the description uses")
        if implemented.writes(twin) and not described.writes(param):
            raise IntrinsicError(f"only the implementation writes {twin.name}", "give it a buffer of its own for that")
    for loop in implemented.loops:
        if loop.kind.is_concurrent and (conflict := find_carried_dependence(impl, loop)):
            cause = f"the iterations of the implementation's loop {loop.var.name} are not independent: {conflict}"
            raise IntrinsicError(cause, "make that loop serial")


def _trial_inputs(params: list[Buffer]) -> Iterator[list[Any]]:
    """Each integer operand all lowest or all highest, which finds saturation, and then random values."""
    random = np.random.default_rng(0)

    def draw(param: Buffer, end: int | None) -> Any:
        shape = [find_constant(size) or 0 for size in param.shape]
        if is_float(param.dtype):
            return np.array(random.uniform(-2, 2, shape), param.dtype)
        limits = integer_limits(param.dtype)
        if end is not None:
            return np.full(shape, limits[end], param.dtype)
        return np.array(random.integers(*limits, shape, param.dtype, endpoint=True))

    for ends in itertools.islice(itertools.product((0, 1), repeat=len(params)), _MOST_EXTREME_TRIALS):
        yield [draw(param, end) for param, end in zip(params, ends, strict=True)]
    for _ in range(_RANDOM_TRIALS):
        yield [draw(param, None) for param in params]


def _compare_runs(intrinsic: TensorIntrin, arrays: list[Any]) -> None:
    results = []
    for role, func in (("description", intrinsic.desc), ("implementation", intrinsic.impl)):
        results.append([array.copy() for array in arrays])
        try:
            interpret(func, *results[-1])
        except KernelError as error:
            raise IntrinsicError(f"the {role} fails: {error}", "keep its accesses inside the operands") from None
    for param, wanted, found in zip(intrinsic.operands, *results, strict=True):
        is_same = np.asarray(wanted == found)
        if is_float(param.dtype):
            largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1))
            tolerance = _FLOAT_TOLERANCE * TYPES[param.dtype].epsilon * largest
            is_same = np.asarray(np.isclose(found, wanted, rtol=0, atol=tolerance, equal_nan=True))
        if not is_same.all():
            at = tuple(map(int, np.argwhere(~is_same)[0]))
            inputs = "; ".join(
                f"{p.name} = {brief(a.tolist())}" for p, a in zip(intrinsic.operands, arrays, strict=True)
            )
            cause = f"{param.name}{list(at)} is {wanted[at]} by the description, but {found[at]} by the implementation"
            raise IntrinsicError(f"{cause}, for {inputs}", "make them agree over the whole range of the types")
