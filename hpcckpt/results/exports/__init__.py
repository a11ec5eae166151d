"""Results as files for other programs. Each format is one function."""
