"""Grids and searches: many runs, compared on validation text."""
