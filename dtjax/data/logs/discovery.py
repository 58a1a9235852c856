"""Finds the log formats, and the one that a row is in."""

import functools
import importlib
import pkgutil
from types import ModuleType

from dtjax.data import logs
from dtjax.data.logs.log import Row


@functools.cache
def log_formats() -> list[ModuleType]:
    """Returns the modules of this folder that read a format, in the order of their ranks."""
    names = [module.name for module in pkgutil.iter_modules(logs.__path__)]
    modules = [importlib.import_module(f"{logs.__name__}.{name}") for name in names]
    formats = [module for module in modules if hasattr(module, "recognises")]
    return sorted(formats, key=lambda module: getattr(module, "RANK", 0))


def format_of(row: Row) -> ModuleType | None:
    """Returns the module that reads `row`, or None if it is in no known format."""
    return next((module for module in log_formats() if module.recognises(row)), None)
