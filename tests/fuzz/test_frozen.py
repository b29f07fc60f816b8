"""Generated programs with random constants and random steps: frozen, they give the interpreter's results."""

import collections
import contextlib
import math
import random

import numpy as np

import loopwright as lw
from loopwright.backends.profiling.facts import inspect_nests
from loopwright.backends.runtime.signature import Signature
from loopwright.ir.analysis.constants import find_constant_part
from loopwright.ir.maps.parameter_layouts import in_original_layouts
from support.compiled import freezing
from support.generators.random_schedules import Case, results_of
from support.generators.random_steps import STEPS, Chooser, NotApplicable
from support.seeds import fuzz_seeds

SEEDS = fuzz_seeds(25)


def random_frozen_schedule(case, rng):
    inputs = [param for param in case.func.params if param not in Signature.of(case.func).outputs]
    sch = lw.Schedule(case.func.with_constants(*(param for param in inputs if rng.random() < 0.7)), seed=1)
    for step in rng.choices(STEPS, k=rng.randint(0, 8)):
        with contextlib.suppress(NotApplicable, lw.ScheduleError):
            step(sch, Chooser(sch, rng))
    return sch.mod["main"]


def test_frozen_kernels_keep_their_results_and_every_nest_has_facts():
    counts = collections.Counter()
    for seed in SEEDS:
        case = Case(rng := random.Random(seed))
        func = random_frozen_schedule(case, rng)
        call = in_original_layouts(freezing(lw.build(func)), case.func, func)
        for got, want in zip(results_of(call, case.inputs[0]), case.expected[0], strict=True):
            assert np.array_equal(got, want), f"seed {seed}:\n{func.script()}"
        counts["with constant stages"] += bool(find_constant_part(func).stages)
        for facts in inspect_nests(func, lw.parse_target("llvm")):
            assert 0 <= facts.serial_cycles <= facts.cycles < math.inf and 0 <= facts.lanes_used <= 1, f"seed {seed}"
    assert counts["with constant stages"] >= len(SEEDS) // 5, counts
