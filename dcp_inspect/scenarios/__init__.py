"""Named round trips that show what DCP gets right, and what goes wrong silently.

di.scenarios.names()
di.scenarios.run("rank-local")
"""

from importlib import import_module as _import_module

from dcp_inspect import errors as _errors
from dcp_inspect import wording as _wording
from dcp_inspect.live.launcher.protocol import Device as _Device
from dcp_inspect.scenarios import _report

__all__ = ["names", "run"]

# name: (module, function). The modules import torch, so they are loaded on use.
_HOMES = {
    "nested-sharded-tensors": ("_layouts", "nested_sharded_tensors"),
    "dtensor-resharding": ("_layouts", "resharding"),
    "rank-local": ("_layouts", "rank_local"),
    "uneven-keys": ("_layouts", "uneven_keys"),
    "custom-shards": ("_layouts", "custom_shards"),
    "fsdp1-state-dict-types": ("_training", "state_dict_types"),
    "fsdp1-cpu-offload": ("_training", "cpu_offload"),
    "parallel-styles": ("_training", "parallel_styles"),
}


def names() -> list[str]:
    """The names that `run` takes."""
    return list(_HOMES)


def run(name: str, *, device: _Device = "auto") -> _report.ScenarioReport:
    """Run a scenario's cases. It is `ok` if each came back right or was caught, as it should be.

        di.scenarios.run("rank-local").cases

    Args:
        name: One of `names()`.
        device: As for `launch`.
    """
    if name not in _HOMES:
        known = _wording.some(_HOMES, len(_HOMES))
        raise _errors.UsageError(
            f"There is no scenario {_wording.quoted(name)}. There are {known}."
        )
    module, function = _HOMES[name]
    scenario = getattr(_import_module(f"{__name__}.{module}"), function)
    return _report.ScenarioReport(name, scenario(), device)
