"""A model: a graph of operators, cut into tasks."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping
from typing import Any

import attrs

from loopwright.ir.errors import ArgumentError, brief
from loopwright.ir.garbage import collecting_rarely
from loopwright.ir.lazy import cached_property
from loopwright.models.fusion import fuse
from loopwright.models.graph import Tensor
from loopwright.models.passes.pipeline import Importer, Options, read_graph
from loopwright.models.sizes import LARGEST_SIZE, Size, variables_in
from loopwright.models.tasks import Task, Use, make_uses

#: What a symbolic size is taken to be if it is the first of several axes of an input, and otherwise.
_LIKELY_BATCH, _LIKELY_LENGTH = 1, 128


class Model:
    """What `from_onnx` and `from_torch` give. `lw.build` compiles it, and `lw.tune` searches for its tasks' schedules.

    `sizes` has each symbolic size by name, with the value that the tasks are scheduled for.
    """

    def __init__(
        self,
        importer: Importer,
        name: str = "model",
        likely: Mapping[str, int] | None = None,
        options: Options | None = None,
    ) -> None:
        self.name, self._importer, self._options = name, importer, options or Options()
        with collecting_rarely():
            self.graph = read_graph(importer, self._options)
        shapes = [each.shape for each in self.graph.inputs]
        batches = {str(shape[0]) for shape in shapes if len(shape) > 1 and isinstance(shape[0], Size)}
        names = [var.name for var in variables_in(*(extent for shape in shapes for extent in shape))]
        guesses = {name: _LIKELY_BATCH if name in batches else _LIKELY_LENGTH for name in names}
        self.sizes: Mapping[str, int] = {name: (likely or {}).get(name, guess) for name, guess in guesses.items()}

    @property
    def inputs(self) -> dict[str, str]:
        """The type and the shape of each input, in order."""
        return {each.name: _describe(each) for each in self.graph.inputs}

    @property
    def outputs(self) -> dict[str, str]:
        return {name: _describe(each) for name, each in self.graph.outputs.items()}

    @cached_property
    def uses(self) -> list[Use]:
        """The runs of the tasks in one call, in order."""
        with collecting_rarely():
            return make_uses(fuse(self.graph), self.sizes)

    @property
    def tasks(self) -> list[Task]:
        """Its distinct programs, in the order of their first use."""
        return list(dict.fromkeys(use.task for use in self.uses))

    def task(self, name: str) -> Task:
        for task in self.tasks:
            if task.name == name:
                return task
        raise ArgumentError(f"the model has no task {brief(name)}; it has {', '.join(x.name for x in self.tasks)}")

    def specialize(self, /, **sizes: int) -> Model:
        """The model with these symbolic sizes fixed. It takes only such inputs, and is often faster on them."""
        return self._with(fixed={**self._options.fixed, **self._checked(sizes)})

    def without_winograd(self) -> Model:
        """The model with every convolution summed directly. It is slower, but an infinity spoils no neighbour."""
        return self._with(allows_winograd=False)

    def with_float16_weights(self) -> Model:
        """The model with its large float32 weights rounded to float16, which halves the memory that a call reads."""
        return self._with(narrows_weights=True)

    def expecting(self, /, **sizes: int) -> Model:
        """The model with its tasks scheduled and tuned for these values of its sizes. It still takes any others."""
        other = copy.copy(self)
        vars(other).pop("uses", None)
        other.sizes = {**self.sizes, **self._checked(sizes)}
        return other

    def _with(self, **changes: Any) -> Model:
        return Model(self._importer, self.name, self.sizes, attrs.evolve(self._options, **changes))

    def _checked(self, sizes: Mapping[str, int]) -> dict[str, int]:
        for name, value in sizes.items():
            if name not in self.sizes:
                raise ArgumentError(f"the model has no size {brief(name)}; it has {', '.join(self.sizes) or 'none'}")
            if not isinstance(value, numbers.Integral) or not 0 <= value <= LARGEST_SIZE:
                raise ArgumentError(f"the size {name} must be a count, not {brief(value)}")
        return {name: int(value) for name, value in sizes.items()}

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{k}: {v}" for k, v in each.items()) for each in (self.inputs, self.outputs))
        return f"<Model {self.name}({inputs}) -> ({outputs})>"


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]"
