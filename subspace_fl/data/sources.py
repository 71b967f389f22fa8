"""Where rows come from: files, a saved `datasets` folder, the Hub, or the embedded demo."""

import glob
import hashlib
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from subspace_fl.config import DEMO
from subspace_fl.data.chunks import CHUNK_ROWS, Chunk
from subspace_fl.errors import DataError, listing, suggest
from subspace_fl.paths import DATA_SUFFIXES, is_hub_id

DEMO_FILE = Path(__file__).with_name("demo.toml")


@dataclass(frozen=True)
class Source:
    location: str
    subset: str = ""  # a Hub data set's config
    split: str = "train"

    def digest(self) -> str:
        """Changes when the content does."""
        if self._file:
            with self._file.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        return str(self._dataset._fingerprint)

    def chunks(self, is_header: Callable[[Sequence[str]], bool]) -> Iterator[Chunk]:
        """`is_header` recognises the row of column names, in formats that do not mark it."""
        if self.location == DEMO:
            by_label = tomllib.loads(DEMO_FILE.read_text("utf-8"))
            rows = [(text, label) for label, texts in by_label.items() for text in texts]
            yield Chunk(["text", "label"], rows, range(1, len(rows) + 1))
        elif self._file and self._file.suffix.lower() != ".parquet":
            from subspace_fl.data.text_files import read_text_file

            yield from read_text_file(self._file, is_header)
        else:
            yield from self._arrow_chunks()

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

    def _arrow_chunks(self) -> Iterator[Chunk]:
        import datasets
        import pyarrow as pa
        import pyarrow.parquet

        try:
            if self._file:
                file = pyarrow.parquet.ParquetFile(self._file, buffer_size=2**20, pre_buffer=False)
                features = datasets.Features.from_arrow_schema(file.schema_arrow)
                batches = file.iter_batches(CHUNK_ROWS)
            else:
                features = self._dataset.features
                batches = self._dataset.with_format("arrow").iter(CHUNK_ROWS)
            classes = {
                name: feature.names
                for name, feature in features.items()
                if isinstance(feature, datasets.ClassLabel)
            }
            first = 1
            for batch in batches:
                rows = list(zip(*(column.to_pylist() for column in batch.columns), strict=True))
                yield Chunk(batch.column_names, rows, range(first, first + len(rows)), classes)
                first += len(rows)
        except pa.ArrowException as error:
            raise DataError(f"{self.location} cannot be read: {error}") from error


def find_sources(location: str, subset: str = "", split: str = "train") -> list[Source]:
    """The sources at a location: a file, a folder or pattern of files, or a data set."""
    path = Path(location)
    saved = any((path / marker).is_file() for marker in ("state.json", "dataset_dict.json"))
    if location == DEMO or saved or (is_hub_id(location) and not path.is_absolute()):
        return [Source(location, subset, split)]
    if path.is_dir():
        files = [file for file in path.iterdir() if file.suffix.lower() in DATA_SUFFIXES]
        files = [file for file in files if not file.name.startswith(".")]
    else:
        files = [path] if path.exists() else list(map(Path, glob.glob(location)))
    if not files:
        neighbours = [file.name for file in path.parent.glob("*.*") if file.suffix in DATA_SUFFIXES]
        hint = f" {suggest(path.name, neighbours)}" if neighbours else ""
        raise DataError(f"There is no data file at {location}.{hint}")
    for file in files:
        if file.suffix.lower() not in DATA_SUFFIXES:
            raise DataError(f"{file} is not of a known type. Save it as {listing(DATA_SUFFIXES)}.")
    return [Source(str(file.absolute())) for file in sorted(files)]
