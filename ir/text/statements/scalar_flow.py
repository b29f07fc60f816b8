"""Finds, in a function's syntax tree, the scalars that need memory because a read may see one of several assignments.

Assignments that one read may see belong to one scalar. Any other assignment only names a value, even if its name is
assigned elsewhere too. So two nests that each have a `total` share nothing.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from loopwright.ir.text.statements.local_arrays import find_array_maker

#: For each level from the function's body inward: the identity of a suite, and the statement in it.
_Place = tuple[tuple[int, ast.stmt | None], ...]


@attrs.define(eq=False)
class Scalar:
    """`first` is the earliest statement that mentions it, in the innermost suite that holds all of them.

    Unless `may_be_unset`, every read sees an assignment that ran since `first` last began. One that `is_given` has a
    value when the function starts. One that `starts_assigned` gets a value from `first` itself, on every path.
    """

    name: str
    first: ast.stmt | None
    may_be_unset: bool
    is_given: bool
    starts_assigned: bool
    #: Whether the name of a buffer, an axis or the like is among what a read may see.
    is_declared: bool


@attrs.define
class ScalarFlow:
    scalars: list[Scalar] = attrs.Factory(list)
    #: By the name that is assigned, or that a loop sets in each iteration.
    targets: dict[ast.Name, Scalar] = attrs.Factory(dict)
    #: The loop variables that are read after their loops and have no value before them.
    presets: dict[ast.Name, Scalar] = attrs.Factory(dict)
    #: What each statement reads itself, without the statements inside it.
    reads: dict[ast.stmt, list[Scalar]] = attrs.Factory(dict)

    def is_carried_by(self, loop: ast.For) -> bool:
        """Whether the body of `loop` assigns a scalar whose value may outlive an iteration."""
        inside = {node for stmt in loop.body for node in ast.walk(stmt)}
        assigned = (scalar for target, scalar in self.targets.items() if target in inside or target is loop.target)
        return any(scalar.may_be_unset or scalar.first not in inside for scalar in assigned)


@attrs.define(eq=False)
class _Value:
    """What a name holds: one of `inputs` where paths join, and otherwise what `kind` says."""

    name: str
    kind: str  # "join", "unset", "given", "assigned", "declared", "counter" or "preset"
    place: _Place = ()
    target: ast.Name | None = None
    inputs: list[_Value] = attrs.Factory(list)
    #: Whether no assignment before it in the text reaches it.
    is_blank: bool = False
    #: Whether none does but those of loop variables.
    is_leftover: bool = False
    neighbours: list[_Value] = attrs.Factory(list)
    is_read: bool = False


_Names = dict[str, _Value]
#: A value, a place, and whether the value is read there or assigned.
_Mention = tuple[_Value, _Place, bool]


def _joined(inputs: list[_Value]) -> _Value:
    is_blank, is_leftover = all(x.is_blank for x in inputs), all(x.is_leftover for x in inputs)
    return _Value(inputs[0].name, "join", inputs=inputs, is_blank=is_blank, is_leftover=is_leftover)


def find_scalars(
    body: Sequence[ast.stmt],
    given: Mapping[str, bool],
    is_declaration: Callable[[ast.expr], bool],
    is_constant: Callable[[str], bool],
) -> ScalarFlow:
    """`given` says which of the names at the start are numbers. What `is_declaration` accepts is none.

    As in TVMScript, a loop without `break` only hides a name that is in scope, unless that name is assigned again.
    A name that `is_constant` around the function is only hidden too, if some read of it may see no assignment.
    """
    tracer = _Tracer(body, given, is_declaration, set(), set())
    flow = tracer.finish()
    changing = tracer.hidden & {scalar.name for scalar in flow.scalars}
    unsure = {scalar.name for scalar in flow.scalars if scalar.may_be_unset or scalar in flow.presets.values()}
    constants = set(filter(is_constant, unsure))
    return _Tracer(body, given, is_declaration, changing, constants).finish() if changing or constants else flow


def has_break(nodes: Iterable[ast.stmt]) -> bool:
    """Whether a `break` among `nodes` leaves the loop around them."""
    pending = list(nodes)
    while pending:
        if isinstance(node := pending.pop(), ast.Break):
            return True
        if isinstance(node, ast.If | ast.With):
            pending += node.body
        pending += getattr(node, "orelse", ())
    return False


def _is_open_ended(node: ast.stmt | None) -> bool:
    return isinstance(node, ast.While) or (isinstance(node, ast.For) and has_break(node.body))


def _leaves(target: ast.expr) -> list[ast.expr]:
    if isinstance(target, ast.Tuple | ast.List):
        return [leaf for item in target.elts for leaf in _leaves(item)]
    return [target]


def _targets(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, ast.Assign):
        return [leaf for target in node.targets for leaf in _leaves(target)]
    return _leaves(node.target) if isinstance(node, ast.AugAssign | ast.AnnAssign | ast.For) else []


class _Tracer:
    def __init__(
        self,
        body: Sequence[ast.stmt],
        given: Mapping[str, bool],
        is_declaration: Callable[[ast.expr], bool],
        changing: set[str],
        constants: set[str],
    ) -> None:
        self._is_declaration, self._changing, self._constants = is_declaration, changing, constants
        #: The names that some loop hides.
        self.hidden: set[str] = set()
        self._names: _Names = {
            name: _Value(name, "given" if is_number else "declared", ((id(body), None),))
            for name, is_number in given.items()
        }
        #: For each open suite, the names that it has defined, and the values that come back when it ends.
        self._suites: list[tuple[set[str], _Names]] = [(set(given), {})]
        self._place: _Place = ()
        self._is_reached = True
        #: For each open loop: the names that it assigns, and their values at each `break` and at each `continue`.
        self._loops: list[tuple[list[str], list[_Names], list[_Names]]] = []
        self._assigned: dict[ast.stmt, list[str]] = {}
        #: In the order of the text.
        self._mentions: list[_Mention] = [(v, v.place, False) for v in self._names.values()]
        self._suite(body)

    def _assigned_in(self, node: ast.stmt) -> list[str]:
        if node not in self._assigned:
            names = [target.id for target in _targets(node) if isinstance(target, ast.Name)]
            if isinstance(node, ast.For | ast.While | ast.If | ast.With):
                names += [name for x in (*node.body, *getattr(node, "orelse", ())) for name in self._assigned_in(x)]
            self._assigned[node] = list(dict.fromkeys(names))
        return self._assigned[node]

    def _value(self, name: str) -> _Value:
        return self._names.get(name) or _Value(name, "unset", is_blank=True, is_leftover=True)

    def _now(self, names: Iterable[str]) -> list[_Names]:
        """The values of `names` on the path that leads here, if any does."""
        return [{name: self._value(name) for name in names}] if self._is_reached else []

    def _join(self, paths: Sequence[_Names]) -> None:
        self._is_reached = bool(paths)
        for name in paths[0] if paths else ():
            inputs = list(dict.fromkeys(path[name] for path in paths))
            self._names[name] = _joined(inputs) if inputs[1:] else inputs[0]

    def _read(self, *exprs: ast.AST | None) -> None:
        pending = [expr for expr in exprs if expr is not None]
        while pending:
            if not isinstance(expr := pending.pop(), ast.Name):
                pending += ast.iter_child_nodes(expr)
            elif (value := self._names.get(expr.id)) and not value.is_blank:
                self._mentions.append((value, self._place, True))

    def _is_in_scope(self, name: str) -> bool:
        return any(name in defined for defined, _ in self._suites)

    def _hides_constant(self, name: str, loops: Iterable[ast.stmt | None]) -> bool:
        """It does not where one of `loops` has a `while` or a `break`, which TVMScript's scopes do not govern."""
        return name in self._constants and not self._is_in_scope(name) and not any(map(_is_open_ended, loops))

    def _define(self, target: ast.Name, kind: str, is_scoped: bool = False) -> None:
        defined, restored = self._suites[-1]
        name = target.id
        is_scoped |= kind == "assigned" and self._hides_constant(name, (node for _, node in self._place))
        if kind != "preset":
            defined.add(name)
        if is_scoped:
            restored.setdefault(name, self._value(name))
        self._names[name] = value = _Value(name, kind, self._place, target, is_leftover=kind in ("counter", "preset"))
        self._mentions.append((value, self._place, False))

    def _suite(self, nodes: Sequence[ast.stmt], counters: Sequence[tuple[ast.Name, bool]] = ()) -> None:
        outer = self._place
        self._suites.append((set(), {}))
        for target, hides in counters:
            self._place = (*outer, (id(nodes), outer[-1][1]))
            self._define(target, "counter", hides)
        for node in nodes:
            self._place = (*outer, (id(nodes), node))
            self._statement(node)
        self._names.update(self._suites.pop()[1])
        self._place = outer

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign(value=ast.expr()):
                assert node.value is not None
                self._read(node.value, node.target if isinstance(node, ast.AugAssign) else None)
                is_declared = self._is_declaration(node.value)
                is_scoped = is_declared and not find_array_maker(node.value)  # NumPy's arrays have Python's scopes.
                for target in _targets(node):
                    if isinstance(target, ast.Name):
                        self._define(target, "declared" if is_declared else "assigned", is_scoped)
                    else:
                        self._read(target)
            case ast.If():
                self._read(node.test)
                self._branches(node, node.body, node.orelse)
            case ast.With():  # A predicate may skip a block, and most instances skip an init.
                self._read(*node.items)
                self._branches(node, node.body, [])
            case ast.For() | ast.While():
                self._loop(node)
            case ast.Break() | ast.Continue() if self._loops:
                names, breaks, continues = self._loops[-1]
                (breaks if isinstance(node, ast.Break) else continues).extend(self._now(names))
                self._is_reached = False
            case ast.Expr():
                self._read(node.value)

    def _branches(self, node: ast.stmt, *sides: Sequence[ast.stmt]) -> None:
        before, is_reached = {name: self._value(name) for name in self._assigned_in(node)}, self._is_reached
        ends = []
        for side in sides:
            self._suite(side)
            ends += self._now(before)
            self._names.update(before)
            self._is_reached = is_reached
        self._join(ends)

    def _counters(self, node: ast.For) -> list[tuple[ast.Name, bool]]:
        """Each variable of a loop, and whether it only hides another."""
        self._read(node.iter)
        counters = []
        for target in _targets(node):
            if isinstance(target, ast.Name):
                if self._hides_constant(target.id, [node]):
                    counters.append((target, True))
                    continue
                is_in_scope = self._is_in_scope(target.id)
                hides = is_in_scope and target.id not in self._changing and not has_break(node.body)
                self.hidden.update([target.id] if hides else [])
                counters.append((target, hides))
                if not is_in_scope and self._value(target.id).is_leftover:
                    self._define(target, "preset")
        return counters

    def _loop(self, node: ast.For | ast.While) -> None:
        counters = self._counters(node) if isinstance(node, ast.For) else []
        names, is_reached = self._assigned_in(node), self._is_reached
        heads = {name: _joined([self._value(name)]) for name in names}
        self._names.update(heads)
        self._read(node.test if isinstance(node, ast.While) else None)
        self._loops.append((names, [], []))
        self._suite(node.body, counters)
        _, breaks, continues = self._loops.pop()
        ends = [*continues, *self._now(names)]
        for name, head in heads.items():
            head.inputs += [end[name] for end in ends]
        self._join([heads, *ends])
        is_endless = isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and node.test.value
        self._is_reached = is_reached and not is_endless
        self._suite(node.orelse)
        self._join([*breaks, *self._now(names)])

    def finish(self) -> ScalarFlow:
        pending = [value for value, _, is_read in self._mentions if is_read]
        while pending:
            if not (value := pending.pop()).is_read:
                value.is_read = True
                value.neighbours += value.inputs
                for each in value.inputs:
                    each.neighbours.append(value)
                pending += value.inputs
        groups: dict[_Value, tuple[list[_Value], list[_Mention]]] = {}
        flow = ScalarFlow()
        leaders = []
        for mention in self._mentions:
            if mention[0] not in groups:
                leaders.append(group := (_connected(mention[0]), list[_Mention]()))
                groups.update(dict.fromkeys(group[0], group))
            groups[mention[0]][1].append(mention)
        for members, mentions in leaders:
            _record(flow, [value for value in members if value.kind != "join"], mentions)
        return flow


def _connected(first: _Value) -> list[_Value]:
    found, pending = {first: None}, [first]
    while pending:
        new = [value for value in dict.fromkeys(pending.pop().neighbours) if value not in found]
        found.update(dict.fromkeys(new))
        pending += new
    return list(found)


def _record(flow: ScalarFlow, sources: list[_Value], mentions: list[_Mention]) -> None:
    """Add the scalar of these `sources`, unless there is only one and all its reads are in the rest of its suite."""
    start, depth = mentions[0][1], len(mentions[0][1])
    for _, place, _ in mentions:
        while depth > len(place) or place[depth - 1][0] != start[depth - 1][0]:
            depth -= 1
    if len(sources) == 1 and depth == len(start):
        return
    kinds = {source.kind for source in sources}
    scalar = Scalar(
        sources[0].name,
        start[depth - 1][1],
        "unset" in kinds,
        "given" in kinds,
        depth == len(start),
        "declared" in kinds,
    )
    flow.scalars.append(scalar)
    for source in sources:
        if source.target is not None:
            (flow.presets if source.kind == "preset" else flow.targets)[source.target] = scalar
    for value, place, is_read in mentions:
        is_named = value.kind == "given" or (value.kind == "counter" and _is_within(place, value))
        if is_read and not is_named and value.place != place and (statement := place[-1][1]) is not None:
            flow.reads.setdefault(statement, []).append(scalar)


def _is_within(place: _Place, counter: _Value) -> bool:
    depth = len(counter.place)
    return len(place) >= depth and place[depth - 1][0] == counter.place[-1][0]
