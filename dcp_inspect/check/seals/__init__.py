"""Sealing a checkpoint, and comparing a checkpoint with its seal."""
