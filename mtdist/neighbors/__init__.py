"""Exact k-nearest-neighbor search."""
