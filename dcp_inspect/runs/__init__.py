"""The checkpoints of a run, side by side: where to resume, and what happened.

`discover.py` finds them, `steps.py` opens and reads them on demand, and `judging.py` asks
`soundness` about each. `scan.py` and `newest.py` give the answer. `history.py` starts the other
half, which follows every tensor from step to step.
"""
