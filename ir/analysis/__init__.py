"""What a program reads and writes, and what follows from that. Legality and lowering both ask here."""
