"""What each rank would read if the checkpoint were loaded onto another mesh.

`destinations` says which boxes the loading ranks want, `planning` finds the chunks that those
touch, and `report` is what `Checkpoint.plan_load` returns.
"""

from dcp_inspect.catalog.load_plan.report import LoadPlan, plan_load

__all__ = ["LoadPlan", "plan_load"]
