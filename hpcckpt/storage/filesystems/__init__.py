"""Which file system holds a folder, what is known of its kind, and what can be done on it."""
