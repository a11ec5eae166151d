"""Judges several runs together: scaling curves, studies, comparisons and regression gates."""
