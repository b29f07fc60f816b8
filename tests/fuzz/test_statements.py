"""Random programs with while loops, scalars and jumps mean what they do in Python, under every accepted step."""

import collections

from support.generators.random_statements import run_statement_seed


def test_fixed_seeds_pass_and_run_concurrently():
    counts = collections.Counter()
    for seed in range(10):
        own, failure = run_statement_seed(seed)
        assert failure is None, f"seed {seed}: {failure}"
        counts += own
    assert all(counts[f"rows {way}", True] for way in ("in lanes", "among threads", "on a GPU"))
