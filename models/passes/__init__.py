"""Rewrites of a graph. Each pass is a set of rules that `rewriting` applies while it builds the graph again."""
