"""The limits on the size and the depth of a program. Each is far above real use, and its error names it.

What they let other code assume:

- Statements nest at most `MAX_STATEMENT_DEPTH` deep, each `Let` counted, so a pass may recurse on them. A longer chain
  of lets is flattened when the program is made: see `loopwright.ir.transform.flatten_lets`.
- An expression may be thousands deep and share its nodes, so nothing may recurse on one.
- The number of statements, stages and buffers has no limit of its own.
"""

MAX_TEXT_SIZE = 16 << 20
#: Loops, blocks, conditions and lets around one statement. Python reads no text that is indented further.
MAX_STATEMENT_DEPTH = 100
#: Loops and blocks around one statement that a schedule step may leave.
MAX_SCHEDULED_DEPTH = 64
#: Statements around one statement when it is compiled. Each temporary that is allocated there counts as one.
MAX_COMPILED_DEPTH = 200
MAX_RANK = 32

#: Macros inside one another, and the nodes of Python's syntax that all their calls in one function add up to.
MAX_MACRO_DEPTH, MAX_MACRO_NODES = 32, 200_000
#: A string that a program computes, and the items of a list that has a name.
MAX_STRING_LENGTH, MAX_LIST_LENGTH = 4096, 1024

#: An expression that is built with `te`. A sum of n terms nests n deep.
MAX_EXPRESSION_DEPTH = 20_000
#: An expression that is written out in one piece. A chain such as `a + b + c` counts once.
MAX_WRITTEN_DEPTH = 150
#: The operators in one written chain. Python reads no chain of three times as many.
MAX_WRITTEN_CHAIN = 1000
#: An extent in a shape, and an index map. A shared node counts at each use, since their text cannot name a part.
MAX_FORMULA_NODES = 512
MAX_FORMULA_DEPTH = 140
#: An expression in the description of a tensor intrinsic, counted in the same way and no deeper.
MAX_PATTERN_NODES = 4096
#: The different nodes that inlining may leave in one block.
MAX_INLINED_NODES = 20_000

#: The divisions, remainders, minima, maxima and products of variables in one index: how deep they nest, and how many
#: they are with a shared one counted at each use. Only steps that put indices into one another can reach these, since
#: an index that is written with a quarter of either is held as int64 data.
MAX_INDEX_DEPTH, MAX_INDEX_NODES = 128, 8192
#: The variables that are multiplied in one index, summed over its terms, when its products are multiplied out.
MAX_INDEX_FACTORS = 4096

#: One temporary in the interpreter.
MAX_INTERPRETED_ELEMENTS = 1 << 28
