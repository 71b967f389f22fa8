"""Column names that differ between the sites' files, as in text-column="north=body, south=note"."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from subspace_fl.common.errors import DataError, suggest
from subspace_fl.config.keys import Reading, items
from subspace_fl.config.run_config import key_name
from subspace_fl.data.sources import Source
from subspace_fl.tasks.base.columns import Header

COLUMN_KEYS = [key.name for key in fields(Reading) if key.name.endswith("_column")]


def names_of(file: str) -> tuple[str, str]:
    """A site goes by its file's name or, as in north/train.csv, by its folder's."""
    return Path(file.removesuffix(".gz")).stem, Path(file).parent.name


def for_file(reading: Reading, source: Source, header: Header) -> Reading:
    """With this file's own columns. A file that a key does not list has the usual ones."""
    own: dict[str, Any] = {}
    for key, by_site in _listed(reading, header):
        named = (by_site.get(name.casefold()) for name in names_of(source.location))
        columns = next(filter(None, named), [])
        own[key] = (
            tuple(columns) if isinstance(getattr(reading, key), tuple) else "".join(columns[-1:])
        )
    return replace(reading, **own)


def check(reading: Reading, training: Sequence[Source], evaluation: Sequence[Source]) -> None:
    """Of several files, one whose name is mistyped would quietly be read by the usual names."""
    if len(training) < 2:
        return
    files = [*training, *evaluation]
    known = [name.casefold() for source in files for name in names_of(source.location)]
    for key, by_site in _listed(reading, Header(())):
        strangers = [site for site in by_site if site not in known]
        if strangers and key in dict(_listed(reading, _first_header(files[0], reading, key))):
            raise DataError(
                f"{key_name(key)}: no file of data is named {strangers[0]!r}. "
                f"{suggest(strangers[0], known)}"
            )


def hint(source: Source) -> str:
    return f"For this file alone, set it to '{names_of(source.location)[0]}=COLUMN'."


def _listed(reading: Reading, header: Header) -> Iterator[tuple[str, dict[str, list[str]]]]:
    """The keys that list sites, unless a column's own name has the equals sign in it."""
    for key in COLUMN_KEYS:
        value = getattr(reading, key)
        if "=" not in "".join(value):
            continue
        as_columns = value if isinstance(value, tuple) else [value]
        if Header.normalise(as_columns[0]) in header.normal:
            continue
        by_site = defaultdict(list)
        for entry in value if isinstance(value, tuple) else items(value):
            site, _, column = entry.partition("=")
            by_site[site.strip().casefold()].append(column.strip())
        yield key, by_site


def _first_header(source: Source, reading: Reading, key: str) -> Header:
    def used(names: Sequence[str]) -> list[int]:
        return [] if key in dict(_listed(reading, Header(names))) else [0]

    with closing(source.chunks(used, reading.encoding)) as chunks:
        return Header(next((chunk.header for chunk in chunks), ()))
