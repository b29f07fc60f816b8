"""The error of the CUDA driver, apart from the driver so that catching it loads nothing."""

from loopwright.ir.errors import KernelError


class DriverError(KernelError):
    """The driver refused a call. After a launch that failed, it refuses all of this process's later ones."""
