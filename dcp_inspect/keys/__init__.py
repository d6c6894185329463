"""Selecting, renaming, nesting and folding keys, and their roles."""
