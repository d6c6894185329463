"""Is a checkpoint intact and, if not, what exactly is lost?"""

from dcp_inspect.check.examination import Casualty
from dcp_inspect.check.run import Diagnosis, examine

__all__ = ["Casualty", "Diagnosis", "examine"]
