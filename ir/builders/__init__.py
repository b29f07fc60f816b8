"""Ways to make a program from Python: tensor expressions, ready operators, and the TVMScript decorators."""
