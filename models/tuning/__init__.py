"""`lw.tune` for a model: one search for each task, and the whole model as the judge of their winners."""
