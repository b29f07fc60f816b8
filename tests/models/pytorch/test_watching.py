"""A watch sees every write to its memory, with the system's help and without."""

import mmap
import os

import numpy as np
import pytest

from loopwright.models.torch import watching
from loopwright.models.torch.pages import PAGE, find_pages
from loopwright.models.torch.watching import Watch

START, END = PAGE + 100, 40 * PAGE + 100


@pytest.fixture(params=["pages", "bytes"])
def memory(request, monkeypatch):
    if request.param == "bytes":
        monkeypatch.setattr(watching, "find_pages", lambda: None)
    elif find_pages() is None:
        pytest.skip("this system cannot tell which pages were written")
    return np.frombuffer(mmap.mmap(-1, 42 * PAGE, mmap.MAP_PRIVATE), np.uint8)


def watch(memory):
    return Watch([(memory.ctypes.data + START, memory.ctypes.data + END)])


@pytest.mark.parametrize("place", [START, 2 * PAGE, 20 * PAGE + 7, END - 1])
def test_one_byte_is_seen_and_its_neighbours_are_not(memory, place):
    watched = watch(memory)
    memory[:START] = memory[END:] = 1
    assert not watched.has_changed()
    memory[place] = 1
    assert watched.has_changed()


@pytest.mark.parametrize("place", [START, 20 * PAGE])
def test_a_second_watch_hides_nothing_from_the_first(memory, place):
    first = watch(memory)
    memory[place] = 1
    second = watch(memory)
    assert first.has_changed() and not second.has_changed()


def test_a_write_by_the_kernel_is_seen(memory, tmp_path):
    (tmp_path / "data").write_bytes(b"new")
    watched = watch(memory)
    with open(tmp_path / "data", "rb", buffering=0) as file:
        file.readinto(memory[9 * PAGE :])
    assert watched.has_changed()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_sees_its_own_writes_and_its_parent_sees_shared_ones(memory):
    shared = np.frombuffer(mmap.mmap(-1, 42 * PAGE), np.uint8)
    private, common = watch(memory), watch(shared)
    if (child := os.fork()) == 0:
        memory[9 * PAGE] = shared[9 * PAGE] = 1
        os._exit(0 if private.has_changed() else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert common.has_changed() and not private.has_changed()
