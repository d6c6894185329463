"""Describes a checkpoint without judging it: frames, the summary, layouts, load plans and plots.

`Checkpoint` holds one `Inventory`, from which the other modules here work.
"""
