"""From a module, through `torch.export`, to a `Model`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from loopwright.backends.runtime.dlpack import view_of
from loopwright.backends.runtime.signature import Array
from loopwright.ir.errors import ArgumentError, brief
from loopwright.models.errors import ModelError
from loopwright.models.graph import Builder, Tensor
from loopwright.models.model import Model
from loopwright.models.torch.conditions import find_conditions
from loopwright.models.torch.nodes import CONVERTERS, check_tensor
from loopwright.models.torch.symbols import symbols_in
from loopwright.models.torch.translating import Translator, describe, is_converted


@attrs.frozen
class _Source:
    """All that a model is read from. `conditions` are those on the sizes that the graph was traced under."""

    module: GraphModule
    inputs: Mapping[Node, str]
    weights: Mapping[Node, tuple[str, Array]]
    outputs: Mapping[str, Any]
    labels: Mapping[Any, str]
    conditions: Sequence[Any]

    def read(self, builder: Builder) -> dict[str, Tensor]:
        translator = Translator(builder, self.labels)
        for node in self.module.graph.find_nodes(op="placeholder"):
            example = node.meta.get("val")
            translator.values[node] = None if isinstance(example, torch.Tensor) else example
        for node, name in self.inputs.items():
            translator.values[node] = translator.stand_in(node.meta["val"], name)
            translator.read(node)
        constants = {id(data): builder.constant(data, name=name) for name, data in self.weights.values()}
        translator.values |= {node: constants[id(data)] for node, (_, data) in self.weights.items()}
        for condition in self.conditions:
            translator.symbols.require_condition(condition)
        translator.run(self.module.graph.nodes)
        if translator.refused:
            raise ModelError("\n  ".join(["the model uses what loopwright lacks:", *describe(translator.refused)]))
        results = {name: translator.read(x) if isinstance(x, Node) else x for name, x in self.outputs.items()}
        return {name: x if isinstance(x, Tensor) else builder.constant(x) for name, x in results.items()}


def import_model(module: Any, example_args: Any, dynamic_shapes: Any) -> Model:
    if isinstance(module, ExportedProgram):
        if dynamic_shapes is not None:
            raise ArgumentError("an ExportedProgram has its dynamic shapes already; give them to torch.export.export")
        program, title, dims = module, "model", []
    else:
        args, kwargs = _split_examples(module, example_args)
        program, title = _export(module, args, kwargs, dynamic_shapes), type(module).__name__
        dims = _find_dims(module, args, kwargs, dynamic_shapes)
    names, conditions = _name_inputs(program), find_conditions(program)
    program = _functional(program)
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
    given = dict(zip((placeholders[spec.arg.name] for spec in specs), names, strict=True))
    for node, name in given.items():
        if isinstance(node.meta.get("val"), torch.SymInt):
            raise ModelError(f"the input {name} is a dynamic int; pass it as a tensor, or as a tensor's extent")
    inputs = {node: name for node, name in given.items() if isinstance(node.meta.get("val"), torch.Tensor)}
    labels, examples = _label_sizes(inputs, dims)
    conditions = [each for each in conditions if each.free_symbols <= labels.keys()]
    weights, outputs = _copy_weights(program, placeholders), _name_outputs(program, names)
    return Model(_Source(program.graph_module, inputs, weights, outputs, labels, conditions).read, title, examples)


def _split_examples(module: Any, examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"from_torch needs a torch.nn.Module or an ExportedProgram, not {brief(module)}")
    if isinstance(examples, Mapping):
        args, kwargs = (), dict(examples)
    elif isinstance(examples, torch.Tensor | tuple | list):
        args, kwargs = (examples,) if isinstance(examples, torch.Tensor) else tuple(examples), {}
    else:
        raise ArgumentError(f"example_args must be a tuple or a dict of forward's arguments, not {brief(examples)}")
    # One tensor that is given twice would be traced as one input.
    distinct: tuple[tuple[Any, ...], dict[str, Any]] = torch.utils._pytree.tree_map_only(
        torch.Tensor, torch.Tensor.detach, (args, kwargs)
    )
    return distinct


def _export(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    try:
        with torch.no_grad():
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:  # Whatever the module's own code raises comes through here too.
        raise ModelError(f"torch.export cannot trace {type(module).__name__}: {error}") from error


def _functional(program: ExportedProgram) -> ExportedProgram:
    """With PyTorch's decompositions of the operators that we lack, and none in place. It is slow, so only on need."""
    graphs = (each.graph for each in program.graph_module.modules() if isinstance(each, GraphModule))
    if not all(is_converted(node) for graph in graphs for node in graph.nodes):
        table: Any = torch.export.default_decompositions()
        for operator in CONVERTERS.keys() & set(table.keys()):
            del table[operator]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own use of its tree specs.
            program = program.run_decompositions(table)
    if changed := [x.target for x in program.graph_signature.output_specs if x.kind.name.endswith("MUTATION")]:
        hint = "call the module's eval() first" if "num_batches" in str(changed) else "return the new values instead"
        raise ModelError(f"the module changes {', '.join(map(str, changed))} in place, which a model cannot; {hint}")
    return program


def _name_inputs(program: ExportedProgram) -> list[str]:
    """An argument has its name in `forward`, and a part of a nested one has its path after that."""
    names = [x.arg.name for x in program.graph_signature.input_specs if x.kind is InputKind.USER_INPUT]
    signature = program.module_call_graph[0].signature
    if signature is not None and signature.forward_arg_names:
        spelled = {name.lower(): name for name in signature.forward_arg_names}
        if len(spelled) == len(signature.forward_arg_names):
            return [spelled.get(name, name) for name in names]
    return names


def _name_outputs(program: ExportedProgram, taken: Sequence[str]) -> dict[str, Any]:
    """Those in a dict have their keys. None is left out."""
    pairs = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    values, tree = [value for spec, value in pairs if spec.kind is OutputKind.USER_OUTPUT], program.call_spec.out_spec
    keys = tree.context if isinstance(tree.context, list) and len(tree.context) == len(values) else [None] * len(values)
    kept = [(key, value) for key, value in zip(keys, values, strict=True) if value is not None]
    if not kept:
        raise ModelError("the module returns no tensor")
    outputs: dict[str, Any] = {}
    for number, (key, value) in enumerate(kept):
        is_named = isinstance(key, str) and key.isidentifier()
        name = str(key) if is_named else "output" if len(kept) == 1 else f"output_{number}"
        while name in taken or name in outputs:
            name += "_"
        outputs[name] = value
    return outputs


def _copy_weights(program: ExportedProgram, placeholders: Mapping[str, Node]) -> dict[Node, tuple[str, Array]]:
    """Tied weights are copied once."""
    stored, weights = {**program.state_dict, **program.constants}, {}
    copies: dict[Any, tuple[str, Array]] = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind is InputKind.USER_INPUT or not placeholders[spec.arg.name].users:
            continue
        try:
            if not isinstance(tensor := stored.get(name := spec.target or spec.arg.name), torch.Tensor):
                raise ModelError("only tensors are supported")
            check_tensor(tensor)
        except ModelError as error:
            raise ModelError(f"the weight {name} cannot be used: {error}") from None
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if key not in copies:
            copies[key] = name, view_of(tensor.detach()).copy()
        weights[placeholders[spec.arg.name]] = copies[key]
    return weights


def _find_dims(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> list[Any]:
    """For each tensor among the examples, in order, what `dynamic_shapes` says of its axes."""

    def walk(example: Any, spec: Any) -> Iterator[Any]:
        if isinstance(example, torch.Tensor):
            yield spec if isinstance(spec, Mapping) else dict(enumerate(spec or ()))
        elif isinstance(example, Mapping | tuple | list):
            for key, part in example.items() if isinstance(example, Mapping) else enumerate(example):
                yield from walk(part, None if spec is None else spec[key])

    if not isinstance(dynamic_shapes, Mapping | tuple | list):
        return []
    named = {**inspect.signature(module.forward).bind_partial(*args).arguments, **kwargs}
    try:
        return list(walk(named if isinstance(dynamic_shapes, Mapping) else [*named.values()], dynamic_shapes))
    except (LookupError, TypeError):  # The names are only a courtesy, and export accepts more forms than this.
        return []


def _label_sizes(inputs: Mapping[Node, str], dims: Sequence[Any]) -> tuple[dict[Any, str], dict[str, int]]:
    """A size has the name of its `Dim`, or else of the first axis that it is the extent of. Also its example value."""
    labels, examples = dict[Any, str](), dict[str, int]()
    specs = dims if len(dims) == len(inputs) else [{}] * len(inputs)
    axes = [
        (extent, f"{name}_{axis}", spec.get(axis))
        for (node, name), spec in zip(inputs.items(), specs, strict=True)
        for axis, extent in enumerate(node.meta["val"].shape)
        if symbols_in(extent)
    ]
    for extent, label, dim in sorted(axes, key=lambda each: not each[0].node.expr.is_Symbol):
        for symbol in sorted(symbols_in(extent) - labels.keys(), key=str):
            name = getattr(getattr(dim, "root", dim), "__name__", label)
            while name in examples or name in inputs.values():
                name += "_"
            labels[symbol], examples[name] = name, int(extent.node.shape_env.backed_var_to_val.get(symbol, 1))
    return labels, examples
