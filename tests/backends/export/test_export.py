"""Exported kernels, as C programs use them."""

import pytest

import loopwright as lw
from loopwright.cli import main
from support.exporting import check_two_kernels, needs_cc, run, scale
from support.kernels import program, subtract


@needs_cc
@pytest.mark.parametrize(("suffix", "target"), [(".o", "llvm"), (".so", "llvm -mcpu=generic")])
def test_a_c_program_runs_two_exported_kernels(tmp_path, suffix, target):
    check_two_kernels(tmp_path, suffix, target)


@pytest.mark.parametrize(("cpu", "machine"), [("neoverse-n1", 183), ("skylake-avx512", 62)])
def test_an_object_file_is_for_the_named_processor(tmp_path, cpu, machine):
    lw.build(scale(), f"llvm -mcpu={cpu}").export(tmp_path / "scale.o")
    code = (tmp_path / "scale.o").read_bytes()
    assert (code[:4], int.from_bytes(code[18:20], "little")) == (b"\x7fELF", machine)
    assert b"pthread_create" in code and b"PyEval" not in code


@needs_cc
def test_awkward_names_give_a_valid_header(tmp_path):
    parameters = ["int: (n * m,), 'float16'", "größe: T.bool", "new: (n, m), 'float16'", "NULL: T.float64"]
    kernel = lw.build(program(parameters, "for i, j in T.grid(n, m):\n    new[i, j] = int[i * m + j]"))
    for stem in ("2 fast*", "exp", "main"):
        header = kernel.export(tmp_path / f"{stem}.o")
        run("cc", "-fsyntax-only", "-Wall", "-Werror", "-include", "math.h", "-xc", str(header), cwd=tmp_path)


@pytest.mark.parametrize(
    ("path", "name", "error", "message"),
    [
        ("k.dll", None, lw.ArgumentError, r"object file \(\.o\) or a shared library"),
        ("k.o", "a b", lw.ArgumentError, "not a C identifier"),
        ("k.o", "free", lw.ArgumentError, "taken by C"),
        ("missing/k.o", None, lw.BuildError, "cannot write .*No such file"),
        ("k.so", None, lw.BuildError, "needs a C compiler as its linker"),
    ],
)
def test_a_failed_export_says_why_and_leaves_the_folder_as_it_was(tmp_path, monkeypatch, path, name, error, message):
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    (tmp_path / "k.h").write_text("mine")
    with pytest.raises(error, match=message):
        lw.build(subtract()).export(tmp_path / path, name=name)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("k.h", "mine")]


def test_the_command_exports_a_trace_file(tmp_path, capsys):
    lw.Schedule(subtract()).save(tmp_path / "minus.lwt")
    arguments = ["export", str(tmp_path / "minus.lwt"), "-o", str(tmp_path / "out.o"), "--name", "minus"]
    assert main(arguments) == 0
    declaration = "int minus(const float *A, const float *B, float *C, int64_t n, int64_t m);"
    assert declaration in (tmp_path / "out.h").read_text()
    assert main([*arguments, "--target", "llvm -mcpu=nothing"]) != 0
    assert "unknown CPU" in capsys.readouterr().err
