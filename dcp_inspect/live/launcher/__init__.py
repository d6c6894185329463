"""Runs a function on fresh ranks.

caller (`launch`, `client`, `monitor`) -> one server that has imported torch -> a supervisor for
each launch (both in `server`) -> ranks (`rank`). The caller is never forked, so its threads and its
CUDA context do no harm, and its main module is never imported again.
"""
