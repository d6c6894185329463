"""What runs inside a user's training job.

`writer.py` has `SealingWriter`, `recording.py` `RecordingPlanner`, and `resuming/` `resume`.
"""
