"""From the nodes of a traced graph to a model's operators. A node that is refused does not stop the others."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from loopwright.ir.errors import LoopwrightError
from loopwright.models.errors import ModelError
from loopwright.models.graph import Builder, Tensor
from loopwright.models.torch import arithmetic, indexing, layers  # noqa: F401  (They fill the table.)
from loopwright.models.torch.nodes import CONVERTERS, Call, check_tensor, overloads, type_name
from loopwright.models.torch.symbols import Symbols

#: Keywords whose whole effect shows in the traced result.
_DESCRIBED = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format"})
_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
#: Their results share no memory with their operands. Others, such as dropout, may give back an operand unannounced.
_FRESH = frozenset(
    overloads(
        "linear matmul mm bmm addmm conv1d conv2d conv3d conv1d.padding conv2d.padding conv_transpose2d.input "
        "batch_norm layer_norm group_norm embedding add sub mul div relu gelu silu where.self zeros ones full cat"
    )
)


class Translator:
    """`values` has a tensor, a size or a list for each node so far, or a ModelError for one that must not be read.

    `refused` has the nodes that cannot be converted, each with the reason unless its operator is simply unknown.
    """

    def __init__(self, builder: Builder, labels: Mapping[Any, str]) -> None:
        self.builder, self.symbols = builder, Symbols(builder.sizes, labels)
        self.values: dict[Node, Any] = {}
        self.refused: dict[Node, str] = {}

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op != "call_function" or node in self.values:
                continue
            try:
                self.values[node] = self._convert(node)
            except LoopwrightError as error:
                self.refused[node] = str(error)
                self.values[node] = self.stand_in(node.meta.get("val"))

    def stand_in(self, example: Any, name: str = "") -> Any:
        """An input like the traced value."""
        if isinstance(example, list | tuple):
            return [self.stand_in(each) for each in example]
        try:
            if isinstance(example, torch.SymInt | int):
                return example if isinstance(example, int) else self.symbols.extent(example)
            if not isinstance(example, torch.Tensor):
                raise ModelError("an argument is neither a tensor, a size nor a constant")
            check_tensor(example)
            return self.builder.input(name, self.symbols.shape(example), type_name(example.dtype))
        except ModelError as error:
            return error

    def read(self, node: Node) -> Any:
        if isinstance(value := self.values[node], ModelError):
            raise value
        return value

    def _convert(self, node: Node) -> Any:
        if node.target is operator.getitem and isinstance(parts := self.values[node.all_input_nodes[0]], list):
            return parts[node.args[1]]  # type: ignore[index]
        if is_scalar_arithmetic(node):
            return self.stand_in(node.meta["val"])
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if node.target is torch.ops.aten._assert_scalar.default:
            if isinstance(held := map_arg(node.args[0], lambda each: each.meta["val"]), torch.SymBool):
                self.symbols.require_condition(held.node.expr)
            return None
        if (place := _find_wrapped_graph(node)) is not None:
            return self._inline(node, place)
        if (target := find_supported(node)) is None:
            raise ModelError("")
        call = Call(node, self.builder, self.symbols)
        check_tensor(call.example)
        arguments, options = map_arg(_bound_arguments(node), self.read)
        results = CONVERTERS[target](call, *arguments, **options)
        return self._checked(call, results if isinstance(results, list) else [results])

    def _checked(self, call: Call, results: list[Tensor]) -> Any:
        for result, example in zip(results, call.examples, strict=False):
            shape = self.symbols.shape(example)
            gaps = [ours - theirs for ours, theirs in zip(result.shape, shape, strict=False)]
            is_other = result.ndim != len(shape) or any(isinstance(gap, int) and gap for gap in gaps)
            if is_other or result.dtype != type_name(example.dtype):
                raise ModelError(f"loopwright would give {result}, and PyTorch gives {example.dtype}{list(shape)}")
            result.name = result.name or call.node.name
        if not isinstance(call.node.meta["val"], list | tuple):
            return results[0]
        for user in call.node.users:
            if user.users and (user.target is not operator.getitem or user.args[1] not in range(len(results))):
                raise ModelError("only its first result is supported")
        return [*results, *[None] * (len(call.examples) - len(results))]

    def _inline(self, node: Node, place: int) -> list[Any]:
        body, *arguments = node.args[place:]
        assert isinstance(body, Node)
        graph: Graph = operator.attrgetter(str(body.target))(node.graph.owning_module).graph
        given = map_arg(arguments, self.values.__getitem__)
        self.values.update(zip(graph.find_nodes(op="placeholder"), given, strict=True))
        self.run(graph.nodes)
        return list(map_arg(graph.output_node().args, self.values.__getitem__)[0])  # type: ignore[arg-type]


def is_scalar_arithmetic(node: Node) -> bool:
    """Whether it works out a number from sizes. The traced value is then its whole formula."""
    return isinstance(node.meta.get("val"), _SCALARS) and not node.meta.get("unbacked_bindings")


def _find_wrapped_graph(node: Node) -> int | None:
    """For a `with` block that changes nothing in inference, the place of its graph among the arguments."""
    name = getattr(node.target, "__name__", "")
    return (
        1 if name == "wrap_with_set_grad_enabled" else 4 if name == "wrap_with_autocast" and not node.args[2] else None
    )


def find_supported(node: Node) -> Any:
    """The key of its converter. An operator in place has that of its plain form, if nothing else can see the change."""
    if node.target in CONVERTERS:
        return node.target
    if not isinstance(node.target, torch._ops.OpOverload) or not node.target._schema.is_mutable:
        return None
    namespace, name, overload = str(node.target).split(".")
    changed = node.args[0] if node.args else None
    if namespace != "aten" or not name.endswith("_") or not isinstance(changed, Node) or len(changed.users) > 1:
        return None
    is_private = changed.target in _FRESH or (changed.target not in CONVERTERS and find_supported(changed))
    plain = next(iter(overloads(f"{name[:-1]}.{overload}")), None)
    is_simple = plain in CONVERTERS and torch.Tag.pointwise in plain.tags  # type: ignore[union-attr]
    return plain if is_private and is_simple and _keeps_type(node) else None


def _keeps_type(node: Node) -> bool:
    """In place, an operand of another type is promoted as usual, but the result is then converted back."""
    examples = [each.meta.get("val") for each in node.all_input_nodes]
    return all(x.dtype in (node.meta["val"].dtype, torch.bool) for x in examples if isinstance(x, torch.Tensor))


def is_converted(node: Node) -> bool:
    """Whether a translation has a way to read it, which may still refuse its arguments."""
    checks = (operator.getitem, torch.ops.aten._assert_tensor_metadata.default, torch.ops.aten._assert_scalar.default)
    is_special = node.target in checks or is_scalar_arithmetic(node) or _find_wrapped_graph(node) is not None
    return node.op != "call_function" or is_special or find_supported(node) is not None


def _bound_arguments(node: Node) -> tuple[list[Any], dict[str, Any]]:
    """All that the operator's schema has, by position unless they are keywords only."""
    arguments, options = [], {}
    for place, formal in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        value = node.args[place] if place < len(node.args) else node.kwargs.get(formal.name, formal.default_value)
        if not formal.kwarg_only:
            arguments.append(value)
        elif formal.name not in _DESCRIBED:
            options[formal.name] = value
    return arguments, options


def describe(refused: Mapping[Node, str]) -> Sequence[str]:
    """A phrase for each operator and reason, with the name of its first node."""
    groups = collections.defaultdict[tuple[str, str], list[Node]](list)
    for node, reason in refused.items():
        name = node.target if isinstance(node.target, torch._ops.OpOverload) else getattr(node.target, "__name__", "")
        groups[str(name), reason].append(node)
    return [
        f"{name} (node {first.name}{f' and {len(others)} more' * bool(others)}){': ' * bool(reason)}{reason}"
        for (name, reason), (first, *others) in groups.items()
    ]
