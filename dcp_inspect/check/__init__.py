"""Is a checkpoint intact and, if not, what exactly is lost?"""

from dcp_inspect.check.ledger import Casualty
from dcp_inspect.check.run import Diagnosis, examine, examine_to_seal, failed_open

__all__ = ["Casualty", "Diagnosis", "examine", "examine_to_seal", "failed_open"]
