"""Telling when the code of a method from outside this package has changed."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType


def digest(method: type) -> str | None:
    """Of its module and of those beside it that it imports; None for a built-in method."""
    start = sys.modules[method.__module__]
    if _package(start) == "subspace_fl" or not getattr(start, "__file__", None):
        return None
    found, waiting = {}, [start]
    while waiting:
        module = waiting.pop()
        if module.__name__ not in found and _belongs_with(module, start):
            found[module.__name__] = Path(inspect.getfile(module)).read_bytes()
            waiting += _imports(module, found[module.__name__])
    return hashlib.sha256(repr(sorted(found.items())).encode()).hexdigest()


def _belongs_with(module: ModuleType, start: ModuleType) -> bool:
    file = str(getattr(module, "__file__", ""))
    is_library = "-packages" in file or _package(module) in {
        *sys.stdlib_module_names,
        "subspace_fl",
    }
    return file.endswith(".py") and (_package(module) == _package(start) or not is_library)


def _imports(module: ModuleType, source: bytes) -> Iterator[ModuleType]:
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), module.__package__)
            names = [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
        yield from (sys.modules[name] for name in names if name in sys.modules)


def _package(module: ModuleType) -> str:
    return module.__name__.partition(".")[0]
