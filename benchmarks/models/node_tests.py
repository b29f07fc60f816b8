"""ONNX's own node tests, through `lw.models.OnnxBackend`.

    python benchmarks/models/node_tests.py [PATTERN] [--refusals]

A test is right, refused with a loopwright error, wrong, or crashed. The tests run in a child process, so that a signal
counts as a crash too. The exit status is 1 if any is wrong or crashed.
"""

import argparse
import collections
import multiprocessing
import re
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import loopwright as lw

VERDICTS = ("right", "refused", "wrong", "crashed")


def as_arrays(values):
    return [onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in values]


def judge(case):
    """The verdict, and the reason for any other than "right"."""
    try:
        prepared = lw.models.OnnxBackend.prepare(case.model)
        runs = [(as_arrays(expected), prepared.run(as_arrays(inputs))) for inputs, expected in case.data_sets]
    except lw.LoopwrightError as error:
        return "refused", " ".join(str(error).split())
    except Exception as error:
        return "crashed", repr(error)
    try:
        for expected, results in runs:
            Runner.assert_similar_outputs(list(map(np.asarray, expected)), results, case.rtol, case.atol)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())[:300]
    return "right", ""


def report_verdicts(cases, pipe):
    for case in cases:
        pipe.send(judge(case))


def verdicts(cases):
    """After a child dies, another takes the remaining tests."""
    context, pending = multiprocessing.get_context("fork"), collections.deque(cases)
    while pending:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=report_verdicts, args=(list(pending), writer), daemon=True)
        child.start()
        writer.close()
        while pending:
            case = pending.popleft()
            try:
                yield case, *reader.recv()
            except EOFError:
                child.join()
                yield case, "crashed", f"exit status {child.exitcode}"
                break


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="", help="run only the tests whose names match")
    parser.add_argument("--refusals", action="store_true", help="print the reason for each refusal too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = [case for case in collect_testcases(None) if re.search(options.pattern, case.name)]
    counts = collections.Counter()
    for case, verdict, reason in verdicts(cases):
        counts[verdict] += 1
        if verdict in ("wrong", "crashed") or (verdict == "refused" and options.refusals):
            print(f"{verdict} {case.name}: {reason}", flush=True)
    print(f"onnx {onnx.__version__}, {len(cases)} tests")
    for verdict in VERDICTS:
        print(f"{verdict:8}{counts[verdict]:5} {counts[verdict] / max(len(cases), 1):6.1%}")
    return int(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
