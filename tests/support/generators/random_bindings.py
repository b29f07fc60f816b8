"""Generated cases for the GPU: random steps with bound loops, run on a GPU or its simulator against the interpreter."""

import random
import re

import numpy as np

import loopwright as lw
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.ir.maps.parameter_layouts import in_original_layouts
from loopwright.ir.stmt import For, IterKind, statements
from loopwright.ir.visit import free_variables, walk
from loopwright.tuning.auto.gpu.rules import bind_the_rest
from loopwright.tuning.auto.space import DefaultSpace
from loopwright.tuning.search.decisions import drawn, run_space
from support.generators.random_kernels import run_kernel_seed
from support.generators.random_schedules import Case, results_of, summary_of
from support.generators.random_steps import STEPS, Chooser, NotApplicable
from support.gpu import GPU

SIMULATOR = GpuTarget(is_simulated=True)
#: The schedules that the back end may refuse, each with a way out.
REFUSALS = re.compile(
    "differ in extent|different blocks may touch|must wait for each other|cannot be launched|shared memory"
)
_AXES = ["blockIdx.x", "blockIdx.y", "threadIdx.x", "threadIdx.x", "threadIdx.y", "vthread.x", "vthread.y"]


def bind_any_loop(sch, pick, sizes):
    sch.bind(pick.loop(), pick.one_of(_AXES))


def bind_a_piece(sch, pick, sizes):
    axis = pick.one_of(list(sizes))
    sch.bind(sch.split(pick.loop(), [None, sizes[axis]])[1], axis)


def bind_a_grid(sch, pick, sizes):
    loops = pick.loops[: pick.one_of([1, 2])]
    loop = sch.fuse(*loops) if len(loops) > 1 else pick.one_of(loops)
    axes = pick.rng.sample(list(sizes), pick.one_of([0, 1, 1, 2]))
    pieces = sch.split(loop, [None, *(sizes[axis] for axis in axes)]) if axes else [loop]
    for piece, axis in zip(pieces, ["blockIdx.x", *axes], strict=True):
        sch.bind(piece, axis)


def fold_across_threads(sch, pick, sizes):
    block = sch.get(pick.prefer(lambda each: any(x.kind is IterKind.REDUCE for x in sch.get(each).iters)))
    pairs = zip(block.iters, block.bindings, strict=True)
    reduced = free_variables(*(binding for axis, binding in pairs if axis.kind is IterKind.REDUCE))
    loop, axis = pick.one_of([x for x in pick.loops if sch.get(x).var in reduced]), pick.one_of(list(sizes)[:2])
    sch.bind(loop if pick.rng.random() < 0.3 else sch.split(loop, [None, sizes[axis]])[1], axis)


def fetch_together(sch, pick, sizes):
    loop = pick.loop()
    copy = sch.cache_read(pick.block, pick.read_index(), pick.one_of(["shared", "shared", "local"]), [pick.block])
    sch.compute_at(copy, loop)
    _spread(sch, pick, sizes, copy, loop)
    if pick.flag():
        sch.annotate(loop, "prefetch", 1)


def produce_together(sch, pick, sizes):
    block = pick.prefer(sch.get_consumers)
    loop = pick.loop_of_one(sch.get_consumers(block))
    if pick.flag():
        sch.set_scope(block, 0, pick.one_of(["shared", "shared", "local"]))
    sch.compute_at(block, loop)
    _spread(sch, pick, sizes, block, loop)


def write_back(sch, pick, sizes):
    loop = pick.loop()
    copy = sch.cache_write(pick.block, pick.write_index(), pick.one_of(["shared", "local"]))
    sch.reverse_compute_at(copy, loop)
    _spread(sch, pick, sizes, copy, loop)


def _spread(sch, pick, sizes, block, parent):
    """Share the block's own loops, which lie inside `parent`, among threads."""
    loops = sch.get_loops(block)
    own = loops[[sch.get(loop).var for loop in loops].index(sch.get(parent).var) + 1 :]
    if own and pick.rng.random() < 0.8:
        axes = pick.rng.sample(list(sizes)[:2], pick.one_of([1, 1, 2]))
        whole = sch.fuse(*own) if len(own) > 1 and pick.flag() else pick.one_of(own)
        pieces = sch.split(whole, [None, *(sizes[axis] for axis in axes), pick.one_of([1, 2, 4])])
        for piece, axis in zip(pieces[1:], axes, strict=False):
            sch.bind(piece, axis)
        sch.vectorize(pieces[-1])


_BINDINGS = [bind_any_loop, bind_a_piece, bind_a_grid, bind_a_grid, write_back]
_BINDINGS += [fold_across_threads, fetch_together, produce_together] * 2


class GpuCase(Case):
    """One in five takes a random candidate of the GPU's search space, which must always build."""

    def _take_steps(self):
        rng = self.rng
        self.is_searched = rng.random() < 0.2
        if self.is_searched:
            self._attempting = "the search space"
            self.sch = run_space(self.func, DefaultSpace(SIMULATOR), drawn, seed=rng.randrange(1, 1000))
            return
        self.sch = lw.Schedule(self.func, seed=rng.randrange(1, 1000))  # The CPU's cases verify the state.
        sizes = {"threadIdx.x": rng.choice([2, 3, 4, 8, 20]), "threadIdx.y": rng.choice([2, 3]), "vthread.x": 2}
        for _ in range(rng.randint(2, 10)):
            step = rng.choice(_BINDINGS if rng.random() < 0.75 else STEPS)
            self._attempting = step.__name__
            try:
                step(self.sch, Chooser(self.sch, rng), *[sizes] * (step in _BINDINGS))
                self.counts[step.__name__, True] += 1
            except lw.ScheduleError:
                self.counts[step.__name__, False] += 1
            except NotApplicable:
                continue

    def find_fault(self, sch):
        sch = sch.copy()
        try:
            for block in sch.get_child_blocks(sch.get_block("root")):
                bind_the_rest(sch, block, SIMULATOR)
            kernel = lw.build(sch, GPU)
            kernel.source("ptx")
            call = in_original_layouts(kernel, self.func, sch.mod["main"])
            for given, expected in zip(self.inputs, self.expected, strict=True):
                for param, got, want in zip(self.func.params, results_of(call, given), expected, strict=True):
                    if not np.array_equal(got, want):
                        return f"on a GPU, a wrong result\nin {param.name}, for shapes {[a.shape for a in given]}"
        except lw.LoopwrightError as error:
            is_unbound = "has no loop bound" in str(error) and not _has_blocks_throughout(sch)
            if not is_unbound and (self.is_searched or not REFUSALS.search(str(error))):
                return f"on a GPU, {summary_of(error)}"
            self.counts["build for a GPU", False] += 1
        except Exception as error:
            return f"on a GPU, {summary_of(error)}"
        else:
            self.counts["build for a GPU", True] += 1
        return None


def _has_blocks_throughout(sch):
    """A nest of plain statements has no handle, so nothing can bind it."""
    nests = statements(sch.mod["main"].body.body)
    return all(any(hasattr(stmt, "iters") for stmt in walk(nest)) for nest in nests if isinstance(nest, For))


def run_gpu_seed(seed):
    """The counts of one case, and its failure or None. Every third is a hand-written kernel."""
    if seed % 3 == 2:
        return run_kernel_seed(seed)
    case, failure = GpuCase(random.Random(seed)), None
    try:
        case.run()
    except AssertionError as error:
        failure = str(error)
    return case.counts, failure
