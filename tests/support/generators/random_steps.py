"""Random steps on a schedule. To cover another primitive, add a function here with `@step`."""

import contextlib

from loopwright import ScheduleError
from loopwright.ir.analysis.declared_regions import block_reads, block_writes
from loopwright.ir.stmt import IterKind
from loopwright.ir.visit import free_variables

#: Each step, as often as its weight.
STEPS = []
SCOPES = ["global", "global", "local"]


class NotApplicable(Exception):
    """The program has nothing that the step could be tried on."""


class Chooser:
    """Picks the arguments of a step, around one block."""

    def __init__(self, sch, rng):
        self.sch, self.rng = sch, rng
        self.blocks = self._blocks_under(sch.get_block("root"))
        self.block = self.one_of(self.blocks)
        self.loops = sch.get_loops(self.block)

    def _blocks_under(self, parent):
        return [block for child in self.sch.get_child_blocks(parent) for block in (child, *self._blocks_under(child))]

    def one_of(self, items):
        if not items:
            raise NotApplicable
        return self.rng.choice(items)

    def flag(self):
        return self.rng.random() < 0.5

    def loop(self):
        return self.one_of(self.loops)

    def prefer(self, is_suitable):
        """Move to a block that suits the step, most of the time, so that many steps get past their first check."""
        suitable = [block for block in self.blocks if is_suitable(block)]
        if self.rng.random() < 0.95:
            self.block = self.one_of(suitable)
            self.loops = self.sch.get_loops(self.block)
        return self.block

    def loop_of_one(self, neighbours):
        others = self.blocks if self.rng.random() < 0.1 else neighbours
        return self.one_of(self.sch.get_loops(self.one_of(others)))

    def read_index(self):
        return self.one_of(range(len(block_reads(self.sch.get(self.block)))))

    def legacy(self):
        return self.rng.random() < 0.15

    def write_index(self):
        return self.one_of(range(len(block_writes(self.sch.get(self.block)))))


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


@step(6)
def split(sch, pick):
    factors = [None, *(pick.one_of([2, 3, 4, 1, 5, 8, 16]) for _ in range(pick.one_of([1, 1, 1, 2])))]
    if pick.rng.random() < 0.3:
        pick.rng.shuffle(factors)
    sch.split(pick.loop(), factors, preserve_unit_iters=pick.flag())


@step(2)
def tile(sch, pick):
    loop = pick.loop()
    sch.split(loop, sch.sample_perfect_tile(loop, n=pick.one_of([2, 3])))


@step(3)
def fuse(sch, pick):
    start = pick.one_of(range(len(pick.loops) - 1))
    sch.fuse(*pick.loops[start : start + pick.one_of([2, 2, 3])], preserve_unit_iters=pick.flag())


@step(5)
def reorder(sch, pick):
    sch.reorder(*pick.rng.sample(pick.loops, pick.one_of(range(2, len(pick.loops) + 1))))


@step(2)
def tile_nest(sch, pick):
    """Split every loop and bring the inner halves inside, as a real kernel does."""
    pieces = [sch.split(loop, [None, pick.one_of([2, 3, 4, 8, 16])]) for loop in pick.loops[:3]]
    inner = pick.rng.sample([piece[1] for piece in pieces], len(pieces))
    for prepare in (
        lambda: sch.reorder(*(piece[0] for piece in pieces), *inner),
        lambda: sch.vectorize(pick.one_of(inner[-1:])),
        lambda: sch.unroll(pick.one_of(inner[-2:-1])),
    ):
        with contextlib.suppress(ScheduleError):
            prepare()


@step(2)
def skew(sch, pick):
    inner = pick.one_of(range(1, len(pick.loops)))
    sch.skew(pick.one_of(pick.loops[:inner]), pick.loops[inner], pick.one_of([1, 1, 2, -1]))


@step(1)
def shift(sch, pick):
    sch.shift(pick.loop(), pick.one_of([1, -1, 2, -3]))


@step(2)
def parallel(sch, pick):
    sch.parallel(pick.loop())


@step(4)
def vectorize(sch, pick):
    sch.vectorize(pick.one_of(pick.loops[-1:] if pick.flag() else pick.loops))


@step(2)
def unroll(sch, pick):
    sch.unroll(pick.loop())


@step(3)
def cache_read(sch, pick):
    consumers = [pick.block] if pick.flag() else None
    index = pick.read_index()
    name = block_reads(sch.get(pick.block))[index].buffer.name
    sch.cache_read(pick.block, pick.one_of([index, index, name]), pick.one_of(SCOPES), consumers)


@step(3)
def cache_write(sch, pick):
    consumers = sch.get_consumers(pick.block)[:1] if pick.rng.random() < 0.2 else None
    sch.cache_write(pick.block, pick.write_index(), pick.one_of(SCOPES), consumers)


@step(6)
def compute_at(sch, pick):
    block = pick.prefer(sch.get_consumers)
    sch.compute_at(block, pick.loop_of_one(sch.get_consumers(block)), pick.flag(), pick.one_of([-1, -1, -2]))


@step(5)
def reverse_compute_at(sch, pick):
    block = pick.prefer(sch.get_producers)
    loop = pick.loop_of_one(sch.get_producers(block))
    sch.reverse_compute_at(block, loop, pick.flag(), pick.one_of([-1, -1, -2]), legacy=pick.legacy())


@step(1)
def sampled_compute_at(sch, pick):
    block = pick.prefer(sch.get_consumers)
    sch.compute_at(block, sch.sample_compute_location(block), preserve_unit_loops=True)


@step(2)
def compute_inline(sch, pick):
    sch.compute_inline(pick.prefer(lambda block: sch.get_consumers(block) and sch.get(block).init is None))


@step(2)
def reverse_compute_inline(sch, pick):
    sch.reverse_compute_inline(pick.prefer(lambda block: sch.get_producers(block) and sch.get(block).init is None))


@step(3)
def decompose_reduction(sch, pick):
    sch.decompose_reduction(pick.prefer(lambda block: sch.get(block).init is not None), pick.loop())


@step(4)
def rfactor(sch, pick):
    pick.prefer(lambda block: sch.get(block).init is not None)
    block = sch.get(pick.block)
    pairs = zip(block.iters, block.bindings, strict=True)
    reduced = free_variables(*(binding for axis, binding in pairs if axis.kind is IterKind.REDUCE))
    loops = [loop for loop in pick.loops if sch.get(loop).var in reduced or pick.rng.random() < 0.1]
    if loops and pick.rng.random() < 0.3:  # Chunks of terms, or a loop of one iteration that no iterator uses.
        factors = pick.one_of([[None, 2], [None, 3], [1, None]])
        loops = sch.split(loops[0], factors, preserve_unit_iters=pick.flag())[:1]
    sch.rfactor(pick.one_of(loops), pick.one_of([0, -1]), legacy=pick.legacy())


@step(1)
def storage_align(sch, pick):
    sch.storage_align(pick.prefer(sch.get_consumers), pick.write_index(), 0, pick.one_of([4, 8]), pick.one_of([0, 1]))


@step(1)
def set_scope(sch, pick):
    sch.set_scope(pick.prefer(sch.get_consumers), pick.write_index(), "local")


@step(1)
def unroll_by_pragma(sch, pick):
    loop = pick.loop()
    sch.annotate(loop, "pragma_auto_unroll_max_step", pick.one_of([4, 16, 64]))
    sch.annotate(loop, "pragma_unroll_explicit", pick.one_of([1, 0]))
