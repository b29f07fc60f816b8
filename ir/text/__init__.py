"""The TVMScript subset: a parser that never executes its input, and a printer."""
