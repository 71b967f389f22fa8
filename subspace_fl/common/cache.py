"""Folders of derived files, which are built when they are missing or damaged."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from subspace_fl.common import paths
from subspace_fl.common.console import log

T = TypeVar("T")

UNUSED_DAYS = 14
CHECKSUMS = "checksums.json"
OURS = re.compile(r"[0-9a-f]{32}|\.building-\w+")  # the cache's folder may hold other things


def cached(
    subject: object,
    content: object,
    build: Callable[[Path], None],
    load: Callable[[Path], T],
    unused_days: float = UNUSED_DAYS,
) -> T:
    """`load` of the folder that `build` fills. It takes the place of the subject's earlier content.

    Another process may remove the folder at any time, so `load` must open all that it needs.
    """
    name = _short_hash(subject) + _short_hash((paths.code_digest(), subject, content))
    folder = paths.cache_folder() / name
    with suppress(OSError, ValueError):
        if json.loads((folder / CHECKSUMS).read_bytes()) == _checksums(folder):
            _keep(folder, unused_days)
            return load(folder)
    if folder.exists():
        log.warning("The cache entry %s is damaged, and is built again.", folder)
        shutil.rmtree(folder, ignore_errors=True)
    _remove_outdated(folder)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".building-") as scratch:
        (draft := Path(scratch, name)).mkdir()
        build(draft)
        (draft / CHECKSUMS).write_text(json.dumps(_checksums(draft)))
        loaded = load(draft)
        _keep(draft, unused_days)
        with suppress(OSError):  # a racing builder was first
            draft.rename(folder)
    return loaded


def _keep(folder: Path, days: float) -> None:
    """One that is to go sooner is dated back."""
    used = time.time() - (UNUSED_DAYS - days) * 24 * 3600
    os.utime(folder, (used, used))


def _remove_outdated(new: Path) -> None:
    oldest = time.time() - UNUSED_DAYS * 24 * 3600
    for entry in new.parent.iterdir():
        with suppress(OSError):
            replaced = entry.name[:16] == new.name[:16] and entry != new
            if OURS.fullmatch(entry.name) and (replaced or entry.stat().st_mtime < oldest):
                shutil.rmtree(entry)


def _checksums(folder: Path) -> dict[str, int]:
    sums = {path.name: 0 for path in folder.iterdir() if path.name != CHECKSUMS}
    for name in sums:
        with (folder / name).open("rb") as file:
            while block := file.read(2**20):
                sums[name] = zlib.crc32(block, sums[name])
    return sums


def _short_hash(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]
