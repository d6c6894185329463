"""Predict a load. `report.py` runs the parts in this order:

- `target/` describes what the caller would load into;
- `repair/` looks for the rename and the edits that would make the checkpoint fit;
- `matched.py` reviews the keys that both sides have, with `stored/` for their bytes;
- `rehearsal/` lets torch veto what has passed;
- `unmatched/` accounts for the other keys, with `optimizers/` for optimizer state.
"""
