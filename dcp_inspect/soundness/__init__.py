"""The one definition of a sound step: one that training can go on from.

This package judges and does not read. Callers fill the records of `measures.py`, from the files,
from a seal or from live tensors, and hand them to `judge.py`. An error among the findings makes the
step unsound, and a warning says that something is unusual.
"""
