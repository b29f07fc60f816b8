"""Contracting some factors of a sum of products ahead of the others."""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.ir.analysis.block_properties import profile_of
from loopwright.ir.arith.conditions import compare, negate
from loopwright.ir.arith.index import constant, extreme, of_atom, to_index
from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import TRUE, Binary, Buffer, Expr, Load, Var
from loopwright.ir.operators import const
from loopwright.ir.stmt import Block, BlockIter, For, IterKind, Stmt, sequence
from loopwright.ir.transform.decompose_init import hoist_init
from loopwright.ir.transform.rename import fresh_copy
from loopwright.ir.visit import conjunction, free_variables, walk_expr
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.rewrite.copies import find_block
from loopwright.schedule.rewrite.names import BlockNames
from loopwright.schedule.rewrite.rebinding import nest
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, edit, path_to
from loopwright.schedule.rewrite.sums import (
    MAX_FACTORS,
    SumOfProducts,
    check_nest,
    check_sum,
    multiply,
    store,
    without_axes,
)
from loopwright.schedule.rewrite.versioning import make_version
from loopwright.schedule.rewrite.wrapping import check_inits_survive


@primitive("FactorProduct", inputs=("block",), attrs=("factors",))
def factor_product(sch: ScheduleCore, block: BlockRV | str, factors: Sequence[int]) -> BlockRV:
    """In a sum of products, compute the product of the listed `factors` first, and return the block that does.

    Factors are numbered from left to right. Their product is summed over the reduction axes that only they use, into
    `<buffer>_product`, and `block` loses those axes and their loops. The result takes the place of the first listed
    factor. Floats are reassociated, and 16-bit ones are multiplied and summed as float32. Listing all the factors takes
    a sum out of the loops that it does not depend on.

    If an axis may be empty and that would show, the two nests become a version for sizes above 0, as by `version`.

    Before:                                    After sch.factor_product("y", [1, 2]):
        for i, j, k in T.grid(4, 6, 8):            for j, k in T.grid(6, 8):
            y[i] += a[i, j] * b[j, k] * x[k]           y_product[j] += b[j, k] * x[k]
                                                   for i, j in T.grid(4, 6):
                                                       y[i] += a[i, j] * y_product[j]
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    names = BlockNames(sch.state, stage.sref.function)
    contraction = _Contraction(stage, sorted(factors), names)
    top, partial, temporary = contraction.loops[0], contraction.partial_nest(), contraction.element.buffer
    nests, allocate = sequence([partial, contraction.remaining_nest()]), [temporary]
    if (condition := contraction.find_condition(find_block(partial))) != TRUE:
        outer, stem = stage.site.outer_ranges(stage.site.variables[: stage.site.depth_of(top)]), stage.block.name[:190]
        check_inits_survive(stage.accesses, top, [x.stmt for x in stage.site.loops[: stage.site.depth_of(top)]])
        versions: list[Stmt] = [make_version(names.take(f"{stem}_then"), condition, nests, outer, allocate)]
        if stage.block.init is not None:
            init = hoist_init(stage.accesses, stage.block, top)[0]
            versions.append(make_version(names.take(f"{stem}_else"), negate(condition), init, outer))
        nests, allocate = sequence(versions), []
    stage.commit(edit(stage.root.body, [(path_to(stage.site, top), nests)]), allocate)
    return sch.new_block(stage.sref_of(find_block(partial)))


class _Contraction:
    """The two nests that replace a block's `loops`. The new one sums over `summed` and writes `element`."""

    def __init__(self, stage: ScopedBlock, chosen: list[int], names: BlockNames) -> None:
        self.stage, self.block, self.chosen = stage, stage.block, chosen
        self.sum = check_sum(stage)
        _check_factors(stage, self.sum, chosen)
        self.loops = check_nest(stage)
        by_variable: dict[Expr, For] = {loop.var: loop for loop in self.loops}
        self.loop_of = {it.var: by_variable[b] for it, b in zip(self.block.iters, self.block.bindings, strict=True)}
        self.listed = [self.sum.factors[number] for number in chosen]
        others = (factor for number, factor in enumerate(self.sum.factors) if number not in chosen)
        needed, iters = free_variables(self.sum.accumulator, *others), {it.var: it for it in self.block.iters}
        used = [iters[part] for part in walk_expr(*self.listed) if isinstance(part, Var) and part in iters]
        self.summed = [it for it in used if it.kind is IterKind.REDUCE and it.var not in needed]
        self.kept = [it for it in used if it not in self.summed]
        kept = [self.loop_of[it.var] for it in self.kept]
        shape = tuple(stage.accesses.entry.simplify(extreme("max", to_index(x.extent), constant(0))) for x in kept)
        name = names.take(f"{self.sum.accumulator.buffer.name[:190]}_product")
        self.element = Load(
            Buffer(name, tuple(extent.compact() for extent in shape), self.listed[0].dtype),
            tuple((of_atom(it.var) - to_index(x.start)).compact() for it, x in zip(self.kept, kept, strict=True)),
        )

    def partial_nest(self) -> Stmt:
        element, axes = self.element, [*self.kept, *self.summed]
        loops = [self.loop_of[it.var] for it in axes]
        kinds = [IterKind.SPATIAL] * len(self.kept) + [IterKind.REDUCE] * len(self.summed)
        iters = tuple(
            BlockIter(it.var, x.extent, kind, x.start) for it, x, kind in zip(axes, loops, kinds, strict=True)
        )
        value, init = multiply(self.listed), None
        if self.summed:
            value, init = Binary("+", element, value, element.dtype), store(element, const(0, element.dtype))
        block = Block(element.buffer.name, iters, tuple(x.var for x in loops), store(element, value), init=init)
        return fresh_copy(nest([For(x.var, x.extent, block, start=x.start) for x in loops], block))

    def remaining_nest(self) -> Stmt:
        factors = [f for number, f in enumerate(self.sum.factors) if number not in self.chosen]
        factors.insert(self.chosen[0], self.element)
        return without_axes(self.block, self.loops, self.sum, self.summed, multiply(factors))

    def find_condition(self, partial: Block) -> Expr:
        """That no loop is empty, if an empty one would show. Otherwise true.

        It shows where the zero of an empty sum meets an infinite factor, and where a load that did not run before
        might leave its buffer.
        """
        entry = self.stage.accesses.entry
        doubtful = [loop for loop in self.loops if not entry.is_nonnegative(to_index(loop.extent) - 1)]
        may_be_zero = any(self.loop_of[it.var] in doubtful for it in self.summed)
        meets_zero = may_be_zero and is_float(self.element.dtype) and len(self.listed) < len(self.sum.factors)
        blocks = (partial, find_block(self.remaining_nest()))
        if not doubtful or (not meets_zero and all(profile_of(block, entry).is_in_bounds for block in blocks)):
            return TRUE
        return conjunction(compare(">", to_index(loop.extent), 0) for loop in doubtful)


def _check_factors(stage: ScopedBlock, found: SumOfProducts, chosen: list[int]) -> None:
    count = len(found.factors)
    if not 0 < len(set(chosen)) == len(chosen) or not set(chosen) <= set(range(count)):
        cause = f"the factors {chosen[:MAX_FACTORS]} are not some of the {count} in {stage}"
        raise BadArgumentError(cause, f"list different numbers from 0 to {count - 1}")
