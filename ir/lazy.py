"""What is made on first use: a package's names, and a `cached_property` without a lock.

That of Python 3.11 holds one lock for all instances of a class. The child of a fork would wait for it for ever.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property", "load_later"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """A property that is computed on first use. Threads may each compute it, and all get the first result."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            self._function, self._name, self.__doc__ = function, function.__name__, function.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            return self if instance is None else instance.__dict__.setdefault(self._name, self._function(instance))


def load_later(
    namespace: dict[str, Any], names_by_module: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of the package with these globals. The modules' paths are relative to it."""
    package = namespace["__name__"]
    homes = {name: f"{package}.{module}" for module, names in names_by_module.items() for name in names}

    def load(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return namespace.setdefault(name, getattr(importlib.import_module(homes[name]), name))

    return load, lambda: sorted({*namespace, *homes})
