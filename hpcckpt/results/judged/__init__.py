"""Judges one run. These are pure functions, which read no file and ask nothing of this machine."""
