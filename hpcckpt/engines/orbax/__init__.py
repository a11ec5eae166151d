"""Stock Orbax, through its v1 API."""
