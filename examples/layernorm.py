"""Layer normalization. Like softmax, it is a chain of stages along each row, and the same schedule serves it."""

from softmax import schedule

__all__ = ["schedule"]
