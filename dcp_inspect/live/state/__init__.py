"""A state dict as it is in the ranks' memory, and what is wrong with it before any save."""
