"""Exports that transformers loads."""
