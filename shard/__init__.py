"""Semiring einsum across a mesh of devices."""
