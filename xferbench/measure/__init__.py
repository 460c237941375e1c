"""Measuring one point: warm-up, the passes, their statistics and the ceiling."""
