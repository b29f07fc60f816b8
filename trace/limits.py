"""What a trace may hold. Each limit is far above real use, and input past one is refused before any work is done."""

MAX_FILE_BYTES = 16 * 2**20
MAX_INSTRUCTIONS = 100_000
#: Lines, list items and operators in Python text. A named constant counts in full each time that it is used.
MAX_PYTHON_ITEMS = 1_000_000
#: Lists and dicts inside one argument, or inside a file's metadata.
MAX_NESTING = 32
#: Operators in one expression over random variables.
MAX_OPERATORS = 64
#: Integers are those that msgpack and TVM can both hold.
INTEGERS = range(-(2**63), 2**63)
