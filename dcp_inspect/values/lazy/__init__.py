"""Tensors that record what is done to them, and are read only when their values are needed."""
