"""From a model to a callable: its tasks compiled, its weights packed, its memory planned, and one driver."""
