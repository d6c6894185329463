"""Compare two checkpoints, whatever their layouts."""
