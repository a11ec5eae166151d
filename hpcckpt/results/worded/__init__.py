"""Puts what was judged into sentences, and into the structs that are the JSON."""
