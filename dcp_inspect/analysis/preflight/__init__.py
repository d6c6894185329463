"""Predict `dcp.load` from an index and a description of its target. Nothing here uses torch."""
