"""Instructions, decisions, replay and trace files."""
