"""Moving lanes between vectors, in the shuffles that CPUs are quick at.

Every CPU can shuffle two vectors within their 16-byte groups of lanes. AVX-512 can across a whole register.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from loopwright.backends.lowering.nodes import VectorUnit
from loopwright.backends.microops.memory.places import Offsets, shifted
from loopwright.backends.microops.nodes import ANY_LANE, Node, Op
from loopwright.backends.microops.values import Graph
from loopwright.ir.dtypes import size_in_bytes

GROUP_BYTES = 16
#: A lane of a vector.
Pick = tuple[Node, int]


class Widths:
    """What `unit` can do with elements of `dtype`. A shuffle of two vectors is quick within `shuffled` lanes."""

    def __init__(self, unit: VectorUnit, dtype: str) -> None:
        size = size_in_bytes(dtype)
        self.register, self.group = unit.vector_bytes // size, GROUP_BYTES // size
        self.has_masks = unit.has_masks(dtype)
        #: A CPU that can mask single bytes has registers for its masks, and then they cost nothing.
        self.has_free_masks = unit.masked_bytes == 1
        self.shuffled = self.register if size >= (unit.shuffled_bytes or GROUP_BYTES) else self.group
        #: The same for a shuffle of one vector.
        self.permuted = self.register if size >= 4 else self.shuffled


def only_renames(node: Node, register_bytes: int) -> bool:
    """Whether a node is a shuffle that takes whole registers, or the first lanes of one, and so is no instruction."""
    if node.op is not Op.SHUFFLE:
        return False
    positions, source = node.argument, node.operands[0].lanes
    width = min(register_bytes // size_in_bytes(node.dtype), source)
    is_aligned = node.lanes <= source or source * size_in_bytes(node.dtype) >= register_bytes
    firsts = [positions[lane - lane % width] for lane in range(node.lanes)]
    return is_aligned and all(
        first % width == 0 and at == first + lane % width
        for lane, (at, first) in enumerate(zip(positions, firsts, strict=True))
    )


def floor_to_power_of_two(count: int) -> int:
    return 1 << count.bit_length() - 1


def ceil_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def find_neighbours(offsets: Offsets, columns: Container[Offsets], most: int) -> list[Offsets]:
    """The column at `offsets` and those right behind it, as far as they make a power of two up to `most`."""
    found: list[Offsets] = []
    while len(found) < most and (column := shifted(offsets, len(found))) in columns:
        found.append(column)
    return found[: floor_to_power_of_two(len(found))] if found else []


def pick_lanes(graph: Graph, picks: Sequence[Pick | None]) -> Node:
    """A vector of the `picks`, with one shuffle for each vector after the first. None takes any lane of the first."""
    first = next(pick for pick in picks if pick is not None)[0]
    chosen = [pick or (first, lane % first.lanes) for lane, pick in enumerate(picks)]
    vectors = list(dict.fromkeys(vector for vector, _ in chosen))
    if len(vectors) == 1:
        return graph.shuffle((vectors[0],), [lane for _, lane in chosen])
    width = max(len(picks) if len(vectors) > 2 else 1, *(vector.lanes for vector in vectors))
    total = _widened(graph, vectors[0], width)
    positions = [lane if vector is vectors[0] else ANY_LANE for vector, lane in chosen]
    for other in vectors[1:]:
        positions = [
            width + lane if vector is other else at for (vector, lane), at in zip(chosen, positions, strict=True)
        ]
        padding = [] if other is vectors[-1] else [ANY_LANE] * (width - len(picks))
        total = graph.shuffle((total, _widened(graph, other, width)), positions + padding)
        positions = [ANY_LANE if at == ANY_LANE else lane for lane, at in enumerate(positions)]
    return total


def _widened(graph: Graph, vector: Node, lanes: int) -> Node:
    if vector.lanes == lanes:
        return vector
    return graph.shuffle((vector,), [*range(vector.lanes), *[ANY_LANE] * (lanes - vector.lanes)])


def interleave(graph: Graph, vectors: Sequence[Node], group: int) -> list[Node]:
    """Let the lanes of the vectors take turns, within each `group` of lanes. For `group` vectors that is a transpose.

    The vectors are a power of two. Result k holds, in each group, the k-th part of what that group's lanes make.
    """
    count, lanes = len(vectors), vectors[0].lanes
    low = [lane // group * group + lane % group // 2 + lane % 2 * lanes for lane in range(lanes)]
    high = [position + group // 2 for position in low]
    results = list(vectors)
    for _ in range(count.bit_length() - 1):
        pairs = zip(results, results[count // 2 :], strict=False)
        results = [graph.shuffle(pair, positions) for pair in pairs for positions in (low, high)]
    return results
