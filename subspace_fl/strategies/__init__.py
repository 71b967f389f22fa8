"""Flower strategies for LoRA. A method named `some-name` is the file `some_name.py` here.

Methods are imported on first use, so that checking a name does not cost an import of PyTorch.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from subspace_fl.errors import UserError

if TYPE_CHECKING:
    from subspace_fl.strategies.base import LoraStrategy

_SHARED_MODULES = ("base", "outside", "replies")


def strategy_names() -> list[str]:
    modules = (module.name for module in pkgutil.iter_modules(__path__))
    return [name.replace("_", "-") for name in modules if name not in _SHARED_MODULES]


def strategy_class(name: str) -> "type[LoraStrategy]":
    """The class for one of `strategy_names`, or for "your.module:YourClass"."""
    from subspace_fl.strategies.base import LoraStrategy

    if ":" in name:
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise UserError(
                f"strategy {name!r} cannot be imported: {error}. Is it installed, or on PYTHONPATH?"
            ) from error
        if not (isinstance(found, type) and issubclass(found, LoraStrategy)):
            raise UserError(f"strategy {name!r} is not a subclass of LoraStrategy.")
        return found
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    return next(
        value
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
    )


def __getattr__(class_name: str) -> Any:
    if class_name == "LoraStrategy":
        return importlib.import_module(f"{__name__}.base").LoraStrategy
    for name in strategy_names():
        if class_name[0].isupper() and name.replace("-", "") == class_name.lower():
            return strategy_class(name)
    raise AttributeError(f"module {__name__!r} has no attribute {class_name!r}")
