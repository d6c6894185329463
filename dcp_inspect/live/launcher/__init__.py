"""Runs a function on fresh ranks.

caller (`run`) -> one server that has imported torch (`server`) -> a supervisor for each launch
(`supervisor`) -> ranks (`rank`). The caller is never forked, so its threads and its CUDA context
do no harm, and its main module is never imported again.
"""
