"""Which file system holds a folder, what is known of its kind, and Lustre's tools."""
