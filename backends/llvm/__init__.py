"""LLVM IR text, and its compilation."""
