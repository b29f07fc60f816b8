"""Random steps that normalize nests or take them apart, for `random_steps.STEPS`."""

from loopwright.ir.analysis.declared_regions import block_reads, block_writes
from loopwright.ir.stmt import For, IterKind, Seq
from loopwright.ir.visit import size_variables, walk
from loopwright.schedule.rewrite.sums import find_sum_of_products
from support.generators.random_steps import SCOPES, NotApplicable, step


@step(1)
def make_blocks(sch, pick):
    if not sch.make_blocks(pick.prefer(lambda block: any(isinstance(stmt, For) for stmt in walk(sch.get(block))))):
        raise NotApplicable


@step(3)
def distribute(sch, pick):
    loops = [loop for block in pick.blocks for loop in sch.get_loops(block)]
    sch.distribute(pick.one_of([loop for loop in loops if isinstance(sch.get(loop).body, Seq)]))


@step(2)
def cache_load(sch, pick):
    sch.cache_load(pick.block, pick.read_index(), pick.one_of([0, 0, 1]), pick.one_of(SCOPES))


@step(2)
def cache_inplace_at(sch, pick):
    def updated(block):
        written = [region.buffer for region in block_writes(sch.get(block))]
        return [number for number, region in enumerate(block_reads(sch.get(block))) if region.buffer in written]

    block = pick.prefer(updated)
    sch.cache_inplace_at(pick.loop(), block, pick.one_of(updated(block)), pick.one_of(SCOPES))


@step(4)
def version(sch, pick):
    depth = pick.one_of([0, *range(len(pick.loops))] if pick.loops else [])
    sizes = [var.name for var in size_variables(sch.mod["main"])]
    names = sizes * 2 + [sch.get(loop).var.name for loop in pick.loops[:depth]]
    forms = [
        "{} > 0",
        "{} > 0",
        "{} <= 4",
        "{} == 1",
        "{} % 2 == 0",
        "{} % 4 == 1",
        "{} != 2",
        "{} < {}",
        "{} * {} < 9",
    ]
    parts = [pick.one_of(forms).format(pick.one_of(names), pick.one_of(names)) for _ in range(pick.one_of([1, 1, 2]))]
    later = [loop for block in sch.get_consumers(pick.block) for loop in sch.get_loops(block)[depth : depth + 1]]
    through = pick.one_of(later) if later and pick.flag() else None
    sch.version(pick.loops[depth], pick.one_of([" and ", " and ", " or "]).join(parts), through)


@step(1)
def split_bounded(sch, pick):
    loop, _ = sch.version(loop := pick.loop(), f"{sch.get(loop).extent} <= 4")
    sch.split(loop, [2, 2])


@step(2)
def factor_product(sch, pick):
    def count(block):
        found = find_sum_of_products(sch.get(block))
        return len(found.factors) if found else 0

    block = pick.prefer(lambda block: count(block) > 1)
    sch.factor_product(block, pick.rng.sample(range(count(block)), pick.one_of(range(1, count(block) + 1))))


@step(1)
def skip_unused(sch, pick):
    def is_masked(block):
        return any(word in str(sch.get(each)) for each in sch.get_consumers(block) for word in ("if", "T.where"))

    sch.skip_unused(pick.prefer(is_masked), pick.one_of(pick.loops[-2:]))


@step(3)
def split_at(sch, pick):
    depth = pick.one_of(range(len(pick.loops)))
    names = [var.name for var in size_variables(sch.mod["main"])] + [sch.get(x).var.name for x in pick.loops[:depth]]
    form = pick.one_of(["{}", "{} + 1", "{} * 2 - 1", "3 - {}", "{} // 2"])
    sch.split_at(pick.loops[depth], form.format(pick.one_of([*names, "2"])))


@step(2)
def expand_buffer(sch, pick):
    sch.expand_buffer(pick.block, pick.loop())


@step(2)
def privatize(sch, pick):
    block = pick.prefer(lambda block: any(it.kind is IterKind.REDUCE for it in sch.get(block).iters))
    sch.privatize(block, pick.loop())
