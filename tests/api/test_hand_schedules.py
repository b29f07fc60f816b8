"""The hand schedules in examples/ keep their programs' results, at sizes that no tile divides and for any CPU."""

import importlib
from pathlib import Path

import pytest

import loopwright as lw
from support.suite import SMALL_PROGRAMS


@pytest.mark.parametrize("name", SMALL_PROGRAMS)
@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=skylake-avx512", "llvm -mcpu=neoverse-n1"])
def test_a_hand_schedule_keeps_the_result(name, target, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    sch = lw.Schedule(SMALL_PROGRAMS[name])
    importlib.import_module(name).schedule(sch, lw.parse_target(target))
    assert "T.parallel" in sch.mod.script()
    lw.verify(sch)
