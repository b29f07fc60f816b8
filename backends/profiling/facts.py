"""What a schedule really becomes, read from its micro-op graph with no LLVM and no run.

The scheduler prices its finalists on these facts, and `kernel.report()` shows the same ones.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

import attrs

from loopwright.backends.lowering.costs import UNKNOWN_EXTENT
from loopwright.backends.lowering.placement import read_placements
from loopwright.backends.microops.linearize import Listing
from loopwright.backends.microops.nodes import POINTER, Node, Op, Region, RegionKind
from loopwright.backends.nests.lower import list_nest
from loopwright.backends.nests.split import KernelNest, split_function
from loopwright.backends.profiling.chains import Delays, find_chains
from loopwright.backends.profiling.ports import (
    BY_LANE,
    MASKED,
    STORES,
    Core,
    Instruction,
    Usage,
    classify,
    describe_core,
    price,
)
from loopwright.backends.profiling.pressure import find_overflow
from loopwright.backends.profiling.runs import Runs
from loopwright.backends.targets.cpu import Target
from loopwright.ir.dtypes import is_float, size_in_bytes
from loopwright.ir.expr import Var
from loopwright.ir.stmt import Block, PrimFunc, Stmt, statements
from loopwright.ir.transform.shrink_windows import shrink_windows
from loopwright.ir.visit import free_variables, walk

#: The values of sizes and integer parameters, by name or by variable.
Sizes = Mapping[str, int] | Mapping[Var, int]
#: A loop is hot if its own body takes this share of its nest's cycles.
_HOT_SHARE = 0.1
#: A guard that holds in fewer of a loop's iterations, as at a border, is no part of its chains and its pressure.
_USUAL_SHARE = 0.2
#: The micro-operations that a core can have waiting behind the loop that it is in, so that short loops' chains overlap.
_WINDOW = 96
#: What a spill adds to the chain of the value that it hits.
_SPILL_LATENCY = 10
_LOOP_STEP = Usage(issue=1.5)
#: Half of the branches on data go the unexpected way.
_MISPREDICTION_CYCLES = 7


@attrs.frozen
class NestFacts:
    """One top-level nest. Counts are for one call.

    - `tasks` is the extent of its heaviest parallel loop, or 1, and `parallel_launches` how often one is started.
    - `lanes_used` is the share of the vector width that its instructions on data fill, from 0 to 1.
    - `gathers` counts the lanes that are loaded or stored one by one, and `masked` the accesses under a mask.
    - `accumulators_in_memory` counts the elements that a hot loop loads and stores again in each iteration.
    - `spills` estimates the vector registers that a hot loop lacks.
    - `cycles` is its time on one core with all data in the L1 cache, `serial_cycles` of it outside parallel loops.
    """

    blocks: tuple[str, ...]
    tasks: int
    lanes_used: float
    gathers: int
    masked: int
    accumulators_in_memory: int
    spills: int
    cycles: float
    serial_cycles: float
    parallel_launches: int


def inspect_nests(func: PrimFunc, target: Target, sizes: Sizes | None = None) -> tuple[NestFacts, ...]:
    """The facts of each top-level nest, as a build cuts them. A size that is not given counts as 1024."""
    nests = split_function(shrink_windows(func), by_version=True).nests
    return tuple(_inspect(nest, target, sizes or {}) for nest in nests)


def inspect_nest(func: PrimFunc, stage: Stmt, target: Target, sizes: Sizes | None = None) -> NestFacts:
    """The facts of the nest that holds `stage`, a statement of the root block. Its whole body counts as one nest."""
    if stage is func.body.body:
        return _inspect(KernelNest(func, read_placements(func)[0]), target, sizes or {})
    nest = next(nest for nest in split_function(func).nests if stage in statements(nest.func.body.body))
    return _inspect(nest, target, sizes or {})


def _inspect(nest: KernelNest, target: Target, sizes: Sizes) -> NestFacts:
    given: dict[object, int] = dict(sizes.items())
    symbolic = free_variables(*(extent for param in nest.func.params for extent in param.shape))
    slots = {}
    for slot, var in enumerate(nest.slots):
        value = given.get(var, given.get(var.name, UNKNOWN_EXTENT if var in symbolic else None))
        if isinstance(var, Var) and value is not None:
            slots[slot] = int(value)
    blocks = tuple(dict.fromkeys(stmt.name for stmt in walk(nest.func.body.body) if isinstance(stmt, Block)))
    return _Reader(list_nest(nest, target), slots, describe_core(target)).facts(blocks)


@attrs.frozen
class _Body:
    """A loop's body without its inner loops: its cycles in all, and what goes wrong in it."""

    cycles: float
    in_memory: int
    spills: int


class _Reader:
    """Prices each loop body by its busiest port or its longest carried chain, whichever takes longer."""

    def __init__(self, listing: Listing, slots: Mapping[int, int], core: Core) -> None:
        self._listing, self._core, self._runs = listing, core, Runs(listing.root, slots)
        self._bodies: list[_Body] = []
        self._chains: dict[Node, Delays] = {}
        self._parallel: dict[Node, float] = {}
        self._executed: dict[Instruction, float] = {}
        self._data_operations = self._filled = 0.0

    def facts(self, blocks: tuple[str, ...]) -> NestFacts:
        cycles, _ = self._price(self._listing.root)
        hot = [body for body in self._bodies if body.cycles >= _HOT_SHARE * cycles]
        heaviest = max(self._parallel, key=self._parallel.__getitem__, default=None)
        by_lane = BY_LANE - {"integer divide"}
        return NestFacts(
            blocks,
            tasks=1 if heaviest is None else max(round(self._runs.extents[heaviest]), 1),
            lanes_used=self._filled / self._data_operations * self._kept_share() if self._data_operations else 1.0,
            gathers=round(sum(count * x.lanes for x, count in self._executed.items() if x.kind in by_lane)),
            masked=round(sum(count for x, count in self._executed.items() if x.kind in MASKED)),
            accumulators_in_memory=max((body.in_memory for body in hot), default=0),
            spills=max((body.spills for body in hot), default=0),
            cycles=cycles,
            serial_cycles=max(cycles - sum(self._parallel.values()), 0.0),
            parallel_launches=round(sum(self._runs.counts[node.bodies[0]] for node in self._parallel)),
        )

    def _kept_share(self) -> float:
        """Of the lanes that are stored to memory, those that no mask drops. The work on the others was in vain."""
        kept = total = 0.0
        for region, nodes in self._listing.nodes.items():
            for store in (node for node in nodes if node.op is Op.STORE and node.operands[0].op is not Op.REGISTER):
                lanes, masks = store.operands[1].lanes * self._runs.counts[region], store.operands[2:]
                total += lanes
                kept += lanes * (self._runs.active_share(masks[0], region) if masks else 1)
        return kept / total if total else 1.0

    def _price(self, region: Region, entries: float = 1) -> tuple[float, Delays]:
        """The cycles of all runs of a loop, a task or the function, and what one run adds to each carried value."""
        counts, core = self._runs.counts, self._core
        nodes, runs = list(_own_nodes(self._listing, region)), counts[region]
        instructions = {node: classify(node, core) for node in nodes}
        usage = self._count(instructions)
        nested = [node for node in nodes if node.op in (Op.LOOP, Op.PARALLEL)]
        inner = sum(map(self._price_inner, nested))
        stalls = _MISPREDICTION_CYCLES * sum(counts[node.region] for node in self._runs.unpredictable & {*nodes})
        if region.kind is not RegionKind.LOOP or not runs:
            return core.cycles(usage) + stalls + inner, {}
        usual = [node for node in nodes if counts[node.region] >= _USUAL_SHARE * runs]
        spills, reloads = (0, 0) if nested else find_overflow(usual, region, core)
        usage = usage.plus(_LOOP_STEP, runs).plus(Usage(3 * spills + reloads, 2 * spills + reloads, spills), runs)
        latencies = {node: price(instruction, core)[1] for node, instruction in instructions.items()}
        chains = find_chains(usual, region, latencies, self._chains)
        overlap = 1 if nested else 1 + _WINDOW * entries / usage.issue
        waiting = runs * (max(chains.delays.values(), default=0) + _SPILL_LATENCY * bool(spills)) / overlap
        own = max(core.cycles(usage) + stalls, runs, waiting - inner)
        self._bodies.append(_Body(own, chains.in_memory, spills))
        return own + inner, chains.delays

    def _price_inner(self, node: Node) -> float:
        body, entries = node.bodies[0], self._runs.counts[node.region]
        cycles, delays = self._price(body, entries)
        if node.op is Op.PARALLEL:
            self._parallel[node] = cycles
        trips = self._runs.counts[body] / entries if entries else 0
        self._chains[node] = {cell: trips * delay for cell, delay in delays.items() if cell[0].op is Op.REGISTER}
        return cycles

    def _count(self, instructions: Mapping[Node, Instruction]) -> Usage:
        """The usage of all executions of these nodes, which are also entered in the totals."""
        usage, on_data = Usage(), []
        tally = Counter((x, node.region, _works_on_data(node, x)) for node, x in instructions.items())
        for (instruction, region, is_data), number in tally.items():
            times = number * self._runs.counts[region]
            usage = usage.plus(price(instruction, self._core)[0], times)
            self._executed[instruction] = self._executed.get(instruction, 0) + times
            if is_data:
                on_data.append((instruction, times))
        # Narrow values that are widened in the same loop cannot fill their registers, so the widest sets the lanes.
        widest = max((size_in_bytes(x.dtype) for x, _ in on_data), default=1)
        for instruction, times in on_data:
            registers = instruction.lanes * widest / self._core.vector_bytes
            self._data_operations += times * max(registers, 1)
            self._filled += times * registers
        return usage


def _own_nodes(listing: Listing, region: Region) -> Iterator[Node]:
    """The nodes of `region` and of the guards in it, in order, without the bodies of its loops."""
    for node in listing.nodes[region]:
        yield node
        if node.op is Op.GUARD:
            for body in node.bodies:
                yield from _own_nodes(listing, body)


def _works_on_data(node: Node, instruction: Instruction) -> bool:
    """Stores, and arithmetic on floats or vectors. Scalar loads may feed broadcasts, and scalar integers index."""
    if node.op in STORES:
        return True
    is_data = instruction.lanes > 1 or (instruction.dtype != POINTER and is_float(instruction.dtype))
    return is_data and node.op is not Op.LOAD and instruction.kind not in ("free", "broadcast", "shuffle")
