"""What one rank's state dict holds.

`walk.holdings_of` looks at a live state dict and gives the record in `record.py`. Preflight,
`check_state`, `open(state)` and `simulate` all read that record, so they cannot disagree about a
key. `record.py` and `job.py` do not import torch; the other modules do.
"""
