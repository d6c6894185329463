"""Is a checkpoint intact and, if not, what exactly is lost?"""

from dcp_inspect.check.run import examine

__all__ = ["examine"]
