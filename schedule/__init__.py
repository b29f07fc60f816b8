"""The schedule state and the primitives that change it."""
