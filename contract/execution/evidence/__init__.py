"""Runners that keep only the terms that agree with some evidence."""
