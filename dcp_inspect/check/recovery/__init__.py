"""Open a save that died before its metadata was written."""
