"""The seeds of a property-based test. `make fuzz` asks for more of them, and for other ones."""

import os


def fuzz_seeds(usual):
    start = int(os.environ.get("LOOPWRIGHT_FUZZ_START", 0))
    return range(start, start + int(os.environ.get("LOOPWRIGHT_FUZZ_EXAMPLES", usual)))
