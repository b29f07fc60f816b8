"""A part of a graph from `torch.compile`, as a callable on tensors. Its weights arrive with each call."""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule

from loopwright.backends.runtime.dlpack import view_of
from loopwright.backends.runtime.signature import Array
from loopwright.ir.errors import LoopwrightError
from loopwright.models import operators as ops
from loopwright.models.building import build_with_schedules
from loopwright.models.graph import Builder, Tensor
from loopwright.models.model import Model
from loopwright.models.torch.nodes import type_name
from loopwright.models.torch.pages import Span
from loopwright.models.torch.symbols import example_value, symbols_in
from loopwright.models.torch.translating import Translator, describe
from loopwright.models.torch.watching import Watch

#: How many sets of weights, such as those of instances of one class, a part keeps packed.
_MOST_PACKED = 128
#: Weights that change before this many calls in a row are no constants, and become inputs.
_MOST_CHANGES = 8


class Part:
    """Called with values like `examples`. The first are the arguments of `module`, and the rest are sizes it needs.

    The arguments at the places `weights` are constants of the kernel, which is built again when they change. `options`
    are for `lw.build`. `warn` hears why PyTorch had to run the part after all.
    """

    def __init__(
        self,
        module: GraphModule,
        examples: Sequence[Any],
        weights: Collection[int],
        options: dict[str, Any],
        warn: Callable[[str], None],
    ) -> None:
        self.__name__ = "loopwright_part"
        self._module, self._examples, self._options, self._warn = module, examples, options, warn
        self._placeholders = module.graph.find_nodes(op="placeholder")
        tensors = [place for place, each in enumerate(examples) if isinstance(each, torch.Tensor)]
        self._weights = [place for place in tensors if place in weights]
        self._take_weights = _taking(self._weights)
        self._inputs = [(place, _memory_order(examples[place])) for place in tensors if place not in weights]
        extents = {size.node.expr for place in tensors for size in examples[place].shape if symbols_in(size)}
        places = {each.node.expr: place for place, each in enumerate(examples) if symbols_in(each)}
        #: A size that is no input's extent reaches the kernel as that of an empty array.
        self._sizes = [place for symbol, place in places.items() if symbol.is_Symbol and symbol not in extents]
        self._labels = {symbol: str(symbol) for symbol in (*extents, *places) if symbol.is_Symbol}
        self._likely = {str(symbol): example_value(examples[place]) for symbol, place in places.items()}
        returned: Any = module.graph.output_node().args[0]
        self._is_single = not isinstance(returned, list | tuple)
        self._results = [returned] if self._is_single else returned
        orders = (_memory_order(node.meta["val"]) for node in self._results)
        self._inverses = [order and tuple(np.argsort(order).tolist()) for order in orders]
        self._packed: dict[tuple[int, ...], tuple[Watch, Callable[..., Any], list[Any]]] = {}
        self._lock, self._changes, self._held = threading.Lock(), 0, 0
        #: What takes the calls once this part has given up.
        self._successor: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._successor is not None:
            return self._successor(*arguments)
        addresses = tuple(map(torch.Tensor.data_ptr, self._take_weights(arguments)))
        if (packed := self._packed.get(addresses)) and not packed[0].has_changed():
            kernel, self._changes = packed[1], 0
        else:
            del packed  # So that the old weights are freed before the new ones are packed.
            if (made := self._pack(addresses, arguments)) is None:
                return self(*arguments)
            kernel = made
        if self._sizes and min(arguments[place] for place in self._sizes) < 0:
            return self._run_in_pytorch(*arguments)
        arrays = [_in_order(_as_array(arguments[place]), order) for place, order in self._inputs]
        try:
            outputs = kernel(*arrays, *[np.empty((arguments[place], 0), np.uint8) for place in self._sizes])
        except LoopwrightError as error:
            results = self._run_in_pytorch(*arguments)  # For a bad index, this raises as usual.
            self._warn(f"a call that loopwright refuses: {error}")
            return results
        pairs = zip(outputs if isinstance(outputs, tuple) else (outputs,), self._inverses, strict=True)
        results = [_as_tensor(_in_order(output, order)) for output, order in pairs]
        return results[0] if self._is_single else results

    def _run_in_pytorch(self, *arguments: Any) -> Any:
        return self._module(*arguments[: len(self._placeholders)])

    def _pack(self, addresses: tuple[int, ...], arguments: Sequence[Any]) -> Callable[..., Any] | None:
        """The kernel for these weights, or None if there is a successor. Its code is usually in the disk cache."""
        with self._lock:
            if self._successor is not None:
                return None
            if (packed := self._packed.get(addresses)) and not packed[0].has_changed():
                return packed[1]  # Another thread was first.
            self._packed.pop(addresses, None)
            del packed
            self._changes += len(self._packed) < self._held  # Another instance's weights replace none.
            if self._changes >= _MOST_CHANGES:
                self._successor = self._with_fewer_weights(arguments)
                self._packed.clear()
                return None
            weights = self._take_weights(arguments)
            watch = Watch(map(_span_of, weights))
            arrays = [view_of(each.detach().resolve_neg()) for each in weights]
            try:
                model = Model(functools.partial(self._read, arrays), "graph", self._likely)
                target, database = self._options.get("target", "llvm"), self._options.get("database")
                kernel = build_with_schedules(model, target, database, None)
            except LoopwrightError as error:
                self._successor = self._run_in_pytorch
                self._warn(f"a graph that loopwright cannot build: {error}")
                return None
            finally:
                arrays.clear()
            if len(self._packed) >= _MOST_PACKED:
                self._packed.pop(next(iter(self._packed.copy())), None)
            # Packed weights go when any of their sources does.
            forget = functools.partial(self._packed.pop, addresses)
            self._packed[addresses] = watch, kernel, [weakref.ref(each.untyped_storage(), forget) for each in weights]
            self._held = len(self._packed)
            return kernel

    def _with_fewer_weights(self, arguments: Sequence[Any]) -> Part:
        """Buffers are the likelier to change, so they go first."""
        kept = [place for place in self._weights if isinstance(arguments[place], torch.nn.Parameter)]
        return Part(self._module, self._examples, kept if kept != self._weights else (), self._options, self._warn)

    def _read(self, weights: Sequence[Array], builder: Builder) -> dict[str, Tensor]:
        translator, nodes = Translator(builder, self._labels), self._placeholders
        for node, example in zip(nodes, self._examples, strict=False):
            if not isinstance(example, torch.Tensor):
                translator.values[node] = translator.stand_in(example)
        for place, data in zip(self._weights, weights, strict=True):
            translator.values[nodes[place]] = builder.constant(data, name=nodes[place].name)
        for place, order in self._inputs:
            example = self._examples[place]
            shape = translator.symbols.shape(example)
            stored = [shape[axis] for axis in order] if order else shape
            given = builder.input(f"input_{place}", stored, type_name(example.dtype))
            translator.values[nodes[place]] = ops.transpose(given, np.argsort(order).tolist()) if order else given
        for place in self._sizes:
            builder.input(f"input_{place}", (translator.symbols.extent(self._examples[place]), 0), "uint8")
        translator.run(self._module.graph.nodes)
        if translator.refused:
            raise LoopwrightError("; ".join(describe(translator.refused)))
        results = ((translator.read(node), _memory_order(node.meta["val"])) for node in self._results)
        return {f"output_{n}": ops.transpose(x, order) if order else x for n, (x, order) in enumerate(results)}


def _taking(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda values: [values[place] for place in places]


def _as_array(tensor: torch.Tensor) -> Array:
    """DLPack would take several times as long, which counts in each call of a small graph."""
    return view_of(tensor.detach().resolve_neg()) if tensor.dtype is torch.bfloat16 else tensor.numpy(force=True)


def _as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V":  # Of our types, only bfloat16.
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _in_order(array: Array, order: Sequence[int] | None) -> Array:
    return array.transpose(order) if order else array


def _memory_order(example: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the slowest to the quickest, unless that is their own order."""
    strides, extents = (list(map(example_value, sizes)) for sizes in (example.stride(), example.shape))
    moving = [axis for axis in range(example.ndim) if strides[axis] and extents[axis] != 1]
    ranked = iter(sorted(moving, key=lambda axis: -strides[axis]))
    order = tuple(next(ranked) if axis in moving else axis for axis in range(example.ndim))
    return None if order == tuple(range(example.ndim)) else order


def _span_of(tensor: torch.Tensor) -> Span:
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel())
