"""Which config values are paths, what they count from, and where the cache and the code are."""

import hashlib
import os
import re
from datetime import datetime
from functools import cache
from itertools import count
from pathlib import Path

from subspace_fl.config import DEMO, Config
from subspace_fl.errors import UserError

PACKAGE = Path(__file__).resolve().parent
PATH_KEYS = ("model", "data", "eval_data", "init_adapter")
TEXT_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
DATA_SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".parquet", *(f"{kind}.gz" for kind in TEXT_SUFFIXES))


def is_hub_id(name: str) -> bool:
    """Whether a name can only mean a Hub repository, provided that no such folder exists."""
    file_like = name.lower().endswith((*DATA_SUFFIXES, ".txt", ".xls", ".gz"))
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None and not file_like


def resolve(config: Config, base: Path, *, refusal: str = "") -> Config:
    """Make paths absolute, counting from `base`. With a `refusal`, relative ones are errors."""
    changes = {}
    for key in (*PATH_KEYS, "output_dir"):
        value = getattr(config, key)
        if key == "output_dir":
            value = value or _new_run_folder(base, config.strategy)
        elif value in ("", DEMO) or (is_hub_id(value) and not (base / value).exists()):
            continue
        path = Path(value).expanduser()
        if refusal and not path.is_absolute():
            name = key.replace("_", "-")
            raise UserError(f"{name} is the relative path {value!r}, but {refusal}")
        changes[key] = os.path.normpath(base / path)
    return config.replace(**changes)


def _new_run_folder(base: Path, strategy: str) -> str:
    stem = f"runs/{datetime.now():%Y%m%d-%H%M%S}-{strategy.rpartition(':')[2]}"
    names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(name for name in names if not (base / name).exists())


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
