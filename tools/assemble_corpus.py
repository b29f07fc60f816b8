"""Assemble the PTX of every GPU case of a conformance corpus with ptxas. Where that is not installed, say so and pass.

python tools/assemble_corpus.py ../shared/corpus
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import loopwright as lw


def find_fault(case: dict, corpus: Path, command: list[str], scratch: Path) -> str | None:
    try:
        sch = lw.Schedule(lw.parse((corpus / "programs" / f"{case['program']}.tir").read_text()))
        lw.Trace.from_json(case["json"]).apply_to_schedule(sch)
        (scratch / "case.ptx").write_text(lw.build(sch, "cuda").source("ptx"))
    except lw.LoopwrightError as error:
        return str(error)
    outcome = subprocess.run([*command, "case.ptx"], cwd=scratch, capture_output=True, text=True, check=False)
    return f"ptxas ended with {outcome.returncode}: {outcome.stderr}" if outcome.returncode else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="the folder that holds gpu.jsonl")
    parser.add_argument("--arch", default="sm_90", help="the GPU to assemble for")
    options = parser.parse_args()
    if not (options.corpus / "gpu.jsonl").is_file():
        parser.error(f"{options.corpus} holds no gpu.jsonl")
    if (ptxas := shutil.which("ptxas")) is None:
        print("ptxas is not installed, so nothing was assembled")
        return 0
    cases = [json.loads(line) for line in (options.corpus / "gpu.jsonl").read_text().splitlines()]
    command, passed = [ptxas, f"-arch={options.arch}", "--warning-as-error", "-o", "case.cubin"], 0
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases:
            if (fault := find_fault(case, options.corpus, command, Path(scratch))) is None:
                passed += 1
            else:
                print(f"{case['name']}: {fault}", flush=True)
    print(f"ptxas {passed}/{len(cases)}")
    return 0 if cases and passed == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
