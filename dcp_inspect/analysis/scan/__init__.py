"""Find the checkpoints of a run, and judge each."""
