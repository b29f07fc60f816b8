"""Reads the statements of a function's body: conditions, loops and blocks, around its assignments."""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence

import attrs

from loopwright.ir import operators
from loopwright.ir.errors import LimitError, ParseError
from loopwright.ir.expr import FALSE, TRUE, Buffer, Expr, Load, Var
from loopwright.ir.operators import binary, cast
from loopwright.ir.stmt import Block, BlockIter, For, ForKind, If, IterKind, Let, Stmt, Store, While, sequence
from loopwright.ir.text.declarations import as_annotations
from loopwright.ir.text.expression_parser import (
    ExpressionParser,
    as_condition,
    as_index,
    as_text,
    as_tuple,
)
from loopwright.ir.text.intrinsics import find_lack, operand
from loopwright.ir.text.source import dotted_name
from loopwright.ir.text.spans import stop_after
from loopwright.ir.text.statements.assignment_parser import NO_TARGET, OpenBlock, is_declaration
from loopwright.ir.text.statements.dialect_parser import DialectParser
from loopwright.ir.text.statements.jumps import Jump, remove_jumps
from loopwright.ir.text.statements.local_arrays import PYTHON_TYPES
from loopwright.ir.text.statements.loop_headers import LoopContext, LoopHeader, as_domain, read_loop_headers
from loopwright.ir.text.statements.scalar_flow import find_scalars, has_break
from loopwright.ir.text.statements.scalars import Scalars
from loopwright.ir.text.statements.shorthands import expand_shorthands
from loopwright.ir.text.unsupported import explain_unsupported
from loopwright.ir.transform.flatten_lets import Step, join_steps
from loopwright.ir.visit import conjunction, free_variables, walk_expr

_AXIS_KINDS = {f"axis.{kind.value}": kind for kind in IterKind} | {
    "axis.S": IterKind.SPATIAL,
    "axis.R": IterKind.REDUCE,
}
_REMAP_KINDS = {"S": IterKind.SPATIAL, "R": IterKind.REDUCE}
_BLOCK_CLAUSES = ("where", "reads", "writes", "block_attr", "sblock_attr")


def read_body(
    expressions: ExpressionParser, names: dict[str, str], function: ast.FunctionDef, nodes: Sequence[ast.stmt]
) -> Block:
    """The root block of the `nodes` that the signature has left. `names` are as for `AssignmentParser`."""
    annotated = _annotated_constants(function.body[: function.body.index(nodes[0])] if nodes else ())
    nodes = expand_shorthands(expressions, nodes)
    given = dict(expressions.scope)
    is_number = {name: isinstance(value, Expr | int | float) for name, value in given.items()}
    flow = find_scalars(
        nodes, is_number, functools.partial(is_declaration, expressions), functools.partial(_is_constant, expressions)
    )
    dtypes = (value.dtype for value in given.values() if isinstance(value, Buffer | Var))
    scalars = Scalars(flow, dtypes, annotated)
    while True:
        parser = StatementParser(expressions, names, scalars)
        root = parser.root(nodes)
        if not scalars.has_widened:
            break
        scalars.restart()
        expressions.scope = dict(given)
    if parser.errors:
        raise parser.errors[0]
    return root


def _is_constant(expressions: ExpressionParser, name: str) -> bool:
    return expressions.has_value(name) and isinstance(expressions.look_up(name), int | float | str | tuple | Expr)


def _annotated_constants(nodes: Sequence[ast.stmt]) -> dict[str, str]:
    """The types in lines such as `total: float = 0`, which the signature has read as constants."""
    pairs = ((dotted_name(x.target), dotted_name(x.annotation)) for x in nodes if isinstance(x, ast.AnnAssign))
    return {name: PYTHON_TYPES[kind] for name, kind in pairs if name and kind in PYTHON_TYPES}


class StatementParser(DialectParser):
    def __init__(self, expressions: ExpressionParser, names: dict[str, str], scalars: Scalars) -> None:
        super().__init__(expressions, names, scalars)
        #: With scalars, an error may come from a type that a later statement widens, so reading goes on.
        self.errors: list[ParseError] = []
        self._domains: dict[Expr, tuple[Expr, Expr]] = {}
        buffers = (value for value in expressions.scope.values() if isinstance(value, Buffer))
        #: The sizes, and the counters and axes that start near them.
        self._moderate = set(free_variables(*(extent for buffer in buffers for extent in buffer.shape)))

    def root(self, nodes: Sequence[ast.stmt]) -> Block:
        """The block of a whole function."""
        given, scope = self._scalars.starting_at(None), self._expressions.scope
        first = [self._scalars.assign(x, scope[x.name]) for x in given]
        if nodes and isinstance(last := nodes[-1], ast.Return) and getattr(last.value, "value", last.value) is None:
            nodes = nodes[:-1]
        root = self.block("root", nodes, is_root=True)
        if not first and not self._lasting:
            return root
        allocations = (*root.allocations, *(store.buffer for store in first), *self._lasting)
        return attrs.evolve(root, body=sequence([*first, root.body]), allocations=allocations)

    def block(self, name: str, nodes: Sequence[ast.stmt], is_root: bool = False) -> Block:
        """The block whose header and body are `nodes`."""
        outer, self._block = self._block, OpenBlock()
        block = self._block
        body = self._suite(nodes, is_block=not is_root)
        self._block = outer
        reads, writes = (tuple(block.regions[key]) if key in block.regions else None for key in ("reads", "writes"))
        iters, bindings, allocations = tuple(block.iters), tuple(block.bindings), tuple(block.allocations)
        return Block(
            name, iters, bindings, body, block.predicate, block.init, allocations, reads, writes, block.annotations
        )

    def _suite(self, nodes: Sequence[ast.stmt], is_block: bool = False) -> Stmt:
        """An indented run of statements. A named value's scope is the rest of it."""
        parts: list[Step] = []
        with self._nested():
            for node in nodes:
                try:
                    for scalar in self._scalars.flow.reads.get(node, ()):
                        self._bind(scalar.name, self._scalars.cell(scalar))
                    steps = [] if is_block and self._block_clause(node) else self._statement(node)
                    parts += (*self._allocate_scalars(node), *steps)
                except ParseError as error:
                    if not self._scalars.flow.scalars or isinstance(error, LimitError):
                        raise self._expressions.source.locate(error, node) from None
                    self.errors.append(self._expressions.source.locate(error, node))
        return join_steps(parts)

    def _statement(self, node: ast.stmt) -> Sequence[Step]:
        if (steps := self._dialect_statement(node)) is not None:
            return steps
        match node:
            case ast.Assign(targets=[ast.Subscript() as target]):
                return [self._store(target, node.value)]
            case ast.AugAssign(target=ast.Subscript() as target):
                return [self._store(target, ast.copy_location(ast.BinOp(target, node.op, node.value), node))]
            case ast.For():
                return [self._loop(node)]
            case ast.With():
                return [self._with(node)]
            case ast.If():
                return [self._if(node)]
            case ast.While():
                return [self._while(node)]
            case ast.Break() | ast.Continue():
                return [self._jump(isinstance(node, ast.Break))]
            case ast.Assign(targets=[ast.Name() as target]):
                return self._assign(target, None, node.value)
            case ast.AugAssign(target=ast.Name() as target):
                return self._assign(target, None, ast.copy_location(ast.BinOp(target, node.op, node.value), node))
            case ast.AnnAssign(target=ast.Name() as target):
                return self._assign(target, node.annotation, node.value)
            case ast.Assign() if not (self._expressions.callee(node.value) or "").startswith("axis."):
                return self._assign_several(node.targets, node.value)
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                return []
        raise ParseError(self._why_unsupported(node))

    def _why_unsupported(self, node: ast.stmt) -> str:
        name = self._expressions.callee(node.value) if isinstance(node, ast.Expr | ast.Assign) else None
        if name in _BLOCK_CLAUSES or (name or "").startswith("axis."):
            return f"T.{name} must stand directly in a `with T.sblock(...)`"
        if name is not None:
            return find_lack(name) or f"T.{name} is not supported as a statement here"
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Subscript):
            return "an element has the type of its buffer; remove the annotation"
        return NO_TARGET if isinstance(node, ast.AugAssign | ast.AnnAssign) else explain_unsupported(node)

    def _test(self, node: ast.expr) -> Expr:
        """The condition of an `if` or a `while`, in which a number is true unless it is 0."""
        if isinstance(node, ast.BoolOp):
            op = "and" if isinstance(node.op, ast.And) else "or"
            return functools.reduce(functools.partial(binary, op), map(self._test, node.values))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not) and not isinstance(node.operand, ast.UnaryOp):
            return operators.call("not", self._test(node.operand))
        return operators.truth(self._evaluate(node, operand))

    def _if(self, node: ast.If) -> Stmt:
        with self._nested():
            self._descend()
            test = self._test(node.test)
            return If(test, self._suite(node.body), self._suite(node.orelse) if node.orelse else None)

    def _jump(self, is_break: bool) -> Stmt:
        word = "break" if is_break else "continue"
        if not self._block.open_loops:
            raise ParseError(f"`{word}` must stand in a loop, and cannot leave a block; put the block under an `if`")
        self._block.jumps += 1
        return Jump(is_break)

    def _new_cell(self, name: str, dtype: str = "bool") -> Load:
        self._block.allocations.append((cell := self._scalars.new_cell(name, dtype)).buffer)
        return cell

    def _loop_body(self, nodes: Sequence[ast.stmt], broken: Load | None) -> Stmt:
        block, before = self._block, self._block.jumps
        block.open_loops += 1
        body = self._suite(nodes)
        block.open_loops -= 1
        return remove_jumps(body, broken, lambda: self._new_cell("skips")) if block.jumps > before else body

    def _until_broken(self, test: Expr, body: Stmt, broken: Load) -> Stmt:
        loop = While(conjunction([operators.call("not", broken), test]), body)
        return sequence([Store(broken.buffer, (), FALSE), loop])

    def _with_else(self, loop: Stmt, nodes: Sequence[ast.stmt], broken: Load | None) -> Stmt:
        if not nodes:
            return loop
        rest = self._suite(nodes)
        return sequence([loop, If(operators.call("not", broken), rest) if broken else rest])

    def _while(self, node: ast.While) -> Stmt:
        broken = self._new_cell("done") if has_break(node.body) else None
        with self._nested():
            self._descend()
            test, body = self._test(node.test), self._loop_body(node.body, broken)
        if not broken and test == TRUE:
            raise ParseError("this loop would never end; leave it with `break`, or test a value that it changes")
        return self._with_else(
            self._until_broken(test, body, broken) if broken else While(test, body), node.orelse, broken
        )

    def _loop(self, node: ast.For) -> Stmt:
        targets = _target_nodes(node.target)
        flow = self._scalars.flow
        context = LoopContext(has_break(node.body), lambda: flow.is_carried_by(node), self._moderate)
        headers = read_loop_headers(self._expressions, node.iter, context)
        if len(targets) != len(headers):
            raise ParseError(f"there are {len(targets)} loop variables for {len(headers)} loops")
        broken = self._new_cell("done") if context.has_break else None
        if broken and (len(headers) > 1 or headers[0].kind is not ForKind.SERIAL or headers[0].annotations):
            raise ParseError("`break` can leave only a plain loop; write this one as `for ... in range(...)`")
        headers = [header.with_fixed_bounds() if broken else header for header in headers]
        steps: list[Step] = [(self._declare(var), value) for header in headers for var, value in header.held]
        for target, header in zip(targets, headers, strict=True):
            if target in flow.presets:
                steps.append(
                    self._scalars.assign(flow.presets[target], cast(header.dtype, header.value_at(header.start)))
                )
        with self._nested():
            counters = [self._counter(target.id, header) for target, header in zip(targets, headers, strict=True)]
            scope = self._expressions.scope
            stores = [self._scalars.assign(flow.targets[x], scope[x.id]) for x in targets if x in flow.targets]
            body = self._loop_body(node.body, broken)
            body = sequence([*stores, body]) if stores else body
        if broken:
            body = self._breakable(counters[0], headers[0], body, broken)
        for var, x in () if broken else zip(reversed(counters), reversed(headers), strict=True):
            body = For(var, x.extent, body, x.kind, x.start, x.thread, x.annotations)
        return self._with_else(join_steps([*steps, body]), node.orelse, broken)

    def _counter(self, name: str, header: LoopHeader) -> Var:
        self._descend()
        counter = self._define(name, header.dtype)
        self._note_start(counter, header.start)
        self._bind(name, value := header.value_at(counter))
        if domain := header.find_domain():
            self._domains[value] = domain
        return counter

    def _note_start(self, var: Var, start: Expr) -> None:
        if start.is_index and free_variables(start) <= self._moderate:
            self._moderate.add(var)

    def _breakable(self, var: Var, header: LoopHeader, body: Stmt, broken: Load) -> Stmt:
        """A `for` that may end early is a `while` that counts."""
        following = self._new_cell(f"next_{var.name}", var.dtype)
        body = Let(var, following, sequence([Store(following.buffer, (), binary("+", var, 1)), body]))
        loop = self._until_broken(binary("<", following, stop_after(header.start, header.extent)), body, broken)
        return sequence([Store(following.buffer, (), cast(var.dtype, header.start)), loop])

    def _with(self, node: ast.With) -> Stmt:
        call = node.items[0].context_expr
        name = self._expressions.callee(call)
        if name == "init":
            raise ParseError("T.init must stand directly in a `with T.sblock(...)`")
        if name not in ("block", "sblock") or len(node.items) > 1 or node.items[0].optional_vars:
            raise ParseError('the only `with` statements are `with T.sblock("name"):` and `with T.init():`')
        assert isinstance(call, ast.Call)
        bound = self._expressions.arguments(call, (), ("name", "no_realize"))
        with self._nested():
            self._descend()
            return self.block(self._evaluate(bound["name"], as_text) if "name" in bound else "", node.body)

    def _block_clause(self, node: ast.stmt) -> bool:
        """Take `node` into the open block's header, if it belongs there."""
        callee = self._expressions.callee
        match node:
            case ast.Assign(targets=[target], value=ast.Call() as call) if (callee(call) or "").startswith("axis."):
                self._axes([name.id for name in _target_nodes(target)], call)
            case ast.Expr(value=ast.Call() as call) if (name := callee(call)) in _BLOCK_CLAUSES:
                self._clause(str(name), call)
            case ast.With(items=[item]) if callee(item.context_expr) == "init":
                if self._block.init is not None:
                    raise ParseError("a block has at most one T.init")
                scope, inner = self._expressions.scope, self._block.inner
                values = {name: scope[name] for name in self._shadowed if isinstance(scope[name], Expr)}
                hidden = {name: scope.pop(name) for name in values if inner and inner & free_variables(values[name])}
                self._block.init = self._suite(node.body)
                scope.update(hidden)
            case _:
                return False
        return True

    def _clause(self, name: str, call: ast.Call) -> None:
        block = self._block
        if name in ("reads", "writes"):
            if call.keywords:
                raise ParseError(f"T.{name} takes only regions")
            regions = self._expressions.regions(call.args)
            self._check_outer([part for region in regions for span in region.spans for part in span], f"T.{name}")
            block.regions.setdefault(name, []).extend(regions)
            return
        argument = self._expressions.arguments(call, ("value",))["value"]
        if name == "where":
            test = self._evaluate(argument, as_condition)
            self._check_outside([test], "T.where")
            if block.predicate is not TRUE:
                raise ParseError("a block has at most one T.where; join the conditions with `and`")
            block.predicate = TRUE if test == TRUE else test
        else:
            block.annotations.update(self._evaluate(argument, as_annotations))

    def _axes(self, names: list[str], call: ast.Call) -> None:
        callee = self._expressions.callee(call)
        if callee == "axis.remap":
            axes = self._remapped(call)
        elif callee in _AXIS_KINDS:
            bound = self._expressions.arguments(call, ("dom", "binding"), ("dtype",))
            dtype = self._evaluate(bound["dtype"]) if "dtype" in bound else None
            start, extent, dtype = self._evaluate(bound["dom"], lambda limits: as_domain(limits, dtype))
            axes = [(_AXIS_KINDS[callee], start, extent, dtype, self._evaluate(bound["binding"], as_index))]
        else:
            raise ParseError(f"T.{callee} is not a kind of axis; they are spatial, reduce, scan, opaque and remap")
        if len(names) != len(axes):
            raise ParseError(f"there are {len(names)} names for {len(axes)} axes")
        for name, (kind, start, extent, dtype, binding) in zip(names, axes, strict=True):
            self._check_outside((start, extent, binding), f"the axis {name}")
            var = self._define(name, dtype, is_inner=False)
            self._domains[var] = (start, extent)
            self._note_start(var, binding)
            self._block.iters.append(BlockIter(var, extent, kind, start))
            self._block.bindings.append(binding)

    def _remapped(self, call: ast.Call) -> list[tuple[IterKind, Expr, Expr, str, Expr]]:
        bound = self._expressions.arguments(call, ("kinds", "bindings"), ("dtype",))
        kinds, bindings = self._evaluate(bound["kinds"], as_text), self._evaluate(bound["bindings"], as_tuple)
        if len(kinds) != len(bindings) or not set(kinds) <= set(_REMAP_KINDS):
            raise ParseError(f"T.axis.remap needs an S or an R for each of its {len(bindings)} loops, not {kinds!r}")
        if not all(isinstance(var, Expr) and var in self._domains for var in bindings):
            raise ParseError(
                "T.axis.remap takes only loop variables that count upward; use T.axis.spatial(extent, value)"
            )
        return [
            (_REMAP_KINDS[kind], *self._domains[var], var.dtype, var) for kind, var in zip(kinds, bindings, strict=True)
        ]

    def _check_outside(self, exprs: Sequence[Expr], what: str) -> None:
        """Refuse also a use of the open block's own axes and buffers."""
        self._check_outer(exprs, what)
        own = {axis.var for axis in self._block.iters}
        for node in walk_expr(*exprs):
            if isinstance(node, Var) and node in own:
                raise ParseError(f"{what} is evaluated outside the block, so use the loop variables, not {node.name}")
            if isinstance(node, Load) and node.buffer in self._block.allocations:
                raise ParseError(f"{what} is evaluated outside the block, so it cannot read {node.buffer.name}")


def _target_nodes(target: ast.expr) -> list[ast.Name]:
    items = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
    names = [item for item in items if isinstance(item, ast.Name)]
    if len(names) != len(items):
        raise ParseError("expected plain names here")
    repeated = [name.id for name in names if name.id != "_"]
    if len(set(repeated)) != len(repeated):
        raise ParseError("a name is given twice")
    return names
