"""Listings and byte ranges, local and through fsspec."""
