"""Reads pickles without running them.

`unpickle` interprets a pickle into plain values and `Placeholder`s, and `runs` makes that fast for
DCP's large metadata. `repickle` writes a part of the result as a pickle again. `imports` and
`hazards` say what Python would import and call to load a pickle.
"""
