"""The speed of the kernels that loopwright and TVM build from the same traces.

FOLDER holds programs as NAME.tir, and a trace for each as tvm-best/NAME.py. The last parameter is the output.
"""

import argparse
import statistics
from pathlib import Path

from timing import Race

import numpy as np  # isort: skip
import tvm_peer

import loopwright as lw


def random_array(param: object, rng: np.random.Generator) -> np.ndarray:
    shape = [int(extent) for extent in param.shape]
    if param.dtype.startswith("float"):
        return rng.standard_normal(shape).astype(param.dtype)
    limits = np.iinfo(param.dtype)
    return rng.integers(limits.min, limits.max, shape, param.dtype, endpoint=True)


def compare(program: Path, rounds: int) -> float:
    """Print one row, and give our speed as a multiple of TVM's."""
    text = program.read_text()
    sch = lw.replay(program.parent / "tvm-best" / f"{program.stem}.py", lw.parse(text))
    ours, theirs = lw.build(sch), tvm_peer.build(tvm_peer.replay_json(tvm_peer.parse(text), sch.trace.as_json()))
    arrays = [random_array(param, np.random.default_rng(at)) for at, param in enumerate(sch.mod["main"].params)]
    tensors = tvm_peer.tensors(arrays)
    arrays = [np.from_dlpack(tensor) for tensor in tvm_peer.tensors(arrays)]  # Aligned just as TVM's are.
    ours(*arrays)
    theirs(*tensors)
    # The two add a reduction's terms in different orders, so the error goes with the largest sums.
    tolerance = 1e-4 * np.abs(arrays[-1]).max() if arrays[-1].dtype.kind == "f" else 0
    np.testing.assert_allclose(arrays[-1], tensors[-1].numpy(), rtol=0, atol=tolerance)
    race = Race({"ours": lambda: ours(*arrays), "TVM": lambda: theirs(*tensors)}, rounds, seconds=0.05)
    ratio = race.speedup("ours", "TVM")
    print(
        f"{program.stem:16}{1e3 * race.seconds('ours'):12.3f}{1e3 * race.seconds('TVM'):10.3f}{ratio:8.2f}x", flush=True
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run just these programs")
    parser.add_argument("--quick", action="store_true", help="fewer rounds")
    args = parser.parse_args()
    programs = [path for path in sorted(args.folder.glob("*.tir")) if not args.only or path.stem in args.only]
    if not programs:
        parser.error(f"{args.folder} holds no such .tir files")
    print(f"{'ms a call':16}{'loopwright':>12}{'TVM':>10}{'speed':>9}")
    ratios = [compare(program, 3 if args.quick else 9) for program in programs]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
