"""The programs of a model. Groups that differ only in their weights share one."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import attrs

from loopwright.backends.runtime.signature import Array
from loopwright.backends.targets.cpu import Target
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.backends.targets.parser import parse_target
from loopwright.ir.builders import te
from loopwright.ir.builders.values import Value, as_items
from loopwright.ir.expr import Buffer, Var, find_constant
from loopwright.ir.lazy import cached_property
from loopwright.ir.stmt import Block, PrimFunc
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.ir.visit import size_variables
from loopwright.models.fusion import Group
from loopwright.models.graph import Node, Tensor
from loopwright.models.operators.declare import Formula, Kind, literal
from loopwright.models.operators.views import expand
from loopwright.models.passes.storing import find_storage, is_view
from loopwright.models.sizes import as_extent, count, equating, variables_in
from loopwright.schedule.schedule import Schedule

#: What the operators that often lead a task are called in its name.
_TITLES = {
    "matrix_product": "matmul",
    "convolution": "conv",
    "transposed_convolution": "conv_transpose",
    "nearest": "resize",
    "interpolated": "resize",
    "gather_points": "gather",
    "last_writer": "scatter",
    "winograd": "conv",
    "pooled": "pool",
    "taken": "take",
    "concatenated": "concat",
}


@attrs.frozen(eq=False, slots=False, repr=False)
class Task:
    """One of a model's programs, which it runs `count` times in a call. Its weights are marked as constants.

    `sizes` are the values of its symbolic sizes that it is scheduled and tuned for. It is right for all others too.
    """

    name: str
    func: PrimFunc
    count: int
    sizes: Mapping[str, int]

    @cached_property
    def text(self) -> str:
        return attrs.evolve(self.func, name="main").script()

    def auto_schedule(self, target: str | Target = "llvm") -> Schedule:
        """The schedule that `lw.build` gives it if it is told of no other."""
        return self.schedule_with_remarks(parse_target(target))[0]

    def schedule_with_remarks(self, target: Target | GpuTarget) -> tuple[Schedule, tuple[str, ...]]:
        """The automatic schedule, and what the scheduler says of the nests that it left slow."""
        from loopwright.tuning.auto.cpu.scheduler import FOR_SIZES
        from loopwright.tuning.auto.space import DefaultSpace
        from loopwright.tuning.search.decisions import following, run_space

        space = DefaultSpace(target, sizes={var: self.sizes[var.name] for var in _sizes_of(self.func)})
        sch = run_space(self.func, space, following({FOR_SIZES: 1}))
        return sch, tuple(note for outcome in space.outcomes.values() for note in outcome.notes)

    @property
    def summary(self) -> str:
        """Its arrays, without the vectors if it has others."""
        arrays = [x for x in self.func.params if sum(find_constant(extent) != 1 for extent in x.shape) > 1]
        return " ".join(f"{x.name}[{','.join(map(str, x.shape))}]" for x in arrays or self.func.params if x.shape)

    def __repr__(self) -> str:
        return f"<Task {self.name}: {self.summary}, used {self.count} time{'s' * (self.count != 1)}>"


@attrs.frozen(eq=False)
class Use:
    """One run of a task. `arguments` are by the names of its parameters, apart from sizes."""

    task: Task
    arguments: Mapping[str, Tensor]


class _Outline:
    """A group with the views that it reads through, and the tensors that come from outside."""

    def __init__(self, group: Group) -> None:
        self.results, self.nodes, self.leaves = group.results, list[Node](), list[Tensor]()
        self._own = set(group.nodes)
        self._numbers: dict[Tensor, int] = {}
        for node in group.nodes:
            self._add(node)

    def _add(self, node: Node) -> None:
        for operand in (each for each in node.operands if each not in self._numbers):
            storage = find_storage(operand)
            if operand.node is not None and is_view(operand) and (storage is None or storage.node in self._own):
                self._add(operand.node)
            else:
                self._numbers[operand] = len(self._numbers)
                self.leaves.append(operand)
        self.nodes.append(node)
        self._numbers |= {result: len(self._numbers) + place for place, result in enumerate(node.results)}

    @property
    def structure(self) -> Hashable:
        """Equal for groups that differ at most in the numbers in their constants."""
        number = self._numbers.__getitem__
        leaves = tuple((number(x), x.shape, x.dtype, _kind_of(x)) for x in self.leaves)
        nodes = tuple((x.operator, tuple(map(number, x.operands)), repr(x.attributes)) for x in self.nodes)
        return leaves, nodes, tuple(map(number, self.results))


def _kind_of(leaf: Tensor) -> Hashable:
    if (data := leaf.data) is None:
        return None
    return leaf.is_constant, tuple(data.flat) if data.dtype == object else without_repeats(data).shape


def without_repeats(data: Array) -> Array:
    """A constant that was broadcast, with extent 1 along the axes that repeat it."""
    return data[(..., *(slice(None) if stride else slice(1) for stride in data.strides))]


def make_uses(groups: Sequence[Group], sizes: Mapping[str, int]) -> list[Use]:
    """A use for each group. `sizes` are the likely values of the model's symbolic sizes."""
    outlines, alike = list(map(_Outline, groups)), collections.defaultdict[Hashable, list[_Outline]](list)
    for outline in outlines:
        alike[outline.structure].append(outline)
    uses, names = {}, collections.Counter[str]()
    for members in alike.values():
        names[title := _title(members[0].nodes)] += 1
        name = f"{title}_{names[title]}"
        func, params = _write_program(members[0], _find_literals(members), name)
        known = {var.name: sizes[var.name] for var in _sizes_of(func)}
        task = Task(name, func, len(members), known)
        for outline in members:
            tensors = [*outline.leaves, *outline.results]
            uses[outline] = Use(task, {param: tensors[place] for param, place in params.items()})
    return [uses[outline] for outline in outlines]


def _title(nodes: Sequence[Node]) -> str:
    products = [node for node in nodes if node.operator.kind is Kind.PRODUCT]
    if len(products) > 1:
        return "attention"
    others = [node for node in nodes if node.operator.kind is Kind.OTHER]
    leader = next(iter(products or others or [node for node in nodes if not is_view(node.results[0])]))
    return str(leader.attributes.get("how") or _TITLES.get(leader.operator.name, leader.operator.name))


def _find_literals(members: Sequence[_Outline]) -> set[int]:
    """The places of the leaves that stand in the program's text: sizes, and single numbers on which all uses agree."""
    found = set()
    for place, leaves in enumerate(zip(*(each.leaves for each in members), strict=True)):
        arrays = [without_repeats(leaf.data) for leaf in leaves if leaf.data is not None]
        if arrays and (arrays[0].dtype == object or (arrays[0].size <= 1 and len({x.tobytes() for x in arrays}) == 1)):
            found.add(place)
    return found


def _write_program(outline: _Outline, literals: set[int], name: str) -> tuple[PrimFunc, dict[str, int]]:
    """The function, and for each of its arrays the place among the leaves and then the results."""
    made: dict[Tensor, Any] = {}
    params: dict[str, tuple[te.Tensor, int]] = {}
    with equating(lambda first, second: None):  # The importer has recorded these, and each call checks them.
        for place, leaf in enumerate(outline.leaves):
            data = None if leaf.data is None else without_repeats(leaf.data)
            if data is not None and place in literals:
                tensor: te.Tensor = literal(data, leaf.dtype)
            else:
                letter = "w" if leaf.is_constant else "x"
                label = f"{letter}{sum(each.startswith(letter) for each in params)}"
                tensor = te.placeholder(leaf.shape if data is None else data.shape, leaf.dtype, label)
                params[label] = tensor, place
            made[leaf] = expand(tensor, leaf.shape)
        inlined = _find_inlined(outline)
        for node in outline.nodes:
            results = as_items(node.operator.formula(*map(made.__getitem__, node.operands), **node.attributes))
            for old, new in zip(node.results, results, strict=True):
                made[old] = new.inlined() if old in inlined and isinstance(new, Formula) else new
    for number, result in enumerate(outline.results):
        params[f"y{number}"] = made[result], len(outline.leaves) + number
    func = _assemble({label: tensor for label, (tensor, _) in params.items()}, outline, name)
    return func, {label: place for label, (_, place) in params.items()}


def _find_inlined(outline: _Outline) -> set[Tensor]:
    """A chain of elementwise nodes is one stage, which leaves the scheduler less to do and its trace shorter."""
    readers = collections.defaultdict[Tensor, list[Node]](list)
    for node in outline.nodes:
        for operand in node.operands:
            readers[operand].append(node)

    def is_link(tensor: Tensor) -> bool:
        if tensor.node is None or len(readers[tensor]) != 1:
            return False
        (reader,) = readers[tensor]
        is_chain = tensor.node.operator.kind is reader.operator.kind is Kind.ELEMENTWISE
        return is_chain and count(reader.results[0].shape) == count(tensor.shape)

    results = (result for node in outline.nodes for result in node.results if result not in outline.results)
    return {result for result in results if result.is_constant or is_link(result)}


def _assemble(params: Mapping[str, te.Tensor], outline: _Outline, name: str) -> PrimFunc:
    """A size that is no parameter's whole extent becomes a scalar parameter."""
    whole = {extent for tensor in params.values() for extent in map(as_extent, tensor.shape)}
    scalars = [Value(var) for var in _sizes_in(outline) if as_extent(Value(var)) not in whole]
    func = te.create_prim_func([*scalars, *params.values()], name)
    arrays = [param for param in func.params if isinstance(param, Buffer)]
    named = {old: attrs.evolve(old, name=label) for old, label in zip(arrays, params, strict=True)}
    root = map_accesses(func.body, buffers=named)
    assert isinstance(root, Block)
    func = attrs.evolve(func, params=(*func.params[: len(scalars)], *named.values()), body=root)
    return func.with_constants(*(label for label in params if label.startswith("w")))


def _sizes_in(outline: _Outline) -> list[Var]:
    extents: list[Any] = [size for node in outline.nodes for size in node.sizes]
    for leaf in outline.leaves:
        extents += [*leaf.shape, *(leaf.data.flat if leaf.data is not None and leaf.data.dtype == object else ())]
    return variables_in(*extents)


def _sizes_of(func: PrimFunc) -> list[Var]:
    return [*(param for param in func.params if isinstance(param, Var)), *size_variables(func)]
