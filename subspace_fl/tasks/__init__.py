"""A task named `some-name` is the file or folder `some_name` here, with the class `SomeName`."""

import importlib
from collections.abc import Sequence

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


def infer_task(names: Sequence[str], reading: Reading) -> str:
    """The likeliest task whose columns are all there. If there is none, the likeliest's error."""
    fits = {name: task_class(name).fit(Header(names), reading) for name in modules_in("tasks")}
    errors = []
    for name in sorted(filter(fits.get, fits), key=fits.__getitem__, reverse=True):
        try:
            task_class(name).parser(Header(names), reading, labelled=True)
        except DataError as error:
            errors.append(f"{error} (This is read as {name} data; set task if it is not.)")
            if fits[name] > Fit.LIKELY:
                break
        else:
            return name
    raise DataError(errors[0])
