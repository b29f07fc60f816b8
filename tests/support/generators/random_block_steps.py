"""Random steps that make or unmake blocks and sequences of loops, for `random_steps.STEPS`."""

import loopwright as lw
from loopwright.ir.analysis.declared_regions import block_writes
from loopwright.ir.expr import Load
from support.generators.random_steps import SCOPES, step

COPY = """
@T.prim_func
def copy(A: T.Buffer((2,), "{dtype}"), B: T.Buffer((2,), "{dtype}")):
    for i in range(2):
        B[{index}] = A[{index}]
"""


@step(2)
def tensorize(sch, pick):
    """Replace two elements of a copy by an intrinsic that copies them backwards."""
    block = pick.prefer(lambda block: isinstance(getattr(sch.get(block).body, "value", None), Load))
    dtype = pick.one_of(block_writes(sch.get(block))).buffer.dtype
    if lw.TensorIntrin.get(name := f"backwards_{dtype}", allow_missing=True) is None:
        lw.TensorIntrin.register(name, *(lw.parse(COPY.format(dtype=dtype, index=index)) for index in ("i", "1 - i")))
    sch.tensorize(sch.split(pick.one_of(pick.loops[-1:]), [None, 2])[1], name)


@step(3)
def blockize(sch, pick):
    sch.blockize(pick.loop(), preserve_unit_iters=pick.flag())


@step(1)
def blockize_neighbours(sch, pick):
    siblings = sch.get_child_blocks(pick.one_of([*pick.loops, "root"]))
    start = pick.one_of(range(len(siblings)))
    sch.blockize(siblings[start : start + pick.one_of([1, 2, 3])])


@step(2)
def loop_partition(sch, pick):
    factors = pick.one_of([[1], [2], [3, None], [None, 1], [1, 2], [1, None, 2], [4]])
    sch.loop_partition(pick.loop(), factors, preserve_unit_iters=pick.flag())


@step(3)
def merge(sch, pick):
    depth = pick.one_of(range(len(pick.loops)))
    own = sch.get(pick.loops[depth])
    others = [loop for block in pick.blocks for loop in sch.get_loops(block)[depth : depth + 1]]
    alike = [loop for loop in others if sch.get(loop) is not own and str(sch.get(loop).extent) == str(own.extent)]
    sch.merge(*sorted([pick.loops[depth], pick.one_of(alike)], key=lambda loop: pick.flag()))


@step(1)
def add_unit_loop(sch, pick):
    sch.add_unit_loop(pick.one_of([pick.block, *pick.loops]))


@step(1)
def reorder_block_iter_var(sch, pick):
    count = len(sch.get(pick.block).iters)
    sch.reorder_block_iter_var(pick.block, pick.rng.sample(range(count), count))


@step(2)
def read_at(sch, pick):
    sch.read_at(pick.loop(), pick.block, pick.read_index(), pick.one_of(SCOPES))


@step(2)
def write_at(sch, pick):
    sch.write_at(pick.loop(), pick.block, pick.write_index(), pick.one_of(SCOPES))


@step(2)
def fuse_reduction_epilogue(sch, pick):
    block = pick.prefer(lambda block: sch.get(block).init is not None and sch.get_consumers(block))
    sch.fuse_reduction_epilogue(block, pick.one_of(sch.get_consumers(block)))


@step(1)
def hide_access(sch, pick):
    side = pick.one_of(["read", "write"])
    sch.unsafe_hide_buffer_access(pick.block, side, [pick.read_index() if side == "read" else pick.write_index()])


@step(1)
def declare_a_false_region(sch, pick):
    index = pick.write_index()
    rank = len(block_writes(sch.get(pick.block))[index].buffer.shape)
    sch.annotate_buffer_access(pick.block, index, "write", lambda *iterators: (0,) * rank)


@step(1)
def widen_temporary(sch, pick):
    """`unsafe_set_dtype` keeps the result where the new type holds every value."""
    block, index = pick.prefer(sch.get_consumers), pick.write_index()
    buffer = block_writes(sch.get(block))[index].buffer
    kind = "f" if "float" in buffer.dtype else buffer.dtype[0]
    sch.unsafe_set_dtype(block, index, {"f": "float64", "i": "int64", "u": "uint64", "b": "uint8"}[kind])
