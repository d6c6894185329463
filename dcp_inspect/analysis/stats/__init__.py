"""Streamed statistics of stored tensors."""
