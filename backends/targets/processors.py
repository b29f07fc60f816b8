"""The CPUs that a target may name.

Code for a named CPU uses exactly the features listed here and is only tuned by the name. So the list tells whether
a machine can run it, and LLVM, which aborts on some names, never has to judge one.
"""

from __future__ import annotations

import attrs

KIB = 1024
MIB = 1024 * KIB


@attrs.frozen
class Processor:
    """`caches` are typical sizes in bytes: level 1 data and level 2 for one core, and the shared level 3."""

    architecture: str
    features: frozenset[str]
    caches: tuple[int, int, int]


_V1 = frozenset({"sse", "sse2"})
_V2 = _V1 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16"}
_AVX = _V2 | {"avx"}
_V3 = _AVX | {"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd"}
_ICELAKE = _V4 | {"avx512vnni", "avx512vbmi", "avx512vbmi2", "avx512bitalg", "avx512vpopcntdq", "avx512ifma"}
_ARMV8 = frozenset({"neon", "fp-armv8"})
_ARMV82 = _ARMV8 | {"lse", "fullfp16", "dotprod"}
_ARMV86 = _ARMV82 | {"i8mm"}


def _family(architecture: str, names: str, features: frozenset[str], *caches: int) -> dict[str, Processor]:
    first, second, third = caches
    return dict.fromkeys(names.split(), Processor(architecture, features, (first * KIB, second * KIB, third * MIB)))


PROCESSORS: dict[str, Processor] = {
    **_family("x86_64", "x86-64", _V1, 32, 256, 8),
    **_family("x86_64", "core2", _V1 | {"sse3", "ssse3"}, 32, 1024, 4),
    **_family("x86_64", "x86-64-v2 nehalem corei7 westmere silvermont goldmont tremont", _V2, 32, 256, 8),
    **_family("x86_64", "sandybridge corei7-avx", _AVX, 32, 256, 8),
    **_family("x86_64", "ivybridge core-avx-i", _AVX | {"f16c"}, 32, 256, 8),
    **_family("x86_64", "x86-64-v3 haswell core-avx2 broadwell skylake", _V3, 32, 256, 8),
    **_family("x86_64", "alderlake raptorlake meteorlake", _V3 | {"avxvnni"}, 48, 1280, 24),
    **_family("x86_64", "arrowlake lunarlake sierraforest", _V3 | {"avxvnni"}, 32, 1024, 24),
    **_family("x86_64", "x86-64-v4 skylake-avx512 skx", _V4, 32, 1024, 24),
    **_family("x86_64", "cascadelake cooperlake", _V4 | {"avx512vnni"}, 32, 1024, 32),
    **_family("x86_64", "icelake-client rocketlake", _ICELAKE, 48, 512, 8),
    **_family("x86_64", "icelake-server tigerlake", _ICELAKE, 48, 1280, 24),
    **_family(
        "x86_64",
        "sapphirerapids emeraldrapids graniterapids",
        _ICELAKE | {"avxvnni", "avx512bf16", "avx512fp16"},
        *(48, 2048, 64),
    ),
    **_family("x86_64", "znver1 znver2", _V3, 32, 512, 16),
    **_family("x86_64", "znver3", _V3, 32, 512, 32),
    **_family("x86_64", "znver4", _ICELAKE | {"avx512bf16"}, 32, 1024, 32),
    **_family("x86_64", "znver5", _ICELAKE | {"avx512bf16", "avxvnni"}, 48, 1024, 32),
    **_family("aarch64", "generic cortex-a53 cortex-a57 cortex-a72 cortex-a73", _ARMV8, 32, 256, 2),
    **_family("aarch64", "cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78", _ARMV82, 32, 256, 4),
    **_family("aarch64", "cortex-a710", _ARMV86, 32, 256, 4),
    **_family("aarch64", "cortex-x1", _ARMV82, 64, 1024, 8),
    **_family("aarch64", "cortex-x2 cortex-x3 cortex-x4 ampere1", _ARMV86, 64, 1024, 8),
    **_family("aarch64", "neoverse-n1", _ARMV82, 64, 1024, 32),
    **_family("aarch64", "neoverse-n2 neoverse-v1 neoverse-v2 grace", _ARMV86, 64, 1024, 32),
    **_family("aarch64", "apple-m1", _ARMV82, 128, 3072, 8),
    **_family("aarch64", "apple-m2 apple-m3 apple-m4", _ARMV86, 128, 3072, 8),
}

#: The CPU of each architecture that implies no feature beyond the architecture's own.
BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}
