"""CPU quotas of control groups, as Python reads them and as an exported kernel does."""

import pytest

import loopwright as lw
from loopwright.backends.systems.linux import Linux
from support.exporting import needs_cc, run, scale
from support.kernels import needs_linux

V1 = "cpu,cpuacct/{}cpu.cfs_{}_us"
CASES = {
    "none": ("0::/a/b", {"cpu.max": "max 100000"}, None),
    "container": ("0::/", {"cpu.max": "200000 100000"}, 2),
    "ancestor": ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "800000 100000"}, 3),
    "own": ("0::/a/b c", {"a/cpu.max": "max 100000", "a/b c/cpu.max": "400000 100000"}, 4),
    "v1": ("4:cpu,cpuacct:/docker/x", {V1.format("", "quota"): "50000", V1.format("", "period"): "100000"}, 1),
    "v1 nested": (
        "7:memory:/job\n4:cpu,cpuacct:/job/step\n0::/",
        {V1.format("job/", "quota"): "500000", V1.format("job/", "period"): "100000"},
        5,
    ),
    "v1 of Red Hat": ("4:cpuacct,cpu:/", {V1.format("", "quota"): "300000", V1.format("", "period"): "100000"}, 3),
    "v1 none": ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
}
#: It sees the files under its working folder and 64 cores, and counts the threads that it would start.
CALLER = r"""
#include <stdio.h>
#include <string.h>
#include "scale.h"

static int threads = 1;
FILE *__real_fopen(const char *, const char *);
FILE *__wrap_fopen(const char *path, const char *mode) { return __real_fopen(path + 1, mode); }
int __wrap_pthread_create(void) { return ++threads; }
int __wrap_sched_getaffinity(int process, size_t size, void *mask) {
    memset(memset(mask, 0, size), 255, 8);
    return 0;
}

int main(void) {
    static float x[9000], y[9000];
    int status = scale(x, 1, 0, y, 9000);
    printf("%d", threads);
    return status;
}
"""


@pytest.fixture(params=CASES)
def quota(request, tmp_path):
    membership, files, cores = CASES[request.param]
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    return cores


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counter")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("LOOPWRIGHT_SYSTEM", raising=False)
        lw.build(scale()).export(folder / "scale.o")
    (folder / "caller.c").write_text(CALLER)
    wrapped = "-Wl,--wrap=fopen,--wrap=pthread_create,--wrap=sched_getaffinity"
    run("cc", "caller.c", "scale.o", wrapped, "-lm", "-pthread", cwd=folder)
    return folder / "a.out"


def test_the_tightest_quota_counts(tmp_path, quota):
    assert Linux(tmp_path).core_quota() == quota


@needs_cc
@needs_linux
def test_an_exported_kernel_keeps_to_it(tmp_path, quota, counter):
    assert int(run("env", "-i", counter, cwd=tmp_path)) == (quota or 64)
