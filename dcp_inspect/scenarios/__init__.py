"""Named round trips that show what DCP gets right, and what goes wrong silently.

di.scenarios.names()
di.scenarios.run("rank-local")
"""

from importlib import import_module as _import_module

from dcp_inspect import errors as _errors
from dcp_inspect import wording as _wording
from dcp_inspect.scenarios import _report

__all__ = ["names", "run"]

# name: (module, function). The modules import torch, so they are loaded on use.
_HOMES = {
    "nested-sharded-tensors": ("_tensors", "nested_sharded_tensors"),
    "dtensor-resharding": ("_dtensors", "resharding"),
    "rank-local": ("_dtensors", "rank_local"),
    "uneven-keys": ("_keys", "uneven_keys"),
    "custom-shards": ("_tensors", "custom_shards"),
    "fsdp1-state-dict-types": ("_fsdp1", "state_dict_types"),
    "fsdp1-cpu-offload": ("_fsdp1", "cpu_offload"),
    "parallel-styles": ("_styles", "parallel_styles"),
}


def names() -> list[str]:
    return list(_HOMES)


def run(name: str, *, device: str = "auto") -> _report.ScenarioReport:
    """Run a scenario's cases. It is `ok` if each came back right or was caught, as it should be."""
    if name not in _HOMES:
        known = _wording.some(_HOMES, len(_HOMES))
        raise _errors.UsageError(
            f"There is no scenario {_wording.quoted(name)}. There are {known}."
        )
    module, function = _HOMES[name]
    scenario = getattr(_import_module(f"{__name__}.{module}"), function)
    return _report.run(name, scenario(), device)
