"""One token of distilgpt2 after 64 others, with float32 and with float16 weights, beside PyTorch.

python benchmarks/models/decoding.py
"""

import functools
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))
sys.path.insert(1, str(Path(__file__).parents[2] / "examples" / "models"))

from timing import Race

# isort: split
import numpy as np
import torch
from generate_text import Step, empty_cache, import_step
from networks import module

import loopwright as lw

#: Of the largest score. Weights in float16 have a relative error of 5e-4 each.
TOLERANCES = {"float32": 1e-4, "float16": 5e-3}


def main() -> None:
    network, tokens = module("distilgpt2").inner, torch.arange(1000, 1065)[None]
    torch.set_grad_enabled(False)
    step, model = Step(network), import_step(network)
    _, *cache = step(tokens[:, :-1], list(map(torch.from_numpy, empty_cache(network))))
    calls = {"PyTorch": functools.partial(step, tokens[:, -1:], cache)}
    arrays, expected = [each.contiguous().numpy() for each in (tokens[:, -1:], *cache)], calls["PyTorch"]()[0].numpy()
    for name, each in (("float32", model), ("float16", model.with_float16_weights())):
        calls[name] = functools.partial(lw.build(each), *arrays)
        if not np.abs(calls[name]()[0] - expected).max() <= TOLERANCES[name] * np.abs(expected).max():
            raise SystemExit(f"the result with {name} weights differs from PyTorch's")
    race = Race(calls, rounds=7, seconds=0.15, pause=0.1)
    for name in calls:
        print(f"{name:8}{race.seconds(name) * 1e3:7.2f} ms a token, {race.speedup(name, 'float32'):.2f}x float32")


if __name__ == "__main__":
    main()
