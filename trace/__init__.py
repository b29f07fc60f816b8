"""Traces: instructions and decisions, their replay, and their files. `loopwright.trace.trace.Trace` joins the parts."""
