"""Loop programs: nodes, index arithmetic, analyses, the text format, builders and the interpreter."""
