"""Internal: bytes to one columnar index, and item bytes to values."""
