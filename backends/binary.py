"""A function compiled to machine code, as plain data that can be stored or sent."""

from __future__ import annotations

import io
import json
import zlib
from collections.abc import Mapping, Sequence

import attrs

from loopwright.backends.abi import BODY, Generated, NestCall, Temporary
from loopwright.backends.runtime.plan import Plan
from loopwright.backends.targets.cpu import Target
from loopwright.ir.errors import ArgumentError, brief
from loopwright.ir.stmt import PrimFunc


@attrs.frozen
class Binary:
    """`objects` are object files, each with the symbols of the nests that it provides."""

    generated: Generated
    objects: Mapping[bytes, Sequence[str]] = attrs.field(repr=False)

    def source(self, kind: str, target: Target) -> str:
        """See `Kernel.source`."""
        from loopwright.backends.llvm.toolchain import compile_assembly

        if kind == "ll":
            return self.generated.text
        if kind == "asm":
            return compile_assembly([self.generated.text], target, public=[BODY])
        raise ArgumentError(f'a kernel for "{target}" has the sources "ll" and "asm", but not {brief(kind)}')

    def to_bytes(self) -> bytes:
        """Compressed: one line of JSON, then the object files."""
        fields = attrs.asdict(self.generated) | {
            "objects": [(len(code), names) for code, names in self.objects.items()]
        }
        return zlib.compress(b"".join([json.dumps(fields).encode(), b"\n", *self.objects]), 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> Binary:
        stream = io.BytesIO(zlib.decompress(data))
        fields = json.loads(stream.readline())
        generated = Generated(
            fields["text"],
            tuple(fields["errors"]),
            tuple(fields["notes"]),
            tuple(Temporary(**temporary) for temporary in fields["temporaries"]),
            tuple(NestCall(**nest) for nest in fields["nests"]),
            fields["plan"] and Plan(**fields["plan"]),
        )
        return cls(generated, {stream.read(size): symbols for size, symbols in fields["objects"]})


def compile_function(func: PrimFunc, target: Target) -> Binary:
    from loopwright.backends.codegen import generate
    from loopwright.backends.nests.objects import NestCompiler

    compiler = NestCompiler(target)
    try:
        return Binary(generate(func, target, compiler.add)[0], compiler.finish())
    finally:
        compiler.join()
