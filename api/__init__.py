"""Schedule loop programs, keep the traces, and compile them to fast kernels."""
