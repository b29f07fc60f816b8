"""The schedule primitives, one file a family."""
