"""The target of a load: what it holds, and what would go wrong on its side."""
