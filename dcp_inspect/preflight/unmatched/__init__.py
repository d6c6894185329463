"""Keys that only the target or only the checkpoint has: why, and what would cure it."""
