"""Which instances of a block run, how often and in what order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from loopwright.ir.analysis import exact
from loopwright.ir.analysis.accesses import Access, Accesses
from loopwright.ir.analysis.boxes import find_exact_box
from loopwright.ir.analysis.cover import is_inside
from loopwright.ir.analysis.iterations.init_site import find_init_site
from loopwright.ir.analysis.iterations.sites import BlockSite, Site
from loopwright.ir.analysis.iterations.untile import is_one_to_one
from loopwright.ir.analysis.reductions import find_reduction
from loopwright.ir.arith.index import Index, constant, to_index
from loopwright.ir.arith.symbolic_bounds import varies
from loopwright.ir.expr import Expr, Var
from loopwright.ir.stmt import Block, IterKind
from loopwright.ir.transform.rename import defined_variables, variables_used_inside
from loopwright.ir.visit import free_variables, loads_in, own_expressions, substitute
from loopwright.schedule.errors import DataflowError

#: Indices that are at least 0, and conditions of other kinds.
Conditions = tuple[list[Index], list[Expr]]


def uses_its_surroundings(placed: BlockSite) -> bool:
    """Whether the block uses a variable around it other than through its iterators, or data to bind them."""
    around = {var for stmt in placed.site.path[:-1] for var in defined_variables(stmt)}
    has_data = any(value.has_data for value in placed.values) or loads_in(*own_expressions(placed.block))
    return bool(has_data) or not around.isdisjoint(variables_used_inside(placed.block))


def domain_constraints(placed: BlockSite, point: Sequence[Index]) -> list[Index]:
    """What must be at least 0 for `point` to lie in the block's declared domain."""
    rows = zip(point, placed.starts, placed.extents, strict=True)
    return [bound for value, start, extent in rows for bound in (value - start, start + extent - 1 - value)]


def find_instance_conditions(placed: BlockSite, point: Sequence[Index]) -> Conditions | None:
    """What holds just where `point` is an instance that the block runs."""
    site = placed.site
    if not site.guards and (box := find_exact_box(site, placed.values, ())):
        return box.constraints_on(point), []
    # A condition that cuts out no box still carries over, if it uses only loops that are iterators themselves.
    values = {var: at for value, at in zip(placed.values, point, strict=True) if isinstance(var := value.atom, Var)}
    lost = set(site.variables) - values.keys()
    guards = [guard.condition for guard in site.guards if guard.condition is not None]
    if len(guards) < len(site.guards) or loads_in(*guards) or lost & free_variables(*guards):
        return None
    carried = [constraint for constraint in site.constraints if not varies(constraint, lost)]
    rest = Site(site.entry, site.loops, tuple(c for c in site.constraints if c not in carried))
    if (box := find_exact_box(rest, placed.values, ())) is None:
        return None
    constraints = box.constraints_on(point) + [constraint.substitute(values) for constraint in carried]
    return constraints, [substitute(guard, values) for guard in guards]


def stays_in_domain(placed: BlockSite) -> bool:
    ranges = placed.site.ranges
    for constraint in domain_constraints(placed, placed.values):
        if not ranges.is_nonnegative(constraint) and not _is_empty(placed.site, -constraint - 1):
            return False
    return True


def stays_in_bounds(use: Access) -> bool:
    """Whether it is proved that an access lies inside its buffer."""
    rows = zip(use.indices, map(to_index, use.buffer.shape), strict=True)
    constraints = (bound for index, size in rows for bound in (index, size - 1 - index))
    return all(use.site.ranges.is_nonnegative(c) or _is_empty(use.site, -c - 1) for c in constraints)


def _is_empty(site: Site, constraint: Index) -> bool:
    narrowed = Site(site.entry, site.loops, (*site.constraints, constraint), site.guards)
    try:
        return exact.is_subset((narrowed, ()), [])
    except exact.UndecidedError:
        return False


def runs_each_once(placed: BlockSite, depth: int = 0) -> bool:
    """Whether no instance runs twice within one iteration of the outermost `depth` loops."""
    site = placed.site
    if is_one_to_one(site, placed.values, site.variables[:depth]):
        return True
    later = exact.within(depth, exact.lexicographic(range(depth, len(site.loops))))
    try:
        return exact.find_meeting((site, placed.values), (site, placed.values), later) is None
    except exact.UndecidedError:
        return False


def is_among(inner: Site, point: Sequence[Index], outer: Site, values: Sequence[Index]) -> bool:
    """Whether every value of `point` at one site is a value of `values` at the other."""
    if is_inside(inner, point, outer, values, ()):
        return True
    try:
        return exact.is_subset((inner, point), [(outer, values, exact.within(0))])
    except exact.UndecidedError:
        return False


def runs_same_instances(old: BlockSite, new: BlockSite) -> bool:
    pairs = [((old.site, old.values), (new.site, new.values))]
    if old.may_be_empty or new.may_be_empty:
        before, after = find_init_site(old), find_init_site(new)
        if not before.pinned or not after.pinned:
            return False
        pairs.append(((before, tuple(old.spatial_values)), (after, tuple(new.spatial_values))))
    return all(is_among(*a, *b) and is_among(*b, *a) for a, b in pairs)


def check_inits_stay_inside(accesses: Accesses, uses: Iterable[Access], site: Site) -> None:
    """Refuse to serve `uses` from the loops of `site`, if one is an init's that also runs when such a loop is empty."""
    for use in uses:
        for block in (stmt for stmt in use.site.path if isinstance(stmt, Block) and stmt.init in use.site.path):
            if loop := next((x for x in accesses.blocks[block].skippable_loops if x.var in site.variables), None):
                cause = (
                    f'the init of block "{block.name}" uses {use.buffer.name} even when loop {loop.var.name} is empty'
                )
                raise DataflowError(cause, "call decompose_reduction first")


def folds_properly(placed: BlockSite) -> bool:
    """Whether each spatial point gets its terms once each, the init's first, in an order that keeps the result.

    A point may be computed several times over, if each time is whole.
    """
    if all(offset == 0 for offset in placed.reduce_offsets):
        return True
    depth = placed.reduce_depth
    if not runs_each_once(placed, depth):
        return False
    if not is_one_to_one(placed.site, placed.values, ()) and not has_whole_folds(placed) and not runs_each_once(placed):
        return False
    if _may_spread_terms(placed) and not has_whole_folds(placed):
        if find_reduction(placed.block) is None:
            return _never_descends(placed, _position(placed), 0)
        return placed.block.init is None or _starts_with_init(placed, 0)
    if find_reduction(placed.block) is None:
        return _ascends(placed)
    return placed.block.init is None or bool(find_init_site(placed).pinned) or _starts_with_init(placed, depth)


def _may_spread_terms(placed: BlockSite) -> bool:
    """Whether a condition may deal the terms of one spatial point out among iterations of the other loops."""
    site, reducing = placed.site, {loop.var for loop in placed.reduce_loops}
    others = set(site.variables) - reducing
    tying = [c for c in site.constraints if c.variables & reducing and c.variables & others]
    guards = (free_variables(guard.condition) for guard in site.guards if guard.condition is not None)
    if not tying and not any(used & reducing and used & others for used in guards):
        return False
    untied = Site(site.entry, site.loops, tuple(c for c in site.constraints if c not in tying))
    return not is_one_to_one(untied, placed.spatial_values, reducing)


def has_whole_folds(placed: BlockSite) -> bool:
    """Whether one iteration of the loops outside the reduction runs each of its points' whole reduce domain."""
    site = placed.site
    fixed = site.variables[: placed.reduce_depth]
    box = find_exact_box(site, placed.values, fixed)
    if box is None or box.couplings or site.guards:
        return False
    ranges = site.outer_ranges(fixed)
    for axis, it in enumerate(placed.block.iters):
        first, last = placed.starts[axis], placed.starts[axis] + placed.extents[axis] - 1
        gaps = [first - low for low in box.lows[axis]] + [high - last for high in box.highs[axis]]
        if it.kind is IterKind.REDUCE and not all(map(ranges.is_nonnegative, gaps)):
            return False
    return True


def _position(placed: BlockSite) -> Index:
    """How many terms come before this one in plain nested loops."""
    position = constant(0)
    for offset, extent in zip(placed.reduce_offsets, placed.reduce_extents, strict=True):
        position = position * extent + offset
    return placed.site.ranges.simplify(position)


def _ascends(placed: BlockSite) -> bool:
    """Whether the reduce iterators advance as they would in plain nested loops."""
    site, position = placed.site, _position(placed)
    loops = site.loops_in([position])
    if (
        len(loops) == 1
        and position.terms.get(loops[0].var, 0) > 0
        and not varies(position.without(loops[0].var), site.variables)
    ):
        return True
    return _never_descends(placed, position, placed.reduce_depth)


def _starts_with_init(placed: BlockSite, depth: int) -> bool:
    return _never_descends(placed, sum(placed.reduce_offsets, start=constant(0)), depth, to_zero=True)


def _never_descends(placed: BlockSite, position: Index, depth: int, to_zero: bool = False) -> bool:
    """Whether, for one spatial point, no instance comes after one with a higher `position` (only 0, with `to_zero`).

    That is asked within one iteration of `depth` loops.
    """
    site = placed.site
    bound = Var("bound", "int64")
    limit = constant(0) if to_zero else Index({bound: 1})
    early = Site(site.entry, site.loops, (*site.constraints, position - limit - 1), site.guards)
    late = Site(site.entry, site.loops, (*site.constraints, limit - position), site.guards)
    order = exact.within(depth, exact.lexicographic(range(depth, len(site.loops))))
    try:
        return exact.find_meeting((early, placed.spatial_values), (late, placed.spatial_values), order) is None
    except exact.UndecidedError:
        return False
