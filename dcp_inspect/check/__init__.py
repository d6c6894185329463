"""Is a checkpoint intact and, if not, what exactly is lost?

`run.py` lists the steps of a check. `listing/` needs only the metadata and the sizes of files,
`contents/` reads the bytes for a deep check, and `seals/` takes and compares seals. Each step adds
faults to an `Examination`, which `diagnosis.py` turns into findings. `recovery/` rebuilds lost
metadata from the data files.
"""

from dcp_inspect.check.run import examine

__all__ = ["examine"]
