"""Carrying out the `meta_schedule.*` requests that a search leaves on the root block and on copies to shared memory.

MetaSchedule turns them into ordinary steps after EnterPostproc, so a trace that is cut there has only the requests.
This makes such steps again. They are hints: a step that the program does not allow is left out.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from loopwright.ir.arith.index import Index, to_index
from loopwright.ir.dtypes import size_in_bytes
from loopwright.ir.expr import Buffer, Load, Var, find_constant
from loopwright.ir.stmt import Block, For, ForKind, IRModule, IterKind, PrimFunc, Seq, Stmt, Store
from loopwright.ir.visit import free_variables, own_expressions, walk, walk_expr
from loopwright.schedule.errors import Refusal
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.schedule import Schedule

_PREFIX = "meta_schedule."
_REQUESTS = ("parallel", "vectorize", "unroll_explicit", "unroll_implicit")
_FETCH = _PREFIX + "cooperative_fetch"
_WARP_SIZE = 32
#: A wider vector loop is only slower to build.
_MAX_LANES = 1024


def has_requests(program: PrimFunc | IRModule) -> bool:
    functions = program.functions.values() if isinstance(program, IRModule) else [program]
    return any(_root_requests(func) or _has_fetch(func.body) for func in functions)


def carry_out_requests(sch: Schedule) -> None:
    """Share out copies, parallelize, vectorize, unroll and decompose as the blocks ask, and remove the requests."""
    if not has_requests(sch.mod):
        return
    if not any(inst.kind.name == "EnterPostproc" for inst in sch.trace.insts):
        sch.enter_postproc()
    for name in sch.mod:
        if has_requests(sch.mod[name]):
            with _if_allowed(sch):
                _schedule_function(sch, name)


def _root_requests(func: PrimFunc) -> dict[str, object]:
    annotations = func.body.annotations
    return {key: annotations[_PREFIX + key] for key in _REQUESTS if _PREFIX + key in annotations}


def _has_fetch(stmt: Stmt) -> bool:
    return any(isinstance(inner, Block) and _FETCH in inner.annotations for inner in walk(stmt))


def _as_limit(value: object) -> int:
    """A request's number, or 0 if it asks for nothing."""
    return value if isinstance(value, int) and value > 0 else 0


def _schedule_function(sch: Schedule, name: str) -> None:
    requests, root = _root_requests(sch.mod[name]), sch.get_block("root", name)
    for key in requests:
        sch.unannotate(root, _PREFIX + key)
    _share_fetches(sch, root)
    blocks = sch.get_child_blocks(root)
    for block in blocks:
        _schedule_block(sch, block, {key: limit for key, value in requests.items() if (limit := _as_limit(value))})
    for block in blocks:
        _decompose(sch, block)


def _share_fetches(sch: Schedule, handle: BlockRV) -> None:
    """Carry out `cooperative_fetch` on a block and on those inside it."""
    if _FETCH in (block := sch.get(handle)).annotations:
        sch.unannotate(handle, _FETCH)
        with _if_allowed(sch):
            _share_fetch(sch, handle, _as_limit(block.annotations[_FETCH]))
    if _has_fetch(block.body):
        for child in sch.get_child_blocks(handle):
            _share_fetches(sch, child)


def _share_fetch(sch: Schedule, handle: BlockRV, width: int) -> None:
    """Divide the innermost loop of a copy among the threads of its launch, `width` elements at a time."""
    threads = _count_threads(sch, handle)
    if not threads or not (loops := sch.get_loops(handle)) or sch.get(loops[-1]).kind is not ForKind.SERIAL:
        return
    extent = find_constant(sch.get(loops[-1]).extent)
    is_narrow = all(size_in_bytes(buffer.dtype) <= 4 for buffer, _ in _accesses(sch.get(handle)))
    lanes = [width] if width > 1 and extent and extent % width == 0 and is_narrow else []
    _, *pieces = sch.split(loops[-1], [None, *threads.values(), *lanes])
    if lanes:
        with _if_allowed(sch):
            sch.vectorize(pieces[-1])
    for axis, piece in reversed(list(zip(threads, pieces, strict=False))):
        sch.bind(piece, axis)


def _count_threads(sch: Schedule, handle: BlockRV) -> dict[str, int]:
    """The threads of the launch that a block stands in, along each of its axes, the outermost first."""
    loops = sch.state.loops_around(sch.block_sref(handle))
    found: dict[str | None, int] = {}
    for stmt in walk(loops[0]) if loops else ():
        if isinstance(stmt, For):
            found[stmt.thread] = max(found.get(stmt.thread, 0), find_constant(stmt.extent) or 0)
        elif isinstance(stmt, Block) and stmt.annotations.get("warp_execution"):
            found.setdefault("threadIdx.x", _WARP_SIZE)
    return {axis: found[axis] for axis in ("threadIdx.z", "threadIdx.y", "threadIdx.x") if found.get(axis)}


@contextlib.contextmanager
def _if_allowed(sch: Schedule) -> Iterator[None]:
    """Make all the steps in the context, or none."""
    with contextlib.suppress(Refusal), sch.atomic():
        yield


def _schedule_block(sch: Schedule, handle: BlockRV, limits: dict[str, int]) -> None:
    handles = sch.get_loops(handle)
    if not handles:
        return
    block, loops = sch.get(handle), [sch.get(loop) for loop in handles]
    reducing = _reducing_variables(block)
    outer = _count_parallel(loops, reducing, limits.get("parallel", 0))
    width = min(limits.get("vectorize", 0), _MAX_LANES)
    contiguous = _count_contiguous(block, loops, reducing) if width else 0
    inner = _count_within(loops[len(loops) - contiguous :], width) if width else 0
    if outer and contiguous == len(loops):
        with _if_allowed(sch):
            tiles, lanes = sch.split(sch.fuse(*handles), [None, width])
            sch.parallel(tiles)
            sch.vectorize(lanes)
            handles, outer, inner = [tiles], 0, 0
    outer = min(outer, len(loops) - inner)
    if outer:
        with _if_allowed(sch):
            sch.parallel(fused := sch.fuse(*handles[:outer]))
            handles[0] = fused
    if inner:
        with _if_allowed(sch):
            sch.vectorize(fused := sch.fuse(*handles[-inner:]))
            handles[-inner] = fused
    if reducing:
        _request_unrolling(sch, handles[0], limits)


def _request_unrolling(sch: Schedule, loop: LoopRV, limits: dict[str, int]) -> None:
    if steps := limits.get("unroll_explicit") or limits.get("unroll_implicit"):
        with _if_allowed(sch):
            sch.annotate(loop, "pragma_auto_unroll_max_step", steps)
            sch.annotate(loop, "pragma_unroll_explicit", int("unroll_explicit" in limits))


def _decompose(sch: Schedule, handle: BlockRV) -> None:
    """Move a reduction's init out to its outermost reduction loop, unless threads share the reduction."""
    if (block := sch.get(handle)).init is None:
        return
    reducing = _reducing_variables(block)
    with _if_allowed(sch):
        loops = sch.get_loops(handle)
        inner = [loop for loop in loops if sch.get(loop).var in reducing]
        if inner and not any(sch.get(loop).thread for loop in inner):
            sch.decompose_reduction(handle, inner[0])


def _reducing_variables(block: Block) -> set[Var]:
    bindings = zip(block.iters, block.bindings, strict=True)
    return {var for axis, binding in bindings if axis.kind is not IterKind.SPATIAL for var in free_variables(binding)}


def _is_free(loop: For, reducing: set[Var]) -> bool:
    return loop.kind is not ForKind.THREAD_BINDING and not loop.annotations and loop.var not in reducing


def _count_parallel(loops: Sequence[For], reducing: set[Var], jobs: int) -> int:
    """The outer spatial loops, up to the one that takes their product past `jobs` or that holds several statements."""
    count, product = 0, 1
    for loop in loops if jobs else ():
        if not _is_free(loop, reducing):
            break
        extent = find_constant(loop.extent)
        count, product = count + 1, product * (jobs + 1 if extent is None else extent)
        if product > jobs or isinstance(loop.body, Seq):
            break
    return count if product > 1 else 0


def _count_within(loops: Sequence[For], width: int) -> int:
    """How many of the innermost `loops` have a product of at most `width`; 0 if that product is 1."""
    extents = [find_constant(loop.extent) or width + 1 for loop in loops]
    count = max(count for count in range(len(loops) + 1) if math.prod(extents[len(loops) - count :]) <= width)
    return count if math.prod(extents[len(loops) - count :]) > 1 else 0


def _count_contiguous(block: Block, loops: Sequence[For], reducing: set[Var]) -> int:
    """The innermost spatial loops that hold only this block, and that fuse with each access keeping one stride."""
    expected = dict.fromkeys(_accesses(block), 0)
    for count, loop in enumerate(reversed(loops)):
        extent = find_constant(loop.extent)
        if not _is_free(loop, reducing) or loop.kind is not ForKind.SERIAL or isinstance(loop.body, Seq) or not extent:
            return count
        for access, step in expected.items():
            if stride := _find_stride(*access, loop.var):
                if step not in (0, stride):
                    return count
                expected[access] = stride * extent
    return len(loops)


def _accesses(block: Block) -> Iterator[tuple[Buffer, tuple[Index, ...]]]:
    """Each access of the block's body, in terms of the loops around it."""
    bound = {axis.var: to_index(binding) for axis, binding in zip(block.iters, block.bindings, strict=True)}
    for stmt in walk(block.body):
        loads = [node for expr in own_expressions(stmt) for node in walk_expr(expr) if isinstance(node, Load)]
        accesses: Sequence[Load | Store] = (*loads, stmt) if isinstance(stmt, Store) else loads
        for access in accesses:
            yield access.buffer, tuple(to_index(index).substitute(bound) for index in access.indices)


def _find_stride(buffer: Buffer, indices: Sequence[Index], var: Var) -> int | None:
    """How many elements an access moves when `var` grows by one, if that is a constant."""
    stride, scale = 0, 1
    for index, size in zip(reversed(indices), reversed(buffer.shape), strict=True):
        step = index.terms.get(var, 0)
        if var in (index - to_index(var) * step).variables or (step and not scale):
            return None
        stride, scale = stride + step * scale, scale * (find_constant(size) or 0)
    return stride
