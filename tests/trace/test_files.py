"""Trace files: exact replay, files as people save them, damage, and saves that fail."""

import hashlib
import json
import os
import random
from pathlib import Path

import msgpack
import numpy as np
import pytest

import loopwright as lw
from support.seeds import fuzz_seeds
from support.traces import dense, scheduled

VERSION_1 = Path(__file__).parent / "version1"
KINDS = ["dense.lwt", "dense.json", "dense.py"]
METADATA = {"who": "é", "tags": [1, 2.5, None]}


def content(path):
    trace = lw.Trace.load(path)
    return trace.as_json(), trace.program.script(), trace.metadata


def version_1(name):
    """A version 1 file. These are never written again; the .txt keeps formatters away from the Python one."""
    return VERSION_1 / name.replace(".py", ".py.txt")


@pytest.fixture
def file(tmp_path):
    """Writes bytes to a file whose name tells nothing."""

    def write(data):
        (tmp_path / "file").write_bytes(data)
        return tmp_path / "file"

    return write


@pytest.mark.parametrize("name", KINDS)
def test_a_saved_schedule_replays_exactly(name, tmp_path):
    sch = scheduled()
    sch.save(tmp_path / name, METADATA)
    again = lw.replay(tmp_path / name)
    assert (again.mod.script(), again.trace.as_json()) == (sch.mod.script(), sch.trace.as_json())
    assert lw.Trace.load(tmp_path / name).metadata == METADATA
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("name", KINDS)
def test_version_1_files_replay_for_good(name):
    sch = lw.replay(version_1(name))
    loops = [(sch.get(loop).var.name, int(sch.get(loop).extent)) for loop in sch.get_loops("C_update")]
    assert loops == [("i_0", 6), ("j_0", 4), ("k", 16), ("i_1", 4), ("j_1", 8)]
    a, b = (np.random.default_rng(0).integers(-9, 9, shape, np.int32) for shape in ((24, 16), (16, 32)))
    np.testing.assert_array_equal(lw.build(sch)(a, b), np.maximum(a @ b, 0))
    assert lw.Trace.load(version_1(name)).metadata == METADATA


def test_the_checksum_is_as_specified_and_optional_in_json(file):
    fields = msgpack.unpackb(version_1("dense.lwt").read_bytes())
    covered = [fields[key] for key in ("version", "program", "instructions", "decisions", "metadata")]
    assert fields["checksum"] == hashlib.sha256(msgpack.packb(covered)).hexdigest()
    assert content(file(json.dumps(fields).encode())) == content(version_1("dense.json"))
    fields["decisions"][0][1] = [3, 8]
    with pytest.raises(lw.TraceError, match=r'checksum does not match.*delete "checksum"'):
        lw.replay(file(json.dumps(fields).encode()))
    del fields["checksum"]
    assert "T.parallel(3)" in lw.replay(file(json.dumps(fields).encode())).mod.script()


@pytest.mark.parametrize("name", KINDS[1:])
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "  \n\n").encode(),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: f"# Tuned on Monday.\n{text}\n# The end.".encode(),
        lambda text: f"```text\n\x1b[1;32m{text}\x1b[0m```\n".encode(),
    ],
    ids=["bom", "utf-16", "utf-16 without a mark", "crlf", "cr", "blank lines", "tabs", "comments", "pasted"],
)
def test_text_files_as_people_save_them(name, resave, file):
    assert content(file(resave(version_1(name).read_text("utf-8")))) == content(version_1(name))


def test_json_pretty_printed_with_comments_and_trailing_commas(file):
    text = json.dumps(json.loads(version_1("dense.json").read_bytes()), indent="\t", sort_keys=True)
    text = "/* a\nnote */" + text.replace("],\n", "], // why\n").replace("\n}", ",\n}")
    assert content(file(text.encode())) == content(version_1("dense.json"))


def test_tvm_files_need_a_program_and_any_program_replaces_the_stored_one(file):
    sch = scheduled()
    for text in (json.dumps(sch.trace.as_json()), str(sch.trace)):
        with pytest.raises(lw.TraceError, match="holds no program"):
            lw.replay(file(text.encode()))
        assert lw.replay(file(text.encode()), dense()).mod.script() == sch.mod.script()
    with pytest.raises(lw.TraceError, match="step 3"):
        lw.replay(version_1("dense.lwt"), dense(30))
    with pytest.warns(lw.AdaptationWarning, match=r"step 3.*\[6, 4\] became \[6, 5\]"):
        assert len(lw.replay(version_1("dense.lwt"), dense(30), adapt=True).adaptations) == 1


def test_a_script_with_a_program_and_steps(file):
    text = f"import loopwright as lw\n{dense().script()}\nsch = lw.Schedule(main)\nsch.cache_write('C', 0, 'local')\n"
    assert lw.replay(file(text.encode())).get("C_local").name == "C_local"
    with pytest.raises(lw.TraceError, match="a program, but no trace"):
        lw.replay(file(dense().script().encode()))


@pytest.mark.parametrize("name", KINDS)
def test_a_cut_file_is_said_to_be_cut(name, file):
    data = version_1(name).read_bytes().rstrip()
    for length in range(0, len(data), 7):
        with pytest.raises(lw.TraceError, match="cut short"):
            lw.Trace.load(file(data[:length]))


def test_a_change_to_any_byte_of_a_binary_file_is_noticed(file):
    data = version_1("dense.lwt").read_bytes()
    for position in range(len(data)):
        changed = bytearray(data)
        changed[position] ^= 1 << position % 8
        with pytest.raises(lw.TraceError, match=r"corrupted|too new"):
            lw.Trace.load(file(changed))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("dense.lwt", b"version\x01", b"version\x03"),
        ("dense.json", b'n": 1', b'n": 3'),
        ("dense.py", b'", 1]', b'", 3]'),
    ],
)
def test_a_later_version_is_too_new(name, old, new, file):
    with pytest.raises(lw.TraceError, match="too new: it has format version 3"):
        lw.Trace.load(file(version_1(name).read_bytes().replace(old, new, 1)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"[" * 100_000, "nested past the limit"),
        (b"\x81\xa1a" + b"\x91" * 100_000, "corrupted"),
        (b"\x81\xa1a\xdd\xff\xff\xff\xff", "corrupted"),
        (b"[" + b"9" * 10_000 + b"]", "64 bits"),
        (b" " * (16 * 2**20 + 1), "too large"),
        (b"\xff\xd8\xff\xe0 a picture", "not in UTF-8"),
        (b'{"name": "a package"}', "not a trace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_input_is_refused(data, message, file):
    with pytest.raises(lw.TraceError, match=message):
        lw.Trace.load(file(data))


@pytest.mark.parametrize("path", ["missing.lwt", ".", "a\0b", None])
def test_bad_paths(path):
    with pytest.raises(lw.TraceError, match=r"cannot read|path is needed"):
        lw.Trace.load(path)


@pytest.mark.parametrize(("failure", "error"), [(OSError(28, "No space"), lw.TraceError), (KeyboardInterrupt(),) * 2])
def test_a_failed_save_leaves_the_old_file_whole(failure, error, file, monkeypatch):
    def fail(descriptor):
        raise failure

    path = file(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(error if isinstance(error, type) else type(error)):
        scheduled().save(path)
    with pytest.raises(lw.TraceError, match="metadata"):
        scheduled().save(path, {"when": object()})
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == ["file"]


def test_a_save_follows_a_link_and_keeps_permissions(file):
    path = file(b"old")
    path.chmod(0o640)
    (link := path.with_name("link.lwt")).symlink_to(path)
    scheduled().save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and lw.Trace.load(path).insts


PIECES = ["[", "]", "{", "}", "(", ")", ",", '"', "\\", "-", "*", "None", "null", "1e999", "0", "-1", "99" * 12, "1.5"]
PIECES += [
    "b0",
    "l1",
    "v8",
    "_",
    "[]",
    "\n",
    "\0",
    "sch.",
    "=",
    "True",
    "lambda: 0",
    "\\ud800",
    "**",
    "...",
    "b''",
    "1j",
]


def test_arithmetic_on_booleans_is_folded_as_on_integers():
    text = str(scheduled().trace)
    assert "[None, v8 * 2]" in text
    folded = lw.Trace.from_python(text.replace("[None, v8 * 2]", "[None, 8 * True]"))
    assert folded.as_json() == lw.Trace.from_python(text.replace("[None, v8 * 2]", "[None, 8]")).as_json()


def mutate_text(text, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text))
        piece = rng.choice([rng.choice(PIECES), text[(other := rng.randrange(len(text))) : other + rng.randrange(30)]])
        text = text[:start] + piece + text[start + rng.choice([0, 1, 2, 4]) :]
    return text


def mutate_data(data, rng):
    """The data with one value replaced, anywhere in it."""
    if not isinstance(data, list) or not data or rng.random() < 0.12:
        return rng.choice([None, True, -1, 0, 3, 2**63 - 1, 2**70, 0.5, [], [[]], {}, '""', "v8 // 0", *PIECES])
    position = rng.randrange(len(data))
    return [*data[:position], mutate_data(data[position], rng), *data[position + 1 :]]


@pytest.mark.parametrize("form", ["python", "json", "data"])
def test_fuzzed_traces_replay_or_raise_trace_errors(form):
    trace, func, outcomes = scheduled().trace, dense(), set()
    for seed in dict.fromkeys([*range(500), *fuzz_seeds(500)]):  # The first 500 are known to meet every outcome.
        rng = random.Random(seed)
        if form == "data":
            source = mutate_data(trace.as_json(), rng)
        else:
            source = mutate_text(str(trace) if form == "python" else json.dumps(trace.as_json()), rng)
        try:
            read = lw.Trace.from_python(source) if form == "python" else lw.Trace.from_json(source)
            assert lw.Trace.from_json(json.dumps(read.as_json())).as_json() == read.as_json()
            read.apply_to_schedule(lw.Schedule(func, seed=0))
            outcomes.add("replayed")
        except lw.TraceError as error:
            outcomes.add(type(error).__name__ if str(error) else "silent")
        except Exception as error:
            error.add_note(f"seed {seed}: {source}")
            raise
    assert outcomes == {"replayed", "TraceError", "ReplayError"}


def test_replay_says_what_to_do_with_a_trace_in_memory():
    sch = lw.Schedule(func := lw.ops.matmul(4, 4, 4))
    sch.get_loops("C")
    for given in (sch.trace, str(sch.trace)):
        with pytest.raises(lw.TraceError, match=r"takes the path of a file.*apply_to_schedule"):
            lw.replay(given, func)
