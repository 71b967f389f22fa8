"""Where rows come from: files, a saved `datasets` folder, the Hub, or the embedded demo."""

import glob
import gzip
import hashlib
import json
import tomllib
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from subspace_fl.common.batching import BATCH_ROWS
from subspace_fl.common.errors import DataError, WholeFileError, listing, suggest
from subspace_fl.common.paths import DATA_SUFFIXES, PROSE_SUFFIXES, is_hub_id
from subspace_fl.config.keys import DEMO, Datasets
from subspace_fl.data.chunks import Chunk, UsedColumns, is_blank
from subspace_fl.data.json_files import read_json
from subspace_fl.data.prose import read_prose
from subspace_fl.data.tables import read_table, read_workbook

DEMO_FILE = Path(__file__).with_name("demo.toml")


@dataclass(frozen=True)
class Source:
    location: str
    subset: str = ""  # a Hub data set's config
    split: str = "train"

    @property
    def has_splits(self) -> bool:
        on_hub = self.location != DEMO and not Path(self.location).is_absolute()
        return on_hub or Path(self.location, "dataset_dict.json").is_file()

    @property
    def is_prose(self) -> bool:
        return self.location.lower().endswith(PROSE_SUFFIXES)

    def digest(self) -> str:
        """Changes when the content does."""
        if self._file:
            with self._file.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256(repr(self._dataset.features.to_dict()).encode())
        for table in self._dataset.with_format("arrow").iter(BATCH_ROWS):
            for batch in table.combine_chunks().to_batches():
                digest.update(batch.serialize())
        return digest.hexdigest()

    def format_2_digest(self) -> str:
        """What older runs recorded. A data set's fingerprint tells its history, not its content."""
        return self.digest() if self._file else str(self._dataset._fingerprint)

    def chunks(self, used: UsedColumns, encoding: str) -> Generator[Chunk, None, None]:
        try:
            yield from self._read(used, encoding)
        except WholeFileError as error:
            raise DataError(f"{self.location} cannot be read: {error}.") from None
        except UnicodeError as error:
            raise DataError(
                f"{self.location} is not {encoding.upper()} text. Save it as UTF-8 (in a "
                "spreadsheet: 'CSV UTF-8'), or set encoding, to 'cp1252' or 'utf-16' for example."
            ) from error
        except (OSError, EOFError, ValueError, KeyError, SyntaxError, BadZipFile, zlib.error) as e:
            raise DataError(f"{self.location} cannot be read: {e}.") from e

    def _read(self, used: UsedColumns, encoding: str) -> Iterator[Chunk]:
        name = self.location.lower()
        if self.location == DEMO:
            by_label = tomllib.loads(DEMO_FILE.read_text("utf-8"))
            rows = [(text, label) for label, texts in by_label.items() for text in texts]
            yield Chunk(["text", "label"], dict(enumerate(rows, 1)))
        elif not self._file or name.endswith(".parquet"):
            yield from self._read_arrow(used)
        elif name.endswith(".xlsx"):
            with self._file.open("rb") as workbook:
                yield from read_workbook(workbook, used)
        else:
            opener: Any = gzip.open if name.endswith(".gz") else open
            with opener(self._file, "rt", encoding=encoding, newline="") as file:
                if self.is_prose:
                    yield from read_prose(file, self._file.name, used)
                elif name.removesuffix(".gz").endswith((".csv", ".tsv")):
                    yield from read_table(file, used)
                else:
                    yield from read_json(file)

    @property
    def _file(self) -> Path | None:
        path = DEMO_FILE if self.location == DEMO else Path(self.location)
        return path if path.is_absolute() and path.is_file() else None

    @cached_property
    def _dataset(self) -> Any:
        import datasets

        datasets.disable_progress_bars()
        if not Path(self.location).is_absolute():
            try:
                return datasets.load_dataset(self.location, self.subset or None, split=self.split)
            except (OSError, ValueError, RuntimeError) as error:
                raise DataError(
                    f"{self.location!r} is not a file here, and not a loadable Hub data set: "
                    f"{error}"
                ) from error
        saved = datasets.load_from_disk(self.location)
        if not isinstance(saved, datasets.DatasetDict):
            return saved
        if self.split not in saved:
            names = map(str, saved)
            raise DataError(
                f"{self.location}: no split {self.split!r}. {suggest(self.split, names)}"
            )
        return saved[self.split]

    def _read_arrow(self, used: UsedColumns) -> Iterator[Chunk]:
        """Only the columns in use are read: the others may be large, or of any type."""
        import pyarrow.parquet

        if self._file:
            file = pyarrow.parquet.ParquetFile(self._file, buffer_size=2**20, pre_buffer=False)
            header = file.schema_arrow.names
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = described.get("info", {}).get("features", {})
        else:
            header, features = self._dataset.column_names, self._dataset.features.to_dict()
        if not (names := [header[place] for place in used(header)]):
            yield Chunk(header, {})  # the reader will say which column is missing
            return
        if self._file:
            batches = file.iter_batches(BATCH_ROWS, columns=names)
        else:
            batches = self._dataset.select_columns(names).with_format("arrow").iter(BATCH_ROWS)
        classes = {name: own for name in features if (own := _class_names(features[name]))}
        first = 1
        for batch in batches:
            rows = enumerate(
                ([row.get(name) for name in header] for row in batch.to_pylist()), first
            )
            yield Chunk(header, {n: cells for n, cells in rows if not is_blank(cells)}, classes)
            first += len(batch)


def _class_names(feature: Any) -> list[str]:
    """Of a `ClassLabel`, or of a list of them."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        return feature["names"]
    is_list = isinstance(feature, dict) and {"_type", "feature"} <= feature.keys()
    return _class_names(feature["feature"]) if is_list else []


def training_sources(datasets: Datasets) -> list[Source]:
    return find_sources(datasets.data, datasets.data_config, datasets.data_split)


def evaluation_sources(datasets: Datasets) -> list[Source]:
    """Empty if the evaluation rows are to be cut from the training data."""
    if not datasets.eval_data and not datasets.eval_split:
        return []
    location, name = datasets.eval_data or datasets.data, datasets.eval_split or "validation"
    sources = find_sources(location, datasets.data_config, name)
    if location == datasets.data and datasets.eval_split and not sources[0].has_splits:
        raise DataError(
            f"eval-split is {name!r}, but {location} has no splits. Set eval-data, or leave both "
            "unset to hold out a part."
        )
    return sources


def find_sources(location: str, subset: str = "", split: str = "train") -> list[Source]:
    """The sources at a location: a file, a folder or pattern of files, or a data set."""
    path = Path(location)
    saved = any((path / marker).is_file() for marker in ("state.json", "dataset_dict.json"))
    if location == DEMO or saved or (is_hub_id(location) and not path.is_absolute()):
        return [Source(location, subset, split)]
    if path.is_dir():
        files = [file for file in path.iterdir() if _is_data(file)]
        files = [file for file in files if not file.name.startswith((".", "~$"))]  # Excel's lock
        tables = [file for file in files if not Source(file.name).is_prose]
        files = tables or files  # beside tables, a .txt file is a note or a list of labels
    else:
        files = [path] if path.exists() else list(map(Path, glob.glob(location)))
    if not files:
        neighbours = [file.name for file in path.parent.glob("*.*") if _is_data(file)]
        hint = f" {suggest(path.name, neighbours)}" if neighbours else ""
        raise DataError(f"There is no data file at {location}.{hint}")
    for file in files:
        if not _is_data(file):
            raise DataError(f"{file} is not of a known type. Save it as {listing(DATA_SUFFIXES)}.")
    return [Source(str(file.absolute())) for file in sorted(files)]


def _is_data(file: Path) -> bool:
    return file.name.lower().endswith(DATA_SUFFIXES)
