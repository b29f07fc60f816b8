"""The calls that make up one run of a model, and the words of the driver's frame that each takes.

The frame begins with the slots of the whole: the weights, the inputs, the outputs and the sizes. Two small programs run
first. One checks the sizes and gives the arena's, and the other stores the address of each region and each weight.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from loopwright.backends.lowering.failures import OUT_OF_BOUNDS
from loopwright.backends.targets.cpu import Target
from loopwright.ir.arith.index import Index, constant, extreme, of_atom
from loopwright.ir.builders import te
from loopwright.ir.expr import ZERO, Buffer, Cast, Load, Var, integer
from loopwright.ir.operators import binary
from loopwright.ir.stmt import FROZEN_KEY, Block, For, PrimFunc, Stmt, Store, sequence
from loopwright.ir.visit import size_variables
from loopwright.models.graph import Tensor
from loopwright.models.model import Model
from loopwright.models.passes.storing import find_storage
from loopwright.models.runtime.arena import Arena, plan_arena
from loopwright.models.runtime.compiling import Piece, TaskCode, cached
from loopwright.models.runtime.weights import Weights
from loopwright.models.sizes import Size, as_extent, is_nonnegative
from loopwright.models.tasks import Task

#: The arena grows in such steps, so that the heap can hand one block to calls of about the same size.
_ARENA_STEP = 2**18


@attrs.frozen
class Call:
    """`words` are for the slots of the piece. `errors` has new texts for some of its failures."""

    title: str
    piece: int
    words: tuple[int, ...]
    errors: Mapping[str, str]


@attrs.frozen
class Wiring:
    """The frame has `words` in all, of which `slots` are given.

    The word `table` points at the next, where the first call stores the arena's bytes. The arena's address follows.
    """

    pieces: tuple[Piece, ...]
    calls: tuple[Call, ...]
    slots: int
    words: int

    @property
    def table(self) -> int:
        return self.slots


def declare(model: Model, weights: Weights) -> PrimFunc:
    """A function with the model's parameters, which only says which of them are written."""
    memory = te.placeholder(weights.memory.shape, "uint8", "weights")
    inputs = [te.placeholder(each.shape, each.dtype, each.name) for each in model.graph.inputs]
    outputs = [_zeros(tensor, name) for name, tensor in model.graph.outputs.items()]
    func = te.create_prim_func([memory, *inputs, *outputs], model.name)
    return attrs.evolve(func, attributes={FROZEN_KEY: 1})


def _zeros(tensor: Tensor, name: str) -> te.Tensor:
    zeros: te.Tensor = te.compute(tensor.shape, lambda *at: te.const(0, tensor.dtype), name)
    return zeros


def wire(model: Model, func: PrimFunc, codes: Mapping[Task, TaskCode], weights: Weights, target: Target) -> Wiring:
    """`func` is what `declare` gave."""
    graph, sizes = model.graph, size_variables(func)
    words = {find_storage(x): 1 + place for place, x in enumerate((*graph.inputs, *graph.outputs.values()))}
    size_words = {var.name: len(func.params) + place for place, var in enumerate(sizes)}
    table = len(func.params) + len(sizes)
    arena = plan_arena(model.uses, [each for each in words if each], model.sizes)
    words |= {tensor: table + 3 + region for tensor, region in arena.regions.items()}
    first_weight, facts = table + 2 + len(arena.bounds), _find_conditions(model)
    errors = {OUT_OF_BOUNDS["writes"].format(f"check{n}"): _explain(fact) for n, fact in enumerate(facts)}
    calls = [
        Call("", 0, (*[table] * (1 + len(facts)), *size_words.values()), errors),
        Call("", 1, (0, 0, table + 2, table, *size_words.values()), {}),
    ]
    for use, packed, kept in zip(model.uses, weights.packed, weights.kept, strict=True):
        named = size_words | {name: first_weight + entry for name, entry in kept.items()}
        named |= {name: words[find_storage(x)] for name, x in use.arguments.items() if x.data is None}
        own = (*(first_weight + entry for entry in packed), *(named[name] for name in codes[use.task].slots))
        calls.append(Call(use.task.name, 2 + list(codes).index(use.task), own, _name_failures(use.arguments)))
    first = [_measuring(arena, facts, sizes), _placing(arena, weights.count, sizes)]
    pieces = [cached(lambda: Piece.of(each, target), target, "wiring", each.script()) for each in first]  # noqa: B023
    return Wiring((*pieces, *(x.piece for x in codes.values())), tuple(calls), table, first_weight + weights.count)


def _find_conditions(model: Model) -> list[Index]:
    """What must not be negative: the importer's facts, and each extent that could be."""
    shapes = (tensor.shape for node in model.graph.nodes for tensor in node.results)
    extents = dict.fromkeys(extent for shape in shapes for extent in shape if isinstance(extent, Size))
    open_extents = [extent.index for extent in extents if not is_nonnegative(extent, model.graph.facts)]
    return [fact for fact in (*model.graph.facts, *open_extents) if not is_nonnegative(as_extent(fact))]


def _explain(fact: Index) -> str:
    greater = Index({atom: scale for atom, scale in fact.terms.items() if scale > 0}, max(fact.constant, 0))
    return f"the model needs {as_extent(greater - fact)} <= {as_extent(greater)}, which the inputs' shapes do not meet"


def _name_failures(arguments: Mapping[str, Tensor]) -> dict[str, str]:
    form = OUT_OF_BOUNDS["reads"]
    return {form.format(name): f"an index into {x.name} is out of range" for name, x in arguments.items() if x.name}


def _measuring(arena: Arena, facts: Sequence[Index], sizes: Sequence[Var]) -> PrimFunc:
    """A condition that fails is a store out of bounds, which is the one way in which a program can fail."""
    checks = [Buffer(f"check{number}", (integer(1),), "int64") for number in range(len(facts))]
    zero, table = Cast("int64", ZERO), Buffer("table", (integer(1),), "int64")
    stores = [
        Store(x, (extreme("max", -fact, constant(0)).tree(),), zero) for x, fact in zip(checks, facts, strict=True)
    ]
    total = (arena.bounds[-1] // _ARENA_STEP + 1) * _ARENA_STEP
    return _function([*checks, table, *sizes], [*stores, Store(table, (ZERO,), total.tree("int64"))])


def _placing(arena: Arena, count: int, sizes: Sequence[Var]) -> PrimFunc:
    """The table has the arena's bytes and its address, then the regions, and then the weights."""
    offsets, first = Buffer("offsets", (integer(count),), "int64"), 1 + len(arena.bounds)
    table = Buffer("table", (integer(first + count),), "int64")
    weights, base, entry = Var("weights", "int64"), Var("arena", "int64"), Var("entry", "int32")
    starts = enumerate(arena.bounds[:-1], 2)
    stores = [Store(table, (integer(word),), (start + of_atom(base)).tree("int64")) for word, start in starts]
    store = Store(table, ((of_atom(entry) + first).tree(),), binary("+", weights, Load(offsets, (entry,))))
    return _function([offsets, weights, base, table, *sizes], [*stores, For(entry, integer(count), store)])


def _function(params: Sequence[Buffer | Var], body: Sequence[Stmt]) -> PrimFunc:
    return PrimFunc(tuple(params), Block("root", (), (), sequence(body)))
