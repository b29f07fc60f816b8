"""Chains of stencils under one tile, rolled in any order and with their padding decomposed."""

import collections
import os
import random

from support.scheduling import assert_keeps_result, checked, program, stage, temporary


def random_stage(rng, name, source, shape):
    """The text of a stage that reads `source`, and its shape."""
    if rng.random() < 0.25:
        inside = " and ".join(f"1 <= v{axis} and v{axis} < {size + 1}" for axis, size in zip("ij", shape, strict=True))
        value, shape = f"T.if_then_else({inside}, {source}[vi - 1, vj - 1], vj)", [size + 2 for size in shape]
    else:
        forms, sizes = [], []
        for axis, size in zip("ij", shape, strict=True):
            reach = rng.randint(0, min(2, size - 1))
            room = size - reach
            choices = [(f"v{axis}", room)] * 4 + [(f"v{axis} * 2", (room + 1) // 2), (f"{room - 1} - v{axis}", room)]
            index, extent = rng.choice(choices + [(f"v{axis} // 2", 2 * room)] * (room < 9))
            forms.append((index, f"{index} + {reach}"))
            sizes.append(extent)
        near, far = (", ".join(side) for side in zip(*forms, strict=True))
        value, shape = f"{source}[{near}] * 3 - {source}[{far}]", sizes
    return stage(name, f"i={shape[0]} j={shape[1]}", f"{name}[vi, vj] = {value}"), shape


def random_chain(rng):
    names, text = [f"S{number}" for number in range(rng.randint(2, 4))], ""
    shape = first = [rng.randint(8, 14), rng.randint(4, 9)]
    for source, name in zip(["A", *names], names, strict=False):
        nest, shape = random_stage(rng, name, source, shape)
        text = (text if name == names[-1] else temporary(name, f"{shape[0]}, {shape[1]}") + text) + nest
    return program(f"A[{first[0]}, {first[1]}] {names[-1]}[{shape[0]}, {shape[1]}]", text), names


def run_case(rng, accepted):
    func, names = random_chain(rng)
    sch = checked(func)
    (i0, i1), (j0, j1) = (sch.split(loop, [None, rng.randint(1, 4)]) for loop in sch.get_loops(names[-1]))
    sch.reorder(*rng.sample([i0, j0], 2), i1, j1)
    tile = rng.choice([i0, j0])
    for name in reversed(names[:-1]):
        sch.attempt(lambda name=name: sch.compute_at(name, tile))
    rolled = set()
    for name in names[:-1] if rng.random() < 0.7 else rng.sample(names[:-1], len(names) - 1):
        loop = rng.choice(sch.get_loops(name))
        if rng.random() < 0.5 and sch.can_decompose_padding(name, loop):
            sch.decompose_padding(name, loop)
            accepted["padding"] += 1
        elif sch.attempt(lambda name=name: sch.rolling_buffer(name, 0)):
            accepted["after its producer" if f"S{int(name[1]) - 1}" in rolled else "rolled"] += 1
            rolled.add(name)
    assert_keeps_result(func, sch)


def test_tiled_chains_keep_their_results():
    accepted = collections.Counter()
    for seed in range(max(20, int(os.environ.get("LOOPWRIGHT_FUZZ_EXAMPLES", "0")) // 50)):
        run_case(random.Random(seed), accepted)
    assert accepted.keys() == {"padding", "rolled", "after its producer"}
