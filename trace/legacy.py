"""The steps that gave other iterators, loops or results in format version 1, and the argument that asks for those.

It is each one's last attribute, and is written only where it is set, so that TVM reads every other trace.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any

from loopwright.trace.kinds import InstructionKind, kind_named

LEGACY = "legacy"
CHANGED_KINDS = (
    "CacheIndex",
    "GetChildBlocks",
    "LoopPartition",
    "RFactor",
    "ReIndex",
    "ReverseComputeAt",
    "TransformBlockLayout",
)


def with_legacy(kind: InstructionKind, arguments: Mapping[str, Any], value: bool) -> Mapping[str, Any]:
    """The arguments of a step as version 1 meant them, or else as TVM does."""
    return {**arguments, LEGACY: value} if kind.name in CHANGED_KINDS else arguments


def is_unwritten(kind: InstructionKind, name: str, value: Any) -> bool:
    return name == LEGACY and not value and kind.name in CHANGED_KINDS


@functools.singledispatch
def find_needed(trace: object) -> list[bool]:
    """For each step, whether `legacy` changes it on the trace's own program. See `loopwright.schedule.schedule`."""
    raise AssertionError(f"cannot replay a {type(trace).__name__}")


def migrate_json(text: str) -> str:
    """`[instructions, decisions]` as a release of version 1 wrote it, in today's terms. Replay reports any damage."""
    if not any(f'"{name}"' in text for name in CHANGED_KINDS):
        return text
    try:
        data = json.loads(text)
        for name, _, attributes, _ in data[0]:
            if name in CHANGED_KINDS and len(attributes) == sum(x.type.width for x in kind_named(name).attributes) - 1:
                attributes.append(True)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return text
    return json.dumps(data)
