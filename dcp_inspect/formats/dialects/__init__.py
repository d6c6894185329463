"""The kinds of checkpoint. Each fills the same index."""
