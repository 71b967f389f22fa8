"""A task named `some-name` is the file or folder `some_name` here, with the class `SomeName`."""

import importlib
from collections.abc import Callable

from subspace_fl.common.errors import DataError
from subspace_fl.common.paths import modules_in
from subspace_fl.config.keys import Reading
from subspace_fl.tasks.base import Fit, Task
from subspace_fl.tasks.base.columns import Header


def task_class(name: str) -> type[Task]:
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    return getattr(module, name.title().replace("-", ""))


def task_with_classes() -> str:
    """What `labels` means where there is neither a task nor data to find it from."""
    return next(name for name in modules_in("tasks") if task_class(name).has_classes)


def infer_task(header: Callable[[], Header], reading: Reading) -> str:
    """The likeliest task whose columns are all there. If there is none, the likeliest's error."""
    fits = {name: task_class(name).fit(header(), reading) for name in modules_in("tasks")}
    errors = {name: _lacks(name, header(), reading) for name in fits if fits[name]}
    ranked = sorted(errors, key=fits.__getitem__, reverse=True)
    least = fits[ranked[0]] if fits[ranked[0]] > Fit.LIKELY else Fit.POSSIBLE
    readable = [name for name in ranked if not errors[name]]
    best = [name for name in readable if fits[name] >= max(least, fits[readable[0]])]
    if best[1:]:
        raise DataError(f"its columns can be read as {' or as '.join(best)} data. Set task.")
    if not best:
        others = " or ".join(f"task={name!r}" for name in readable) or "task"
        raise DataError(
            f"{errors[ranked[0]]} (This is read as {ranked[0]} data; set {others} if it is not.)"
        )
    return best[0]


def _lacks(name: str, header: Header, reading: Reading) -> str:
    try:
        task_class(name).parser(header, reading, labelled=True)
    except DataError as error:
        return str(error)
    return ""
