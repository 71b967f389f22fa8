"""The methods. One named `some-name` is the file `some_name.py` here, and is a Flower Strategy too.

They are imported on first use, so that importing this package does not cost an import of PyTorch.
"""

import importlib
import pkgutil
from dataclasses import MISSING, fields
from typing import TYPE_CHECKING, Any, get_type_hints

from subspace_fl.common.errors import UserError, suggest
from subspace_fl.common.paths import modules_in

if TYPE_CHECKING:
    from subspace_fl.config.run_config import Config
    from subspace_fl.strategies.base import LoraStrategy


def strategy_names() -> list[str]:
    return modules_in("strategies")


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


def options_of(name: str) -> dict[str, str]:
    """The method's own options, each with the name of its field."""
    from subspace_fl.config.run_config import KEYS, key_name
    from subspace_fl.strategies.base import LoraStrategy

    shared = {field.name for field in fields(LoraStrategy)}
    own = (f.name for f in fields(strategy_class(name)) if f.init and f.name not in shared)
    return {key_name(field): field for field in own if key_name(field) not in KEYS}


def build(config: "Config") -> "LoraStrategy":
    """The config's method, with its fields filled from the keys and from `strategy-options`."""
    from subspace_fl.config.run_config import convert, key_name, split_assignment

    name, keys = config.method.strategy, config.as_dict()
    kind, options = strategy_class(name), options_of(name)
    values = {f.name: keys[key_name(f.name)] for f in fields(kind) if key_name(f.name) in keys}
    for option, value in map(split_assignment, config.method.strategy_options):
        if (field := options.get(key_name(option))) is None:
            hint = suggest(option, options) if options else "It has none."
            raise UserError(f"strategy-options: {name} has no option {option!r}. {hint}")
        values[field] = convert(option, value, get_type_hints(kind, include_extras=True)[field])
    for needed in fields(kind):
        if (
            needed.init
            and needed.name not in values
            and needed.default is needed.default_factory is MISSING
        ):
            raise UserError(f"{name} needs strategy-options='{key_name(needed.name)}=...'.")
    return kind(**values)


def with_all_options(config: "Config", method: "LoraStrategy") -> "Config":
    """So that a stored run keeps a built-in method's values when a release changes its defaults."""
    if (name := config.method.strategy) not in strategy_names():
        return config
    options = {option: getattr(method, field) for option, field in options_of(name).items()}
    return config.replace(strategy_options=options)


def unused_keys(name: str) -> list[str]:
    """The keys of other methods."""
    from subspace_fl.config.keys import MethodKeys
    from subspace_fl.config.run_config import key_name

    used = {"strategy", "strategy_options", *(field.name for field in fields(strategy_class(name)))}
    return [key_name(field.name) for field in fields(MethodKeys) if field.name not in used]


def __getattr__(class_name: str) -> Any:
    if class_name == "LoraStrategy":
        return importlib.import_module(f"{__name__}.base").LoraStrategy
    for name in strategy_names():
        if class_name[0].isupper() and name.replace("-", "") == class_name.lower():
            return strategy_class(name)
    raise AttributeError(f"module {__name__!r} has no attribute {class_name!r}")
