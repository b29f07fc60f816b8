"""Target names, and what is read from the operating system."""

import attrs
import pytest

import loopwright as lw
from loopwright.backends.llvm.toolchain import compile_assembly
from loopwright.backends.targets import host as machine
from loopwright.backends.targets.cpu import find_obstacle, host_target
from loopwright.backends.targets.parser import parse_target
from loopwright.backends.targets.processors import PROCESSORS


@pytest.mark.parametrize(
    ("cpu", "facts"),
    [
        ("x86-64", ("x86_64", 16, 16, False)),
        ("sandybridge", ("x86_64", 32, 16, False)),
        ("znver3", ("x86_64", 32, 16, True)),
        ("skylake-avx512", ("x86_64", 64, 32, True)),
        ("neoverse-v2", ("aarch64", 16, 32, True)),
    ],
)
def test_a_named_processor_has_its_widths(cpu, facts):
    target = parse_target(f"llvm -mcpu={cpu}")
    assert (target.architecture, target.vector_bytes, target.vector_registers, target.has_fma) == facts
    assert parse_target(str(target)) == target


def test_llvm_knows_every_name_and_uses_the_stated_width(capfd):
    for cpu in PROCESSORS:
        target = parse_target(f"llvm -mcpu={cpu} -mtriple={PROCESSORS[cpu].architecture}")
        text = f"""define void @twice(ptr %p) {target.function_attributes} {{
            %x = load <16 x float>, ptr %p  %y = fadd <16 x float> %x, %x  store <16 x float> %y, ptr %p  ret void }}"""
        assembly = compile_assembly([text], target)
        assert assembly.count("addps") + assembly.count("fadd") == 64 // target.vector_bytes, cpu
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("llvm -mcpu=skylak", "unknown CPU 'skylak'; did you mean skylake"),
        ("llvm -mcpu=", "unknown option"),
        ("llvm -O3", "unknown option '-O3'"),
        ("llvm -mtriple=riscv64-linux-gnu", "unknown triple"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=haswell", "haswell is an x86_64 CPU"),
        ("llvm -mtriple=x86_64-pc-windows-msvc", "names neither Linux nor macOS"),
        ("metal", "unknown target 'metal'"),
        (None, "unknown target None"),
    ],
)
def test_a_bad_target_is_a_build_error(text, message):
    with pytest.raises(lw.BuildError, match=message):
        parse_target(text)


def test_a_missing_feature_is_named():
    assert find_obstacle(host_target()) is None
    assert "lacks wings" in find_obstacle(attrs.evolve(host_target(), features=host_target().features | {"wings"}))


@pytest.mark.parametrize("text", ["0", "-1", "many", "257"])
def test_a_bad_thread_count_is_named(monkeypatch, text):
    monkeypatch.setenv("LOOPWRIGHT_NUM_THREADS", text)
    with pytest.raises(lw.ArgumentError, match="LOOPWRIGHT_NUM_THREADS must be a whole number from 1 to 256"):
        machine.thread_count()
