"""The math functions through `jit` on one thread, beside NumPy, on arrays that fit the cache."""

import os

from timing import Race

# isort: split
os.environ["LOOPWRIGHT_NUM_THREADS"] = "1"

import numpy as np

import loopwright as lw
from loopwright import te

LENGTH = 16384
PEERS = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x, out: np.reciprocal(1 + np.exp(-x), out=out),
    "erf": None,
    "sin": np.sin,
    "tan": np.tan,
    "pow": lambda x, out: np.power(x, x, out=out),
}


def cell(name, dtype):
    x = te.placeholder((LENGTH,), dtype, name="X")
    y = te.compute((LENGTH,), lambda i: te.power(x[i], x[i]) if name == "pow" else getattr(te, name)(x[i]), name="Y")
    function, values = lw.jit(te.create_prim_func([x, y])), np.linspace(0.01, 5, LENGTH, dtype=dtype)
    out = function(values)
    contenders = {"ours": lambda: function(values, out)}
    if PEERS[name]:
        contenders["numpy"] = lambda: PEERS[name](values, out=out)
    race = Race(contenders, rounds=3, seconds=0.005, pause=0)
    ratio = f"{race.speedup('ours', over='numpy'):.1f}x" if PEERS[name] else ""
    return f"{race.seconds('ours') / LENGTH * 1e9:10.2f}{ratio:>9}"


def main():
    print(f"{'ns an element':14}{'float32':>10}{'NumPy':>9}{'float64':>10}{'NumPy':>9}")
    for name in PEERS:
        print(f"{name:14}{cell(name, 'float32')}{cell(name, 'float64')}")


if __name__ == "__main__":
    main()
