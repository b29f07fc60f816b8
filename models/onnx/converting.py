"""Converting the nodes of a graph, and of the functions and subgraphs that it calls, into operators."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx

from loopwright.ir.errors import LoopwrightError
from loopwright.models.errors import ModelError
from loopwright.models.graph import Builder, Tensor
from loopwright.models.onnx.bodies import Body, Reference, Step, find_definition, schema_defaults
from loopwright.models.onnx.four_bits import TAKING_FOUR_BITS, FourBits
from loopwright.models.onnx.nodes import CONVERTERS, OnnxNode, UnknownValueError, constant_of

#: A model's own functions, by domain, name and overload.
Functions = Mapping[tuple[str, str, str], Body]
#: What Python says when a converter meets a node that breaks the rules of its operator.
_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


def check_operators(body: Body, functions: Functions) -> None:
    """One error lists all the operators that cannot be converted."""
    found: dict[str, list[Step]] = {}
    for step in dict.fromkeys(_unsupported(body, functions, ())):
        found.setdefault(step.operator, []).append(step)
    lines = [
        f"\n  {operator}: {first.label}" + (f" and {len(others)} more" if others else "")
        for operator, (first, *others) in sorted(found.items())
    ]
    if lines:
        raise ModelError(f"the model has operators that are not supported:{''.join(lines)}")


def _unsupported(body: Body, functions: Functions, callers: tuple[Body, ...]) -> Iterator[Step]:
    for step in body.steps:
        inner = [value for value in step.attributes.values() if isinstance(value, Body)]
        if (function := functions.get((step.domain, step.op_type, step.overload))) is not None:
            if function in callers:
                raise ModelError(f"the function {step.operator} calls itself")
            inner.append(function)
        elif step.operator not in CONVERTERS and not _may_be_defined(step):
            yield step
        for each in inner:
            yield from _unsupported(each, functions, (*callers, body))


def _may_be_defined(step: Step) -> bool:
    """The types are not known yet, so a definition that depends on them is tried with float32."""
    types = [onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)] * len(step.inputs)
    if (definition := find_definition(step, types)) is not None:
        return next(_unsupported(definition, {}, ()), None) is None
    has_subgraph = any(isinstance(value, Body) for value in step.attributes.values())
    return bool(step.schema and step.schema.has_context_dependent_function and not has_subgraph)


@attrs.define
class Scope:
    """The `values` that a body can name. In a function, `attributes` are those of the call."""

    builder: Builder
    functions: Functions
    values: dict[str, Any]
    attributes: Mapping[str, Any] = attrs.field(factory=dict)

    def run(self, body: Body) -> list[Any]:
        """The outputs of `body`, which sees this scope's values. One that a function does not make is None."""
        inner = attrs.evolve(self, values={**self.values, **body.weights})
        for step in body.steps:
            try:
                results = inner._convert(inner._resolved(step))
            except UnknownValueError as error:
                raise UnknownValueError(f"{step.label} ({step.operator}): {error}", error.tensor) from None
            except LoopwrightError as error:
                raise ModelError(f"{step.label} ({step.operator}): {error}") from error.__cause__
            except _MALFORMED as error:
                raise ModelError(f"{step.label} is not a valid {step.operator}: {error}") from error
            for number, name in enumerate(step.outputs):
                is_made = number < len(results) and results[number] is not None
                inner.values[name] = results[number] if is_made else _Unmade(step, number)
        return [inner._find(name) if name in inner.values else None for name in body.outputs]

    def _find(self, name: str) -> Any:
        if name not in self.values:
            raise ModelError(f"{name!r} is read, but no earlier node makes it")
        if isinstance(value := self.values[name], _Unmade):
            raise ModelError(f"output {value.number} of {value.step.label} ({value.step.operator}) is not supported")
        if isinstance(value, np.ndarray):
            value = self.values[name] = constant_of(self.builder, value, name)
        return value

    def _resolved(self, step: Step) -> Step:
        if not any(isinstance(value, Reference) for value in step.attributes.values()):
            return step
        given = {k: self.attributes.get(v.name) if isinstance(v, Reference) else v for k, v in step.attributes.items()}
        return attrs.evolve(step, attributes={key: value for key, value in given.items() if value is not None})

    def _convert(self, step: Step) -> Sequence[Any]:
        inputs = [self._find(name) if name else None for name in step.inputs]
        if (function := self.functions.get((step.domain, step.op_type, step.overload))) is not None:
            return self._call(function, step, inputs)
        _check_signature(step)
        if step.operator not in TAKING_FOUR_BITS and (narrow := [x for x in inputs if isinstance(x, FourBits)]):
            raise ModelError(f"tensors of {narrow[0].dtype} are supported only in {', '.join(TAKING_FOUR_BITS)}")
        if step.operator in CONVERTERS:
            node = OnnxNode(step, self.builder, self.run)
            if (results := CONVERTERS[step.operator](node, *inputs)) is not NotImplemented:
                _check_attributes(step, node.unread)
                return results if isinstance(results, list | tuple) else [results]
        if (definition := find_definition(step, list(map(_type_of, inputs)))) is None:
            raise ModelError("it is not supported with these inputs and attributes")
        _check_attributes(step, step.attributes.keys() - step.schema.attributes.keys())
        return self._call(definition, step, inputs)

    def _call(self, function: Body, step: Step, inputs: Sequence[Any]) -> list[Any]:
        values = dict.fromkeys(function.inputs) | dict(zip(function.inputs, inputs, strict=False))
        return Scope(self.builder, self.functions, values, {**function.defaults, **step.attributes}).run(function)


@attrs.frozen
class _Unmade:
    """An optional output that its converter does not give. That is an error only if something reads it."""

    step: Step
    number: int


def _check_signature(step: Step) -> None:
    if (schema := step.schema) is None:
        if not step.domain:
            raise ModelError(f"opset {step.opset} has no such operator")
        return
    if not schema.min_input <= len(step.inputs) <= schema.max_input:
        raise ModelError(f"it cannot have {len(step.inputs)} inputs")


def _check_attributes(step: Step, unread: set[str]) -> None:
    defaults = schema_defaults(step) if unread else {}
    for name in sorted(unread):
        if name not in defaults or not np.array_equal(defaults[name], step.attributes[name]):
            raise ModelError(f"its attribute {name} is not supported")


def _type_of(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else str(extent) for extent in value.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)), shape)
