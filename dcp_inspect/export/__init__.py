"""Internal: the only code that writes checkpoints."""
