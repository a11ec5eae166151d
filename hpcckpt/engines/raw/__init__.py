"""The bare bytes, by large parallel POSIX I/O: the ceiling for the other engines."""
