"""Where the code and the cache are, and what a path can mean."""

import hashlib
import os
import pkgutil
import re
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
TEXT_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
PROSE_SUFFIXES = (".txt", ".txt.gz")
DATA_SUFFIXES = (
    *(*TEXT_SUFFIXES, ".xlsx", ".parquet"),
    *(f"{kind}.gz" for kind in TEXT_SUFFIXES),
    *PROSE_SUFFIXES,
)


def is_hub_id(name: str) -> bool:
    """Whether a name can only mean a Hub repository, provided that no such folder exists."""
    file_like = name.lower().endswith((*DATA_SUFFIXES, ".xls", ".gz"))
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None and not file_like


@cache
def modules_in(folder: str) -> list[str]:
    """The names of the tasks or of the strategies, found without importing them."""
    modules = pkgutil.iter_modules([str(PACKAGE / folder)])
    return [module.name.replace("_", "-") for module in modules if module.name != "base"]


def cache_folder() -> Path:
    """Where tokenised rows are kept. They are as private as the text, so only its owner enters."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("SUBSPACE_FL_CACHE") or home / "subspace-fl")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@cache
def code_digest(package: Path = PACKAGE) -> str:
    """Equal for two copies of the same source. Later edits do not change what a process runs."""
    digest = hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        digest.update(file.relative_to(package).as_posix().encode() + file.read_bytes())
    return digest.hexdigest()
