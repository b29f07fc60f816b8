"""C = A @ B where no tile divides the sizes. Full tiles run without predicates, so the schedule is matmul's own."""

from matmul import schedule

__all__ = ["schedule"]
