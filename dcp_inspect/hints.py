"""Types for public signatures, from libraries that are slow to import.

`typing.get_type_hints` imports them when it is asked. Until then they are only for annotations.
"""

from typing import TYPE_CHECKING, Any, ForwardRef

__all__ = ["Axes", "DataFrame", "DefaultLoadPlanner", "Figure", "StorageReader", "TorchDtype"]


def deferred(module: str, name: str) -> Any:
    """Stands for `from module import name` in an annotation."""
    return ForwardRef(f"__import__('importlib').import_module({module!r}).{name}")


if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from torch import dtype as TorchDtype
    from torch.distributed.checkpoint import DefaultLoadPlanner, StorageReader
else:
    Axes = deferred("matplotlib.axes", "Axes")
    Figure = deferred("matplotlib.figure", "Figure")
    DataFrame = deferred("pandas", "DataFrame")
    TorchDtype = deferred("torch", "dtype")
    DefaultLoadPlanner = deferred("torch.distributed.checkpoint", "DefaultLoadPlanner")
    StorageReader = deferred("torch.distributed.checkpoint", "StorageReader")
