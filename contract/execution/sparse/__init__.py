"""Contractions that have sparse operands, whose indices arrive at run time."""
