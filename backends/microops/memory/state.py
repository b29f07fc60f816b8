"""Loads, stores and the regions around them: memory order, forwarding of stored values, and dead stores.

Distinct buffers never overlap. Each buffer has a version, the last node that may have written it. A load depends on
that version, so it leaves every loop that does not write its buffer.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from loopwright.backends.microops.memory.carried import Carry, find_carries, place_at
from loopwright.backends.microops.memory.places import Access, Family, Place, may_overlap, run_of
from loopwright.backends.microops.memory.promotion import Promotion, promote
from loopwright.backends.microops.nodes import POINTER, Node, Op, Region, RegionKind
from loopwright.backends.microops.values import Graph, find_truth
from loopwright.ir.expr import Buffer

#: Whatever has a version: a buffer, or a register's node.
Storage = Buffer | Node
#: For each buffer. Every access scans them, so without a bound a long unrolled loop would take quadratic time.
_REMEMBERED_STORES = 128


class _Scope:
    """What is tracked for one open region."""

    __slots__ = ("accesses", "known", "loads", "unread", "versions", "written")

    def __init__(self, outer: _Scope | None) -> None:
        self.versions: dict[Storage, Node] = dict(outer.versions) if outer else {}
        #: Stored values that are still in memory. The inner dicts are shared between scopes, so never changed.
        self.known: dict[Storage, dict[Place, Node]] = dict(outer.known) if outer else {}
        #: This region's loads since the last write, which the next write must wait for.
        self.loads: dict[Storage, list[Node]] = {}
        #: This region's stores that no load has seen yet.
        self.unread: dict[Storage, dict[Place, Node]] = {}
        self.written: dict[Storage, None] = {}
        #: Everything that touches a buffer in this region and those inside it. None is an access to anywhere.
        self.accesses: dict[Storage, list[Access | None]] = {}


class Memory:
    """Adds accesses and regions to a graph. Accumulators of up to `register_bytes` a loop are kept in registers."""

    def __init__(self, graph: Graph, register_bytes: int) -> None:
        self.graph = graph
        self._register_bytes = register_bytes
        self._scopes = [_Scope(None)]
        #: The conditions of the open guards.
        self._holding: set[Node] = set()
        self._loads: dict[tuple[Any, ...], Node] = {}
        #: The place of each store that has one, and the version before it.
        self._stores: dict[Node, tuple[Place, Node | None]] = {}
        self._batches: dict[Node | None, list[Access]] = {}
        # The rest is for selecting instructions.
        #: The masked and the strided loads, by storage, pointer, region and version.
        self.irregular_loads: dict[tuple[Storage, Node, Region, Node | None], list[Access]] = {}
        self.masked_stores: list[Access] = []
        #: Strided stores of one family and one dynamic mask, with no other write of their buffer between them.
        self.strided_stores: list[list[Access]] = []
        #: The versions that loads read.
        self.awaited: set[Node | None] = set()
        self.written: set[Storage] = set()

    def load(self, storage: Storage, dtype: str, place: Place) -> Node:
        mask = place.mask
        if known := self._scopes[-1].known.get(storage):
            value = known.get(place) or (mask and known.get(place._replace(mask=None)))
            if value is not None:
                return value
        operands = (place.pointer,) if mask is None else (place.pointer, mask)
        if place.pattern.is_run:
            return self.read(storage, Op.LOAD, dtype, place.lanes, operands, place.offset, place)
        return self.read(storage, Op.LOAD_STRIDED, dtype, place.lanes, operands, place.offsets, place)

    def _last_overlapping(self, place: Place, version: Node | None) -> Node | None:
        """The version without the stores elsewhere that it ends in, so that columns updated in turn load together."""
        for _ in range(_REMEMBERED_STORES):
            if version not in self._stores or version.region is not self.graph.region:
                break
            other, earlier = self._stores[version]
            if may_overlap(place, other):
                break
            version = earlier
        return version

    def read(
        self,
        storage: Storage,
        op: Op,
        dtype: str,
        lanes: int,
        operands: tuple[Node, ...],
        argument: Any,
        place: Place | None = None,
    ) -> Node:
        """Any kind of load, shared with an equal one that is sure to have run."""
        scope = self._scopes[-1]
        version = scope.versions.get(storage)
        if op is Op.LOAD_STRIDED and place is not None:
            version = self._last_overlapping(place, version)
        key = (op, lanes, operands, argument, version)
        node = self._loads.get(key)
        if node is not None and node.region.is_open:
            return node
        region = self.graph.region.barrier
        for source in operands if version is None else (*operands, version):
            if source.region.depth > region.depth:
                region = source.region
        node = self._loads[key] = self.graph.unique(op, dtype, lanes, operands, argument, region)
        access = place and Access(node, place, ())
        if access and (op is Op.LOAD_STRIDED or len(operands) > 1):
            self.irregular_loads.setdefault((storage, operands[0], region, version), []).append(access)
        self.awaited.add(version)
        if version is not None and version.region is region:
            node.after = (version,)
        self._scopes[region.depth].loads.setdefault(storage, []).append(node)
        scope.accesses.setdefault(storage, []).append(access)
        if unread := scope.unread.get(storage):
            scope.unread[storage] = _apart_from(place, unread)
        return node

    def store(self, storage: Storage, place: Place, value: Node, op: Op = Op.STORE) -> None:
        scope = self._scopes[-1]
        known = scope.known.get(storage, {})
        operands = (place.pointer, value) if place.mask is None else (place.pointer, value, place.mask)
        earlier = scope.versions.get(storage)
        if place.pattern.is_run:
            node = self.write(storage, op, operands, place.offset, place)
            if place.mask is not None:
                self.masked_stores.append(Access(node, place, ()))
        else:
            node = self.write(storage, Op.STORE_STRIDED, operands, place.offsets, place)
            self._add_to_batch(Access(node, place, ()), earlier)
        self._stores[node] = place, earlier
        scope.known[storage] = remembered = {**_apart_from(place, known), place: value}
        unread = scope.unread.setdefault(storage, {})
        if place in unread:
            _remove(unread[place])
        unread[place] = node
        for entries in (remembered, unread):
            if len(entries) > _REMEMBERED_STORES:
                del entries[next(iter(entries))]

    def _add_to_batch(self, store: Access, earlier: Node | None) -> None:
        def kind(access: Access) -> tuple[object, ...]:
            return access.node.region, access.place.family, access.place.dynamic_mask

        batch = self._batches.pop(earlier, None)
        if batch is None or kind(batch[0]) != kind(store):
            self.strided_stores.append(batch := [])
        batch.append(store)
        self._batches[store.node] = batch

    def write(
        self, storage: Storage, op: Op, operands: tuple[Node, ...], argument: Any, place: Place | None = None
    ) -> Node:
        """Any kind of store."""
        node = self.effect(op, operands, argument, (storage,))
        self._scopes[-1].accesses.setdefault(storage, []).append(place and Access(node, place, ()))
        return node

    def effect(self, op: Op, operands: tuple[Node, ...], argument: Any, written: Iterable[Storage] = ()) -> Node:
        graph, scope = self.graph, self._scopes[-1]
        node = graph.unique(op, "bool", 1, operands, argument, graph.region)
        graph.region.effects.append(node)
        for storage in written:
            node.after += tuple(scope.loads.pop(storage, ()))
            scope.versions[storage] = node
            scope.known.pop(storage, None)
            scope.written[storage] = None
            self.written.add(storage)
        return node

    def release(self, storage: Storage) -> None:
        """End the life of what `storage` holds."""
        scope = self._scopes[-1]
        for node in scope.unread.pop(storage, {}).values():
            _remove(node)
        scope.known.pop(storage, None)
        scope.accesses.pop(storage, None)

    def barrier(self, storages: Sequence[Storage]) -> None:
        """Other threads may read these here: no store so far is dead, and no loop keeps them in registers.

        All threads run the same code. So where it stores nothing between two barriers, what it loaded still holds.
        """
        scope = self._scopes[-1]
        kept = {
            storage: scope.loads.get(storage, [])
            for storage in storages
            if (version := scope.versions.get(storage)) and version.op is Op.FENCE
        }
        fence = self.effect(Op.FENCE, (), None, storages)
        scope.loads.update(kept)
        for load in itertools.chain.from_iterable(kept.values()):
            self._loads[load.op, load.lanes, load.operands, load.argument, fence] = load
        for storage in storages:
            scope.unread.pop(storage, None)
            scope.accesses.setdefault(storage, []).append(None)

    def register(self, dtype: str, lanes: int) -> Place:
        """A new variable. Its pointer is its storage."""
        pointer = self.graph.unique(Op.REGISTER, POINTER, 1, (), (dtype, lanes), self.graph.region.frame)
        return Place(pointer, 0, run_of(lanes), None, Family(pointer), ())

    def _open(self, kind: RegionKind) -> Region:
        self.graph.region = Region(kind, self.graph.region)
        self._scopes.append(_Scope(self._scopes[-1]))
        return self.graph.region

    def _close(self) -> _Scope:
        region = self.graph.region
        assert region.parent is not None
        region.is_open = False
        self.graph.region = region.parent
        return self._scopes.pop()

    def _absorb(self, accesses: dict[Storage, list[Access | None]]) -> None:
        scope = self._scopes[-1]
        for storage, inner in accesses.items():
            scope.unread.pop(storage, None)
            scope.accesses.setdefault(storage, []).extend([None] if None in inner else inner)

    def guard(self, condition: Node, then: Callable[[], None], otherwise: Callable[[], None] | None = None) -> None:
        """Build `then` for where the scalar `condition` holds, and `otherwise` for where it does not."""
        truth = True if condition in self._holding else find_truth(condition)
        if truth is not None:
            if (taken := then if truth else otherwise) is not None:
                taken()
            return
        bodies: list[Region] = []
        written: dict[Storage, None] = {}
        for build, holds in ((then, condition), (otherwise, self.graph.opposite(condition))):
            if build is not None:
                bodies.append(self._open(RegionKind.GUARD))
                self._holding.add(holds)
                build()
                self._holding.discard(holds)
                inner = self._close()
                written.update(inner.written)
                self._absorb({key: [a and a.under(holds) for a in found] for key, found in inner.accesses.items()})
        self.effect(Op.GUARD, (condition,), None, written).bodies = tuple(bodies)

    @contextlib.contextmanager
    def task(self, extent: Node) -> Iterator[tuple[Node, Node]]:
        """The code that a thread runs for its share of range(extent). Gives where that share begins and ends."""
        region = self._open(RegionKind.TASK)
        begin, end = (self.graph.unique(Op.TASK_BOUND, "int64", 1, (), name, region) for name in ("begin", "end"))
        yield begin.within(0, extent.high - 1), end.within(1, extent.high)
        inner = self._close()
        self._absorb({storage: [None] for storage in inner.accesses})
        self.effect(Op.PARALLEL, (extent,), None, inner.written).bodies = (region,)

    @contextlib.contextmanager
    def loop(self, begin: Node, end: Node, written: Iterable[Storage]) -> Iterator[Node]:
        """The body of a loop that runs at least once and writes nothing but `written`. Gives its counter."""
        counter = self._open_loop(written)
        yield counter
        self._close_loop(counter, (begin, end))

    def repeat(self, written: Iterable[Storage], build: Callable[[], Node]) -> None:
        """The same for a loop with no bounds. `build` makes its body, and gives the condition to run it again."""
        counter = self._open_loop(written)
        self.effect(Op.REPEAT, (build(),), None)
        self._close_loop(counter, None)

    def _open_loop(self, written: Iterable[Storage]) -> Node:
        counter = self.graph.unique(Op.COUNTER, "int64", 1, (), None, self._open(RegionKind.LOOP))
        inner = self._scopes[-1]
        for storage in written:
            inner.versions[storage] = counter
            inner.known.pop(storage, None)
        return counter

    def _close_loop(self, counter: Node, bounds: tuple[Node, Node] | None) -> None:
        region, inner = self.graph.region, self._scopes[-1]
        promotions = promote(region, inner.accesses, inner.written, self._register_bytes, self.register)
        carries = self._carry(counter) if bounds else []
        self._close()
        for storage, carry, registers in carries:
            assert bounds is not None
            self._start_carry(storage, carry, registers, counter, bounds)
        for promotion in promotions:
            inner.accesses.pop(promotion.storage, None)
            inner.written.pop(promotion.storage, None)
            inner.written[promotion.register.pointer] = None
            self._fill(promotion)
        self._absorb(inner.accesses | {promotion.register.pointer: [None] for promotion in promotions})
        self.effect(Op.LOOP, bounds or (), None, inner.written).bodies = (region,)
        for promotion in promotions:
            if promotion.is_written:
                self._spill(promotion)

    def _carry(self, counter: Node) -> list[tuple[Storage, Carry, list[Place]]]:
        """Give each carried value a queue of registers, which the end of every iteration moves on by one."""
        scope, budget, carries = self._scopes[-1], self._register_bytes // 2, []
        for storage in list(scope.written):
            accesses = [access for access in scope.accesses.get(storage, ()) if access is not None]
            if not scope.known.get(storage) or len(accesses) < len(scope.accesses.get(storage, ())):
                continue
            found = list(find_carries(self.graph, counter, accesses, scope.known[storage]))
            if (size := sum(carry.register_bytes for carry in found)) > budget:
                continue
            budget -= size
            for carry in found:
                load = carry.load.node
                registers = [self.register(load.dtype, load.lanes) for _ in range(carry.distance)]
                scope.versions.update({register.pointer: counter for register in registers})
                load.op, load.operands, load.argument = Op.LOAD, (registers[0].pointer,), 0
                scope.loads[registers[0].pointer] = [load]
                values = [*(self.load(later.pointer, load.dtype, later) for later in registers[1:]), carry.value]
                for register, value in zip(registers, values, strict=True):
                    self.store(register.pointer, register, value)
                carries.append((storage, carry, registers))
        return carries

    def _start_carry(
        self, storage: Storage, carry: Carry, registers: list[Place], counter: Node, bounds: tuple[Node, Node]
    ) -> None:
        """Before the loop, load what its first iterations read, just as they would."""
        graph, (begin, end) = self.graph, bounds

        def fill(register: Place, iteration: Node) -> None:
            place = place_at(graph, carry.load.place, counter, iteration)
            assert place is not None
            self.store(register.pointer, register, self.load(storage, carry.value.dtype, place))

        for step, register in enumerate(registers):
            iteration = graph.binary(Op.ADD, begin, graph.constant(step)) if step else begin
            runs = graph.true if not step or begin.high + step < end.low else graph.binary(Op.LESS, iteration, end)
            self.guard(runs, functools.partial(fill, register, iteration))

    def _fill(self, promotion: Promotion) -> None:
        def fill() -> None:
            value = self.load(promotion.storage, promotion.dtype, promotion.place)
            self.store(promotion.register.pointer, promotion.register, value)

        self.guard(self._all(promotion.conditions), fill)

    def _spill(self, promotion: Promotion) -> None:
        def spill() -> None:
            value = self.load(promotion.register.pointer, promotion.dtype, promotion.register)
            self.store(promotion.storage, promotion.place, value)

        self.guard(self._all(promotion.conditions), spill)

    def _all(self, conditions: tuple[Node, ...]) -> Node:
        result = self.graph.true
        for condition in conditions:
            result = self.graph.both(result, condition)
        return result


def _apart_from(place: Place | None, entries: dict[Place, Node]) -> dict[Place, Node]:
    return {other: node for other, node in entries.items() if not may_overlap(place, other)} if place else {}


def _remove(store: Node) -> None:
    store.op, store.operands = Op.NOTHING, ()
