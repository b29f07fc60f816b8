"""Reads the body of a function: its assignments, scalars, loops, jumps, blocks and macros."""
