"""C = A @ B for a uint8 A and an int8 B, exactly, on the CPU's dot-product instructions.

One instruction multiplies the narrow integers that lie together in each 32-bit lane, and adds them up. So B is packed
into panels in which neighbouring k are neighbours in memory, and a tile of C stays in registers while k runs. A CPU
with no exact instruction for bytes has one for 16-bit pairs: there, A and B are widened once, as they are copied.
"""

import loopwright as lw
from loopwright.backends.target import Target


def schedule(sch: lw.Schedule, target: Target) -> None:
    lanes = target.lanes("int32")
    has_byte_dot = bool(target.features & {"avx512vnni", "avxvnni", "dotprod"})
    depth, intrinsic = (4, f"dot_{lanes}x4_u8i8i32") if has_byte_dot else (2, f"dot_{lanes}x2_i16i16i32")
    rows, columns = (6, 4 * lanes) if target.vector_registers == 32 else (6, 2 * lanes)

    # An intrinsic needs whole tiles. Where the sizes give none, the inputs are first copied into zeros.
    product = sch.get_block("C")
    sch.pad_einsum(product, [1, columns, depth])
    for pad in sch.get_producers(product):
        sch.decompose_padding(pad, sch.get_loops(pad)[0])
    unpad = sch.get_consumers(product)
    left, right = sch.cache_read(product, 0, "global"), sch.cache_read(product, 1, "global")
    tile = sch.cache_write(product, 0, "local")
    for copy in unpad:
        sch.reverse_compute_inline(copy)

    def panels(k, j):
        return j // columns, k // depth, j % columns, k % depth

    sch.transform_layout(right, ("write", 0), panels)
    sch.transform_block_layout(right, panels)
    if not has_byte_dot:  # int16 holds every byte, so this changes no result.
        sch.unsafe_set_dtype(left, 0, "int16")
        sch.unsafe_set_dtype(right, 0, "int16")

    i, j, k = sch.get_loops(product)
    strip, row = sch.split(i, [None, rows])
    panel, vector, lane = sch.split(j, [None, columns // lanes, lanes])
    step, element = sch.split(k, [None, depth])
    sch.reorder(panel, strip, step, row, vector, lane, element)
    sch.reverse_compute_at(tile, strip)
    sch.compute_at(right, panel)
    sch.parallel(panel)
    sch.parallel(sch.get_loops(left)[0])
    sch.unroll(row)
    sch.unroll(vector)
    sch.vectorize(sch.get_loops(tile)[-1])
    sch.vectorize(sch.fuse(*sch.get_loops(right)[-2:]))
    sch.vectorize(sch.get_loops(sch.decompose_reduction(product, step))[-1])
    sch.tensorize(lane, intrinsic)
