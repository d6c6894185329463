"""What each rank would read if the checkpoint were loaded onto another mesh.

`destinations` says which boxes the loading ranks want, `planning` finds the chunks that those
touch, and `report` is what `Checkpoint.plan_load` returns.
"""
