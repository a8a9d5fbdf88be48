"""A `cached_property` without a lock.

Before Python 3.12, `functools.cached_property` uses one lock for all instances of a class. Properties that
depend on one another, such as the schemas of plan nodes, then deadlock when two threads plan queries
concurrently.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """A descriptor that caches the result of `compute` in the instance's `__dict__`, without locking.

        If two threads compute the value concurrently, both return the result that was stored first.
        """

        def __init__(self, compute):
            self._compute = compute
            self.__doc__ = compute.__doc__

        def __set_name__(self, owner, name):
            self._name = name

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return instance.__dict__.setdefault(self._name, self._compute(instance))
