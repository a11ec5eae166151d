"""Decides whether a run is valid, and whether its reads were cold."""
