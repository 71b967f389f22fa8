"""Finding a task's columns in a header."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from subspace_fl.common.errors import DataError, listing, suggest
from subspace_fl.tasks.base import cells


class Header:
    """Column names, matched in any case and spacing. `used` says what was taken for what."""

    def __init__(
        self,
        names: Sequence[str],
        classes: Mapping[str, Sequence[str]] = {},
        sample: Mapping[str, Sequence[Any]] = {},
    ) -> None:
        """`classes` names the numbers in coded columns. `sample` has the file's first cells."""
        self.names = list(names)
        self.normal = [self.normalise(name) for name in names]
        self.used: dict[int, str] = {}
        self.checks: dict[int, Callable[[str, list[Any]], None]] = {}  # of a column's cells at once
        self.classes, self._sample = dict(classes), sample
        self.needs_all = False  # which columns count depends on their cells

    def unused(self) -> "Header":
        """The same columns, of which none is taken yet."""
        return Header(self.names, self.classes, self._sample)

    @staticmethod
    def normalise(name: object) -> str:
        return re.sub(r"[\s-]+", "_", str(name).strip().casefold())

    def find(self, key: str, given: str, usual: Sequence[str] = ()) -> int | None:
        """The column named `given`, which must exist, or else the first usual one not yet taken."""
        if given and self.normalise(given) not in self.normal:
            raise DataError(f"{key}: there is no column {given!r}. {suggest(given, self.names)}")
        for name in [self.normalise(given)] if given else usual:
            matches = [index for index, other in enumerate(self.normal) if other == name]
            if len(matches) > 1:
                raise DataError(f"two columns are both named {name!r}. Rename one.")
            if matches and (given or matches[0] not in self.used):
                self.used.setdefault(matches[0], key)
                return matches[0]
        return None

    def require(self, key: str, given: str, usual: Sequence[str]) -> int:
        if (index := self.find(key, given, usual)) is None:
            raise DataError(
                f"none of its columns ({listing(self.names)}) is named {listing(usual, 4)}. "
                f"Set {key} to the right one."
            )
        return index

    def sample(self, given: str, usual: Sequence[str] = ()) -> Sequence[Any]:
        """The first filled cells of the column that `find` would take, as they are saved."""
        wanted = [self.normalise(given)] if given else usual
        names = (self.names[self.normal.index(name)] for name in wanted if name in self.normal)
        return self._sample.get(next(names, ""), ())

    def texts(self, values: Sequence[Any], index: int) -> list[str]:
        """The entries of a list in this column."""
        return [self._named(value, self.names[index], required=True).strip() for value in values]

    def text(self, row: Sequence[Any], index: int | None, *, required: bool = True) -> str:
        return "" if index is None else self._named(row[index], self.names[index], required)

    def _named(self, value: Any, name: str, required: bool) -> str:
        if name in self.classes and isinstance(value, int):
            if not 0 <= value < len(self.classes[name]):
                raise DataError(f"{name!r} is {value}, which is out of range. Is it unlabelled?")
            value = self.classes[name][value]
        return cells.text(value, name, required=required)
