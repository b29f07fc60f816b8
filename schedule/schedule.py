"""`Schedule`: the base methods, and one line for each primitive."""

from loopwright.schedule.base import ScheduleBase
from loopwright.schedule.primitives import annotate as annotations
from loopwright.schedule.primitives import blockize as blocks
from loopwright.schedule.primitives import (
    cache,
    cache_at,
    compute_location,
    decompose,
    epilogue,
    getters,
    inline,
    layout,
    loop_kinds,
    loop_sequences,
    loops,
    retype,
    rolling,
    sampling,
    signature,
)
from loopwright.schedule.primitives import cache_index as tables
from loopwright.schedule.primitives import cache_inplace as inplace
from loopwright.schedule.primitives import cache_load as loads
from loopwright.schedule.primitives import compute_at as moves
from loopwright.schedule.primitives import decompose_padding as interiors
from loopwright.schedule.primitives import distribute as fission
from loopwright.schedule.primitives import expand_buffer as expansion
from loopwright.schedule.primitives import factor_product as products
from loopwright.schedule.primitives import make_blocks as bare_statements
from loopwright.schedule.primitives import pad_einsum as padding
from loopwright.schedule.primitives import privatize as private_copies
from loopwright.schedule.primitives import reindex as reindexing
from loopwright.schedule.primitives import rfactor as factoring
from loopwright.schedule.primitives import skew as skewing
from loopwright.schedule.primitives import skip_unused as skipping
from loopwright.schedule.primitives import slide as sliding
from loopwright.schedule.primitives import split_at as cutting
from loopwright.schedule.primitives import split_phases as polyphase
from loopwright.schedule.primitives import tensorize as intrinsics
from loopwright.schedule.primitives import version as versions
from loopwright.trace.legacy import LEGACY, find_needed
from loopwright.trace.trace import Trace


class Schedule(ScheduleBase):
    """A program under transformation, with the trace of the steps so far.

    Each primitive either keeps the program's results, or raises a ScheduleError and changes nothing. Primitives take
    and return handles to blocks, loops and sampled integers. A block may also be given by its name.
    """

    sample_categorical = sampling.sample_categorical
    sample_perfect_tile = sampling.sample_perfect_tile
    sample_partitioned_tile = sampling.sample_partitioned_tile
    enter_postproc = sampling.enter_postproc
    get_block = getters.get_sblock
    get_sblock = getters.get_sblock
    get_loops = getters.get_loops
    get_child_blocks = getters.get_child_blocks
    get_producers = getters.get_producers
    get_consumers = getters.get_consumers
    get_output_blocks = getters.get_output_blocks
    sample_compute_location = compute_location.sample_compute_location
    split = loops.split
    fuse = loops.fuse
    reorder = loops.reorder
    skew = skewing.skew
    shift = skewing.shift
    parallel = loop_kinds.parallel
    vectorize = loop_kinds.vectorize
    unroll = loop_kinds.unroll
    bind = loop_kinds.bind
    cache_read = cache.cache_read
    cache_write = cache.cache_write
    compute_at = moves.compute_at
    reverse_compute_at = moves.reverse_compute_at
    compute_inline = inline.compute_inline
    reverse_compute_inline = inline.reverse_compute_inline
    skip_unused = skipping.skip_unused
    decompose_reduction = decompose.decompose_reduction
    rfactor = factoring.rfactor
    privatize = private_copies.privatize
    factor_product = products.factor_product
    split_phases = polyphase.split_phases
    annotate = annotations.annotate
    unannotate = annotations.unannotate
    storage_align = annotations.storage_align
    set_scope = annotations.set_scope
    transform_layout = layout.transform_layout
    transform_block_layout = layout.transform_block_layout
    reindex = reindexing.reindex
    reindex_cache_read = reindexing.reindex_cache_read
    reindex_cache_write = reindexing.reindex_cache_write
    cache_inplace = inplace.cache_inplace
    cache_inplace_at = inplace.cache_inplace_at
    cache_load = loads.cache_load
    cache_index = tables.cache_index
    pad_einsum = padding.pad_einsum
    decompose_padding = interiors.decompose_padding
    can_decompose_padding = interiors.can_decompose_padding
    rolling_buffer = rolling.rolling_buffer
    slide = sliding.slide
    make_blocks = bare_statements.make_blocks
    blockize = blocks.blockize
    tensorize = intrinsics.tensorize
    add_unit_loop = loop_sequences.add_unit_loop
    loop_partition = loop_sequences.loop_partition
    merge = loop_sequences.merge
    distribute = fission.distribute
    split_at = cutting.split_at
    expand_buffer = expansion.expand_buffer
    version = versions.version
    read_at = cache_at.read_at
    write_at = cache_at.write_at
    fuse_reduction_epilogue = epilogue.fuse_reduction_epilogue
    reorder_block_iter_var = signature.reorder_block_iter_var
    unsafe_hide_buffer_access = signature.unsafe_hide_buffer_access
    unsafe_set_dtype = retype.unsafe_set_dtype
    annotate_buffer_access = signature.annotate_buffer_access
    set_axis_separator = signature.set_axis_separator


@find_needed.register
def _find_needed(trace: Trace) -> list[bool]:
    assert trace.program is not None
    trace.apply_to_schedule(sch := Schedule(trace.program, seed=0))
    return [bool(inst.arguments.get(LEGACY)) for inst in sch.trace.insts]
