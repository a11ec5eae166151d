"""Reads values and files as people type them."""
