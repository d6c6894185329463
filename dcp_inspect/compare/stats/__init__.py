"""Streamed statistics of tensors."""
