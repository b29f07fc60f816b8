"""One generated case of the CPU scheduler: a program, the model's schedule and random ones, and the interpreter."""

import collections
import contextlib
import functools
import json
import random
import re
import sys
import traceback
import warnings
from unittest import mock

import attrs
import numpy as np

import loopwright as lw
from loopwright.backends.runtime.signature import Signature
from loopwright.backends.targets.cpu import find_obstacle
from loopwright.ir.arith.size_equations import find_value
from loopwright.ir.expr import Buffer
from loopwright.ir.stmt import For
from loopwright.ir.visit import free_variables
from loopwright.tuning.auto.choices import sample_option
from loopwright.tuning.auto.space import DefaultSpace
from loopwright.tuning.search.decisions import drawn, run_space
from support.compiled import freezing, small_numbers
from support.generators.auto import random_graphs, random_recurrences
from support.generators.auto.program_writer import Writer
from support.generators.random_programs import random_program
from support.generators.random_schedules import results_of, summary_of
from support.generators.random_statements import random_plain_program, random_repeated_stages
from support.loop_nests import SIZE, random_nest

#: The scheduler's constants that say how much work is worth a thread, a search or a tile, and what each is divided by.
_SHRINKING = {
    "LAUNCH_CYCLES": 100,
    "_NEGLIGIBLE": 300,
    "_LAUNCH_WORK": 100,
    "_REAL_WORK": 100,
    "LIKELY_SIZE": 27,
    "_ENOUGH_POINTS": 1000,
    "_SLIDING_ROWS": 16,
    "_STRIP_ROWS": 16,
    "RAMP_BYTES": 16,
    "_PAGE_BYTES": 16,
    "_STAGE_CYCLES": 4,
    "_PIECE": 8,
    "_JAMMED": 2,
}
#: The most work in a program at full size.
_MOST_ITERATIONS = 60_000_000
_CPUS = ("native", "native", "native", "generic", "haswell", "skylake-avx512", "sapphirerapids", "neoverse-v1")


def _scheduler_modules():
    return [module for name, module in sys.modules.items() if name.startswith("loopwright.tuning.auto.")]


@contextlib.contextmanager
def miniature_scheduler():
    """The scheduler treats a program of some thousand points as it would a large one, and offers bad plans too."""
    unknown = set(_SHRINKING)
    with contextlib.ExitStack() as patches:
        for module in _scheduler_modules():
            for name in _SHRINKING.keys() & vars(module).keys():
                patches.enter_context(mock.patch.object(module, name, max(vars(module)[name] // _SHRINKING[name], 1)))
                unknown.discard(name)
        assert not unknown, f"the scheduler no longer has the constants {unknown}"
        patches.enter_context(mock.patch("loopwright.tuning.auto.cpu.nests.separating._TILES", (2, 4)))
        patches.enter_context(mock.patch("loopwright.tuning.auto.choices._WORST_OPTION", 10))
        yield


@contextlib.contextmanager
def recording_options(sampled):
    """Adds the class name of each plan, grouping and rewrite that the scheduler samples to the set `sampled`."""

    def record(*arguments):
        sampled.add(type(option := sample_option(*arguments)).__name__)
        return option

    with contextlib.ExitStack() as patches:
        for module in filter(lambda module: hasattr(module, "sample_option"), _scheduler_modules()):
            patches.enter_context(mock.patch.object(module, "sample_option", record))
        yield


def random_target(rng, l1_sizes):
    target, l1 = lw.parse_target(f"llvm -mcpu={rng.choice(_CPUS)}"), rng.choice(l1_sizes)
    return attrs.evolve(target, l1_bytes=l1, l2_bytes=4 * l1, l3_bytes=16 * l1, cores=rng.choice([1, 2, 2, 3, 4]))


def _iterations(stmt, sizes):
    """At most how often its statements run. A bound that depends on more than sizes counts as the loop around it."""

    def count(stmt, outer):
        if not isinstance(stmt, For):
            return max(sum(count(child, outer) for child in stmt.children), 1)
        extent = find_value(
            stmt.extent, {var: sizes[var.name] for var in free_variables(stmt.extent) if var.name in sizes}
        )
        extent = outer if extent is None else extent
        return extent * count(stmt.body, extent)

    return count(stmt, 1)


def _written(family):
    def generate(rng, scale=1):
        writer = Writer(rng, scale)
        func = writer.finish(*family(writer))
        if scale > 1 and _iterations(func.body, writer.symbols) > _MOST_ITERATIONS:
            return generate(rng, scale * 2 // 3)
        return func, writer.inputs(func)

    return generate


def _odd_stages(rng, generate=random_program):
    program = generate(rng)
    return lw.parse(program.text), [program.arguments(rng, turn > 1) for turn in range(3 if program.symbols else 1)]


def _odd_loops(rng):
    text = random_nest(rng.randrange(1 << 30)).script()
    func = lw.parse(re.sub(r"T\.(vectorized|parallel|unroll)\(", "T.serial(", text))
    arrays = [small_numbers((SIZE, SIZE), param.dtype, seed) for seed, param in enumerate(func.params[:-1])]
    return func, [[*arrays, rng.choice([0, 5, 29])]]


_GRAPHS = ("stencil_pipeline", "attention", "convolution", "layers", "einsum", "long_reduction")
_RECURRENCES = ("time_loop", "wavefront", "solver", "shared_loops", "sparse_rows", "scan", "histogram")
_RECURRENCES += ("small_problems", "sweep_in_place")
#: Each gives a function and some sets of arguments for it.
FAMILIES = {
    **{name: _written(getattr(random_graphs, name)) for name in _GRAPHS},
    **{name: _written(getattr(random_recurrences, name)) for name in _RECURRENCES},
    "odd_stages": _odd_stages,
    "odd_loops": _odd_loops,
    "plain_statements": functools.partial(_odd_stages, generate=random_plain_program),
    "repeated_stages": functools.partial(_odd_stages, generate=random_repeated_stages),
}
_TURNS = [*FAMILIES, "stencil_pipeline", "odd_stages", "odd_stages", "layers", "small_problems"]


class AutoCase:
    """`counts` has the number of schedules with each kind of instruction, sampled option and feature of a program.

    A case that `is_large` meets the scheduler as it is. It is too long to interpret, so its reference is the kernel of
    the unscheduled program.
    """

    def __init__(self, family, seed, is_large=False):
        self.rng = rng = random.Random(seed)
        func, self.inputs = FAMILIES[family](rng, 40) if is_large else FAMILIES[family](rng)
        reference = lw.build(func) if is_large else functools.partial(lw.interpret, func)
        self.expected = [results_of(reference, given) for given in self.inputs]
        self._scheduler = contextlib.nullcontext if is_large else miniature_scheduler
        arrays = [each for each in func.params if isinstance(each, Buffer) and each not in Signature.of(func).outputs]
        self.func = func.with_constants(*(x for x in arrays if rng.random() < 0.6)) if rng.random() < 0.3 else func
        self.target = random_target(rng, [2**14, 2**15] if is_large else [256, 512, 2048])
        self.counts, self._seen = collections.Counter(), set()
        self._doing, self._sch, self._sampled = "", None, set()

    def run(self, draws):
        """Raises AssertionError with all that is needed to repeat a failure."""
        try:
            with self._scheduler(), recording_options(self._sampled), warnings.catch_warnings():
                warnings.simplefilter("ignore", lw.PerformanceWarning)
                self._check("auto_schedule", lambda: lw.auto_schedule(self.func, self.target))
                space = DefaultSpace(self.target)
                for turn in range(draws):
                    policy = self._uniform if turn % 2 == 0 else drawn
                    self._check("a draw", lambda: run_space(self.func, space, policy, seed=turn + 1))  # noqa: B023
        except Exception as error:
            steps = "\n".join(self._sch.trace.as_python()) if self._sch else traceback.format_exc(-8)
            cause = f"{self._doing}, {summary_of(error)}"
            raise AssertionError(f"{cause}\n{self.target!r}\n\n{self.func.script()}\n\n{steps}") from error

    def _uniform(self, site):
        return self.rng.choice(site.candidates)

    def _check(self, name, schedule):
        self._doing, self._sch = name, None
        self._sampled.clear()
        self._sch = sch = schedule()
        if (text := sch.mod.script()) in self._seen:
            return
        self._seen.add(text)
        self._doing = "the replay"
        _check_trace(sch, self.func)
        self._doing = "the kernel"
        kernel = lw.build(sch, self.target)
        if find_obstacle(self.target):  # Another CPU's code cannot run here, but its schedule can.
            kernel = lw.build(sch)
        for call in (kernel, freezing(kernel))[: 1 + bool(self.func.constants)]:
            for given, expected in zip(self.inputs, self.expected, strict=True):
                _check_results(self.func, results_of(call, given), expected)
        features = {"schedules", *["symbolic"] * (len(self.inputs) > 1), *["frozen"] * bool(self.func.constants)}
        features |= {f"option {name}" for name in self._sampled}
        self.counts.update(features | {inst.kind.name for inst in sch.trace.insts if not inst.kind.pure})


def _check_trace(sch, func):
    lw.Trace.from_json(json.loads(json.dumps(sch.trace.as_json()))).apply_to_schedule(again := lw.Schedule(func))
    assert again.mod.script() == sch.mod.script(), "the saved trace gives another program"


def _check_results(func, results, expected):
    for param, got, want in zip(func.params, results, expected, strict=True):
        assert np.array_equal(got, want), f"a wrong result in {param.name}, for shapes {list(map(np.shape, results))}"


def run_auto_seed(seed, draws=3, is_large=False):
    """The counts of one case, in the form that a campaign adds up, and its failure or None."""
    turns = [*_GRAPHS, *_RECURRENCES, "stencil_pipeline", "time_loop"] if is_large else _TURNS
    case = AutoCase(turns[seed % len(turns)], seed, is_large)
    try:
        case.run(draws)
        failure = None
    except AssertionError as error:
        failure = str(error)
    return {(name, True): count for name, count in case.counts.items()}, failure
