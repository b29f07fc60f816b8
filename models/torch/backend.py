"""The back end of `torch.compile(module, backend="loopwright")`.

PyTorch first traces the graph down to ATen operators that change nothing in place, and itself copies new values into
the inputs that the module changes.
"""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._guards import CompileContext, TracingContext
from torch.fx import GraphModule, Node

from loopwright.ir.errors import ArgumentError, brief
from loopwright.models.errors import FallbackWarning
from loopwright.models.graph import Builder
from loopwright.models.sizes import Assumptions, equating
from loopwright.models.torch.nodes import CONVERTERS
from loopwright.models.torch.partitioning import partition
from loopwright.models.torch.parts import Part
from loopwright.models.torch.symbols import symbols_in
from loopwright.models.torch.translating import Translator, describe

_OPTIONS = ("target", "database")
_GRADIENTS = "a graph that needs gradients; for inference, call it under torch.no_grad() or torch.inference_mode()"
#: What has been said of each function, so that it is not said again when the function is compiled for other shapes.
_WARNED = collections.defaultdict[object, set[object]](set)


def compile_graph(
    module: GraphModule, examples: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` may have the `target` and the `database` of `lw.build`. The modes of `torch.compile` change nothing."""
    if unknown := [name for name in options or () if name not in _OPTIONS]:
        raise ArgumentError(f"loopwright has no option {brief(unknown[0])}; it has {' and '.join(_OPTIONS)}")
    warn = _make_warner()
    results = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    if torch.is_grad_enabled() and any(isinstance(each, torch.Tensor) and each.requires_grad for each in results):
        warn(_GRADIENTS)
        return module.forward
    if devices := {each.device.type for each in examples if isinstance(each, torch.Tensor)} - {"cpu"}:
        warn(f"a graph with tensors on the device {min(devices)}")
        return module.forward

    def for_training(graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        warn(_GRADIENTS)
        return _boxed(graph)

    def for_inference(graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        return _boxed(_compile(graph, dict(options or {}), warn))

    trace = aot_autograd(fw_compiler=for_training, inference_compiler=for_inference, decompositions=_decompositions())
    compiled: Callable[..., Any] = trace(module, examples)
    return compiled


def _make_warner() -> Callable[..., None]:
    compilation = CompileContext.current_compile_id()
    if compilation is None or not compilation.frame_compile_id:
        _WARNED.pop(compilation and compilation.frame_id, None)
    said = _WARNED[compilation and compilation.frame_id]

    def warn(what: str, topic: object = None) -> None:
        if (topic := topic or what.partition(":")[0]) not in said:
            said.add(topic)
            warnings.warn(f"this runs in PyTorch, not in loopwright: {what}", FallbackWarning, stacklevel=2)

    return warn


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table: Any = core_aten_decompositions()
    return {key: rule for key, rule in table.items() if key not in CONVERTERS}


def _boxed(module: GraphModule) -> Callable[..., Any]:
    """PyTorch passes the arguments in one list to a function that is marked so."""
    forward = module.forward

    def run(arguments: list[Any]) -> Any:
        return forward(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _compile(module: GraphModule, options: dict[str, Any], warn: Callable[..., None]) -> GraphModule:
    placeholders = module.graph.find_nodes(op="placeholder")
    if refused := _find_refused(module):
        warn("; ".join(describe(refused)), frozenset(str(node.target) for node in refused))
    parts, calls = partition(module, refused)
    outer = parts.graph.find_nodes(op="placeholder")
    known = {new: old.meta.get("val") for old, new in zip(placeholders, outer, strict=True)}
    constants = {*(outer[place] for place in _find_weights(placeholders)), *parts.graph.find_nodes(op="get_attr")}
    sizes = [node for node in outer if symbols_in(known[node]) and known[node].node.expr.is_Symbol]
    for call in calls:
        inner = parts.get_submodule(str(call.target))
        assert isinstance(inner, GraphModule)
        given: list[Any] = list(call.args)
        traced = [node.meta.get("val") for node in inner.graph.find_nodes(op="placeholder")]
        if not inner.graph.output_node().all_input_nodes:
            continue  # It has nothing but checks.
        needed = _symbols_of(inner)
        extra = [node for node in sizes if node not in given and symbols_in(known[node]) <= needed]
        places = [place for place, node in enumerate(given) if node in constants]
        part = Part(inner, [*traced, *map(known.get, extra)], places, options, warn)
        call.op, call.target, call.args = "call_function", part, (*given, *extra)
    parts.recompile()
    return parts


def _find_refused(module: GraphModule) -> dict[Node, str]:
    """A trial translation, which needs no weights."""
    placeholders = module.graph.find_nodes(op="placeholder")
    given = (node.meta.get("val") for node in placeholders)
    symbols = [each.node.expr for each in given if symbols_in(each) and each.node.hint is not None]
    translator = Translator(Builder(Assumptions({})), {each: str(each) for each in symbols if each.is_Symbol})
    with equating(lambda first, second: None):
        for node in (*placeholders, *module.graph.find_nodes(op="get_attr")):
            translator.values[node] = translator.stand_in(node.meta.get("val"))
        translator.run(module.graph.nodes)
    return translator.refused


def _find_weights(placeholders: Sequence[Node]) -> Collection[int]:
    """The places of the parameters and buffers that the graph leaves as they are. A wrong guess costs only time."""
    context = TracingContext.try_get()
    if context is None or (facts := context.fw_metadata) is None or len(facts.input_info) != len(placeholders):
        return ()
    examples = {place: placeholders[place].meta.get("val") for place in facts.static_input_indices}
    fixed = (
        place for place, x in examples.items() if isinstance(x, torch.Tensor) and not symbols_in(*x.shape, *x.stride())
    )
    return [place for place in fixed if not facts.input_info[place].mutates_data]


def _symbols_of(module: GraphModule) -> set[Any]:
    values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    return symbols_in(*(size for x in values for size in (x.shape if isinstance(x, torch.Tensor) else (x,))))
