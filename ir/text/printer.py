"""Prints programs as TVMScript, in the spelling of TVM 0.27.

Parsing a printed function gives one with the same meaning, which prints as the same text.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence

from loopwright.ir.analysis.declared_regions import block_reads, block_writes
from loopwright.ir.expr import TRUE, Buffer, Cast, Const, Expr, NormalForm, Var, find_constant
from loopwright.ir.hooks import to_text
from loopwright.ir.operators import as_expr, cast, plain, unify, widen
from loopwright.ir.stmt import (
    Block,
    For,
    ForKind,
    If,
    IRModule,
    IterKind,
    Let,
    PrimFunc,
    Region,
    Seq,
    Stmt,
    Store,
    While,
    statements,
)
from loopwright.ir.text.expression_printer import Names, format_data, format_expr, format_tree, identifier
from loopwright.ir.text.parser import is_root_like
from loopwright.ir.text.source import NAMES_COMMENT
from loopwright.ir.text.spans import as_bound, extent_between, stop_after
from loopwright.ir.visit import free_variables

_REMAP_LETTERS = {IterKind.SPATIAL: "S", IterKind.REDUCE: "R"}

#: A start (None for 0), a stop, and the variable's type where those do not imply it.
_Domain = tuple[str | None, str, str | None]


@to_text.register(Expr)
def print_expr(expr: Expr) -> str:
    """The text of an expression, after a line for each part of it that needs a name."""
    lines: list[str] = []
    text = format_expr(expr, Names(), lines.append)
    return "\n".join([*lines, text])


@to_text.register(Stmt)
def print_stmt(stmt: Stmt) -> str:
    """The text of a statement."""
    printer = _Printer(0)
    printer.suite(stmt)
    return "\n".join(printer.lines)


@to_text.register(PrimFunc)
def print_function(func: PrimFunc) -> str:
    """The text of a function."""
    printer = _Printer(0)
    lines = printer.function(func, func.name)
    return "\n".join([*_preamble([printer]), *lines])


@to_text.register(IRModule)
def print_module(module: IRModule) -> str:
    """The text of a module."""
    printers = {name: _Printer(1) for name in module}
    functions = "\n\n".join("\n".join(printer.function(module[name], name)) for name, printer in printers.items())
    preamble = _preamble(list(printers.values()))
    return "\n".join(["# from tvm.script import ir as I", *preamble, "@I.ir_module", "class Module:", functions])


def printed_names(func: PrimFunc) -> Mapping[Var | Buffer, str]:
    """What the text of `func` calls each of its variables and buffers."""
    key, memo = ("printed names", func.params), func.body.memo
    if key not in memo:
        printer = _Printer(0)
        printer.function(func, func.name)
        memo[key] = printer.names.identifiers
    names: Mapping[Var | Buffer, str] = memo[key]
    return names


def _preamble(printers: list[_Printer]) -> list[str]:
    names = dict.fromkeys(name for printer in printers for name in printer.wide_sizes.values())
    imports = [*(["# from typing import TypeVar"] if names else []), "# from tvm.script import tirx as T"]
    return [*imports, "", *(f'{name} = TypeVar("{name}")' for name in names)]


class _Printer:
    def __init__(self, indent: int) -> None:
        self.lines: list[str] = []
        #: The int64 sizes, which are declared above the function, with their identifiers.
        self.wide_sizes: dict[Expr, str] = {}
        self._indent = indent
        self.names = Names()
        self._loop_domains: dict[Var, _Domain] = {}

    def _line(self, text: str) -> None:
        self.lines.append("    " * self._indent + text)

    def _tree(self, tree: Expr) -> str:
        """The text for a line that is about to be written. Lines that name parts of it are written now."""
        return format_tree(tree, self.names, self._line)

    def _expr(self, expr: Expr) -> str:
        return self._tree(plain(expr))

    def _data(self, value: Expr, dtype: str) -> str:
        return self._tree(cast(dtype, plain(Cast(dtype, value) if isinstance(value, NormalForm) else value)))

    @contextlib.contextmanager
    def _under(self, header: str) -> Iterator[None]:
        self._line(header)
        self._indent += 1
        with self.names.scope():
            yield
        self._indent -= 1

    def function(self, func: PrimFunc, name: str) -> list[str]:
        buffers = [param for param in func.params if isinstance(param, Buffer)]
        extents = [plain(size) for buffer in buffers for size in buffer.shape_and_strides]
        parts = (part for extent in extents for part in _from_the_right(extent))
        sizes = dict.fromkeys(part for part in parts if isinstance(part, Var) and part not in func.params)
        for item in (*func.params, *sizes):
            self.names.define(item)
        self.wide_sizes = {size: self.names[size] for size in sizes if size.dtype == "int64"}
        self._line("@T.prim_func(s_tir=True)")
        with self._under(f"def {identifier(name)}({', '.join(map(self._parameter, func.params))}):"):
            if func.attributes:
                self._line(f"T.func_attr({format_data(func.attributes)})")
            for size in sizes:
                if size not in self.wide_sizes:
                    self._line(f"{self.names[size]} = T.{size.dtype}()")
            root = func.body
            if root.annotations or (isinstance(root.body, Block) and is_root_like(root.body)):
                self._block(root, is_root=True)
            else:
                self._line('# with T.sblock("root"):')
                self._allocations(root)
                self.suite(root.body)
        if self.names.renamed:
            self.lines.insert(2, "    " * (self._indent + 1) + NAMES_COMMENT + json.dumps(self.names.renamed))
        return self.lines

    def _parameter(self, param: Buffer | Var) -> str:
        if isinstance(param, Var):
            return f"{self.names[param]}: T.{param.dtype}"
        return f"{self.names[param]}: T.Buffer({self._buffer_arguments(param, is_parameter=True)})"

    def _buffer_arguments(self, buffer: Buffer, is_parameter: bool = False) -> str:
        def sizes(exprs: Sequence[Expr]) -> str:
            trees = [plain(expr) for expr in exprs]
            texts = [format_tree(tree, self.names, None if is_parameter else self._line) for tree in trees]
            if is_parameter:  # Sizes are declared further down, so a signature quotes them.
                is_known = [isinstance(tree, Const) or tree in self.wide_sizes for tree in trees]
                texts = [text if known else format_data(text) for known, text in zip(is_known, texts, strict=True)]
            return f"({', '.join(texts)}{',' * (len(texts) == 1)})"

        parts = [sizes(buffer.shape)]
        if is_parameter or buffer.dtype != "float32":
            parts.append(f'"{buffer.dtype}"')
        if buffer.strides:
            parts.append(f"strides={sizes(buffer.strides)}")
        if buffer.scope != "global":
            parts.append(f"scope={format_data(buffer.scope)}")
        return ", ".join(parts)

    def _allocations(self, block: Block) -> None:
        for buffer in block.allocations:
            arguments = self._buffer_arguments(buffer)
            self._line(f"{self.names.define(buffer)} = T.sblock_alloc_buffer({arguments})")

    def suite(self, stmt: Stmt) -> None:
        if not statements(stmt):
            self._line("T.evaluate(0)")
        self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case Store():
                indices = ", ".join(map(self._expr, stmt.indices)) or "()"
                self._line(f"{self.names[stmt.buffer]}[{indices}] = {self._data(stmt.value, stmt.buffer.dtype)}")
            case Seq():
                for child in stmt.stmts:
                    self._statement(child)
            case Let():
                # The name stays taken to the end of the suite, which is its scope when the text is read back.
                value = self._data(stmt.value, stmt.var.dtype)
                self._line(f"{self.names.define(stmt.var)}: T.let[T.{stmt.var.dtype}] = {value}")
                self._statement(stmt.body)
            case If():
                with self._under(f"if {self._expr(stmt.condition)}:"):
                    self.suite(stmt.then)
                if stmt.otherwise is not None:
                    with self._under("else:"):
                        self.suite(stmt.otherwise)
            case While():
                with self._under(f"while {self._expr(stmt.condition)}:"):
                    self.suite(stmt.body)
            case For():
                with self.names.scope():
                    self._loop(stmt)
            case Block():
                self._block(stmt)
            case _:
                raise AssertionError(f"cannot print a {type(stmt).__name__}")

    def _domain(self, var: Var, start: Expr, extent: Expr) -> _Domain:
        start, stop = _limits(start, extent)
        if var.dtype == "int64":
            start, stop = widen(start), widen(stop)
        elif isinstance(start, Const) and isinstance(stop, Const):
            start, stop = unify(as_expr(start.value), as_expr(stop.value))
        first = None if find_constant(start) == 0 else self._tree(start)
        return first, self._tree(stop), None if stop.dtype == var.dtype else var.dtype

    def _loop(self, loop: For) -> None:
        nest: list[For] = []
        inner: Stmt = loop
        while isinstance(inner, For) and inner.kind is ForKind.SERIAL and not inner.annotations:
            used = free_variables(plain(inner.extent))
            if any(outer.var in used for outer in nest) or find_constant(plain(inner.start)) != 0:
                break
            if self._open_loop(inner)[2] is not None:
                break
            nest.append(inner)
            inner = inner.body
        if len(nest) > 1:
            header = f"T.grid({', '.join(self._loop_domains[member.var][1] for member in nest)})"
        else:
            nest, header = [loop], self._range(loop)
        with self._under(f"for {', '.join(self.names.define(member.var) for member in nest)} in {header}:"):
            self.suite(nest[-1].body)

    def _open_loop(self, loop: For) -> _Domain:
        domain = self._loop_domains[loop.var] = self._domain(loop.var, loop.start, loop.extent)
        return domain

    def _range(self, loop: For) -> str:
        start, stop, dtype = self._open_loop(loop)
        options = {"thread": loop.thread, "annotations": loop.annotations, "dtype": dtype}
        keywords = [f"{key}={format_data(value)}" for key, value in options.items() if value]
        function = "range" if loop.kind is ForKind.SERIAL and not keywords else f"T.{loop.kind.value}"
        return f"{function}({', '.join(filter(None, [start, stop, *keywords]))})"

    def _block(self, block: Block, is_root: bool = False) -> None:
        with self._under(f"with T.sblock({format_data('root' if is_root else block.name)}):"):
            self._axes(block)
            if (predicate := plain(block.predicate)) != TRUE:
                self._line(f"T.where({self._tree(predicate)})")
            claims = {"reads": () if is_root else block_reads(block), "writes": () if is_root else block_writes(block)}
            claims_own = any(region.buffer in block.allocations for regions in claims.values() for region in regions)
            if claims_own:
                self._allocations(block)
            for name, regions in claims.items():
                self._line(f"T.{name}({', '.join(map(self._region, regions))})")
            if block.annotations:
                self._line(f"T.sblock_attr({format_data(block.annotations)})")
            if not claims_own:
                self._allocations(block)
            if block.init is not None:
                with self._under("with T.init():"):
                    self.suite(block.init)
            self.suite(block.body)

    def _axes(self, block: Block) -> None:
        rows = []
        for axis, binding in zip(block.iters, map(plain, block.bindings), strict=True):
            domain = self._domain(axis.var, axis.start, axis.extent)
            is_whole_loop = (
                isinstance(binding, Var)
                and binding.dtype == axis.var.dtype
                and self._loop_domains.get(binding) == domain
            )
            letter = _REMAP_LETTERS.get(axis.kind) if is_whole_loop else None
            rows.append((letter, axis, domain, self._tree(binding)))
        for can_remap, group in itertools.groupby(rows, key=lambda row: row[0] is not None):
            run = list(group)
            if can_remap and len(run) > 1:
                targets = ", ".join(self.names.define(row[1].var) for row in run)
                kinds, loops = "".join(row[0] or "" for row in run), ", ".join(row[3] for row in run)
                self._line(f'{targets} = T.axis.remap("{kinds}", [{loops}])')
                continue
            for _, axis, (start, stop, dtype), value in run:
                arguments = f"{stop if start is None else f'({start}, {stop})'}, {value}"
                arguments += f', dtype="{dtype}"' if dtype else ""
                self._line(f"{self.names.define(axis.var)} = T.axis.{axis.kind.value}({arguments})")

    def _region(self, region: Region) -> str:
        return f"{self.names[region.buffer]}[{', '.join(itertools.starmap(self._span, region.spans)) or '()'}]"

    def _span(self, start: Expr, extent: Expr) -> str:
        if find_constant(extent) == 1:
            return self._expr(start)
        start, stop = _limits(start, extent)
        if find_constant(extent_between(start, stop)) == 1:
            return self._expr(start)
        return f"{0 if find_constant(start) == 0 else self._tree(start)}:{self._tree(stop)}"


def _from_the_right(extent: Expr) -> Iterator[Expr]:
    """The nodes of a parameter's extent, in the order in which its sizes are declared."""
    pending = [extent]
    while pending:
        yield (node := pending.pop())
        pending += node.operands


def _limits(start: Expr, extent: Expr) -> tuple[Expr, Expr]:
    """The start and the stop in one type, as the parser would leave them."""
    start = as_bound(plain(start))
    stop = stop_after(start, as_bound(plain(extent)))
    if find_constant(start) == 0:
        return Const(0, stop.dtype), stop
    start, stop = unify(start, stop)
    return unify(start, stop_after(start, extent_between(start, stop)))
