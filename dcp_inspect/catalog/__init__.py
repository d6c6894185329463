"""Frames, the summary, layouts and load plans."""
