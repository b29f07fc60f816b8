"""Operating systems. `portable` uses only POSIX, and `linux` adds all that is particular to Linux."""
