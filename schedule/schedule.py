"""`Schedule`: the base methods, and one line for each primitive."""

from loopwright.schedule.base import ScheduleBase
from loopwright.schedule.primitives import sampling


class Schedule(ScheduleBase):
    """A program under transformation, with the trace of the steps so far.

    Each primitive either keeps the program's results, or raises a ScheduleError and changes nothing. Primitives take
    and return handles to blocks, loops and sampled integers. A block may also be given by its name.
    """

    sample_categorical = sampling.sample_categorical
    sample_perfect_tile = sampling.sample_perfect_tile
    sample_partitioned_tile = sampling.sample_partitioned_tile
    enter_postproc = sampling.enter_postproc
