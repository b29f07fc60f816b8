"""Checking kernels against the program that they were scheduled from."""
