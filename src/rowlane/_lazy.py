"""A `cached_property` that takes no lock.

Python 3.11's holds one lock for all instances of a class. A process that forks while another thread
computes a value would leave it locked for good in the child.
"""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        """Threads that race may each compute the value. All of them get the first one's."""

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
