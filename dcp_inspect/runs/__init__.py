"""The checkpoints of a run, side by side."""
