"""Preflight for all ranks of a simulated job.

`delegates` picks a rank from each group of alike ones. That rank is built again and gets the whole
preflight, rehearsal included, with a target that is widened to stand for its group. `merging` joins
the answers, and `failing_ranks` works out from the job's boxes where each fault strikes.
"""
