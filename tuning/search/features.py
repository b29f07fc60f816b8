"""What a cost model sees of a candidate: its decisions, and a few facts about its loops. None needs a build."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence

import attrs

from loopwright.ir.arith.size_equations import find_value
from loopwright.ir.dtypes import size_in_bytes
from loopwright.ir.expr import TRUE, Buffer, Expr, Var
from loopwright.ir.stmt import Block, For, ForKind, PrimFunc, Stmt, Store
from loopwright.ir.visit import free_variables, loads_in
from loopwright.tuning.search.decisions import Choice

#: Features by name. A name that a candidate lacks is a missing value.
Features = dict[str, float]
#: From a space with a cost model: the cycles that it expects, and before a block's name, that block's share of them.
CYCLES, SHARE = "model:cycles", "share:"
#: Before the name of a block that another's plan adds, as in "C.B_global": its fraction of that other block's cycles.
PART = "part:"
#: The score that such a model alone would give. A learned model need only correct it.
PRIOR = "model:score"

#: Bytes of fast memory for which traffic is estimated. They span every cache, and the model learns which ones matter.
_CAPACITIES = (2**10, 2**13, 2**15, 2**18, 2**20)
_INNER_LOOPS = 4


def size_features(choices: Sequence[Choice]) -> Features:
    """Each decision, or a tiling's inner factors, and the product of each size with the two that come before it.

    Sizes that are sampled together are often the sides of a tile, whose area decides if it fits registers or a cache.
    """
    features: Features = {}
    sizes: list[int] = []
    for choice in choices:
        name, decision = choice.site.name, choice.decision
        if isinstance(decision, int):
            features[name] = size = decision
        else:
            features.update((f"{name}:{position}", factor) for position, factor in enumerate(decision) if position)
            size = decision[-1]
        if min(choice.site.candidates, default=1) > 0:  # Otherwise it is a flag, or the number of an option.
            features.update((f"{name}:area{back}", size * sizes[-back]) for back in (1, 2)[: len(sizes)])
            sizes.append(size)
    return features


def decision_features(choices: Sequence[Choice]) -> Features:
    features = size_features(choices)
    for choice in choices:
        name, decision = choice.site.name, choice.decision
        if not isinstance(decision, int):
            features[f"{name}:0"] = decision[0]
            features.update((f"{name}:{start}:", math.prod(decision[start:])) for start in range(len(decision)))
        elif (likeliest := choice.site.likeliest) is not None:
            features[f"{name}:is_likeliest"] = decision == likeliest
    return features


@attrs.frozen
class _LoopFacts:
    """A store under its loops, outermost first. For each access, the loop variables that each subscript depends on."""

    loops: tuple[tuple[For, int], ...]
    accesses: tuple[tuple[Buffer, tuple[frozenset[Var], ...]], ...]
    is_guarded: bool

    @property
    def iterations(self) -> int:
        return math.prod(extent for _, extent in self.loops)

    def extent_of(self, kind: ForKind) -> int:
        return math.prod(extent for loop, extent in self.loops if loop.kind is kind)

    def traffic(self, capacity: int) -> float:
        """The bytes moved into a memory of this capacity, if it holds whatever the inner loops touch."""
        touched = [size_in_bytes(buffer.dtype) for buffer, _ in self.accesses]
        repeats = self.iterations
        for loop, extent in reversed(self.loops):
            uses = (any(loop.var in axis for axis in axes) for _, axes in self.accesses)
            wider = [size * extent if is_used else size for size, is_used in zip(touched, uses, strict=True)]
            if sum(wider) > capacity:
                return float(sum(wider)) * (repeats // extent)
            touched, repeats = wider, repeats // extent
        return float(sum(touched))


def program_features(func: PrimFunc, sizes: Mapping[Var, int]) -> Features:
    """Totals over all stores, and the shape of the nest around the one that runs most often."""
    nests = list(_nests(func.body, (), {}, False, dict(sizes)))
    totals: dict[str, float] = collections.defaultdict(float)
    for nest in nests:
        issued = nest.iterations / nest.extent_of(ForKind.VECTORIZED)
        lanes = {loop.var for loop, _ in nest.loops if loop.kind is ForKind.VECTORIZED}
        totals["iterations"] += nest.iterations
        totals["issued"] += issued * len(nest.accesses)
        totals["guarded"] += issued * nest.is_guarded
        totals["serial"] += issued * (nest.extent_of(ForKind.PARALLEL) * nest.extent_of(ForKind.THREAD_BINDING) == 1)
        totals["gathered"] += nest.iterations * sum(
            any(lanes & axis for axis in axes[:-1]) for _, axes in nest.accesses
        )
        totals["unrolled"] += nest.extent_of(ForKind.UNROLLED)
        for capacity in _CAPACITIES:
            totals[f"traffic{capacity}"] += nest.traffic(capacity)
    totals["stores"] = len(nests)
    if nests:
        busiest = max(nests, key=lambda nest: nest.iterations)
        totals.update({kind.value: busiest.extent_of(kind) for kind in ForKind if kind is not ForKind.SERIAL})
        totals["threads"] = math.prod(n for loop, n in busiest.loops if (loop.thread or "").startswith("threadIdx"))
        totals.update({f"inner{depth}": n for depth, (_, n) in enumerate(busiest.loops[::-1][:_INNER_LOOPS])})
    return {f"program:{name}": round(math.log2(1 + value), 3) for name, value in totals.items()}


def _nests(
    stmt: Stmt,
    loops: tuple[tuple[For, int], ...],
    sources: dict[Var, frozenset[Var]],
    is_guarded: bool,
    sizes: dict[Var, int],
) -> Iterator[_LoopFacts]:
    def loop_variables(expr: Expr) -> frozenset[Var]:
        return frozenset(source for var in free_variables(expr) for source in sources.get(var, (var,)))

    if isinstance(stmt, For):
        sizes[stmt.var] = 0
        if (extent := find_value(stmt.extent, sizes) or 1) > 1:
            loops = (*loops, (stmt, extent))
    elif isinstance(stmt, Block):
        sources.update({it.var: loop_variables(bound) for it, bound in zip(stmt.iters, stmt.bindings, strict=True)})
        yield from _nests(stmt.body, loops, sources, is_guarded or stmt.predicate != TRUE, sizes)
        return
    elif isinstance(stmt, Store):
        places = [(stmt.buffer, stmt.indices), *((load.buffer, load.indices) for load in loads_in(stmt.value))]
        accesses = dict.fromkeys((buffer, tuple(map(loop_variables, indices))) for buffer, indices in places)
        yield _LoopFacts(loops, tuple(accesses), is_guarded)
    for child in stmt.children:
        yield from _nests(child, loops, sources, is_guarded, sizes)
