"""`cached_property` without the lock that Python 3.11 holds for all instances of a class.

Sources nest in any order and threads ask them at once, so those locks would deadlock.
"""

import functools
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
