"""`di.resume`. Start reading in `resume.py`, which has the order of things."""
