"""A class is its name: which labels are one class, and which are no class at all."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import median

from subspace_fl.common.errors import DataError, listing
from subspace_fl.tasks.base.rows import plain

MAX_CLASSES = 10_000
FEW_CLASSES = 12  # up to here, numbers and single rows may well be classes
WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
NUMBER = re.compile(r"[-+]?(\d+|(?P<fraction>\d*[.,]\d+))(e[-+]?\d+)?%?")
UNLABELLED = {"-1", "-100", "?", "-", "na", "n/a", "#n/a", "nan", "none", "null", "unlabeled"}
TAGS = "lists of tags, which call for task='multi-label'"


def class_key(label: str) -> str:
    """Equal for spellings of one class: "Café" in any Unicode form, or 1 and 1.0, but not 001."""
    key = plain(label)
    return whole[1] if (whole := WHOLE_NUMBER.fullmatch(key)) else key


def natural_order(name: str) -> tuple[float, str]:
    """Whole numbers by value, and then the rest as text."""
    return (float(name) if name.removeprefix("-").isdecimal() else float("inf")), name


def places(labels: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Where each label stands among the classes. A user may keep 1 and 1.0 apart by naming both."""
    exact = {name.casefold(): place for place, name in enumerate(classes)}
    alike = {class_key(name): place for place, name in enumerate(classes)}
    return [exact.get(label.casefold(), alike.get(class_key(label))) for label in labels]


def discover(counts: Mapping[str, int], *, in_lists: bool = False) -> list[str]:
    """The classes of a column with these labels and counts, each under its shortest spelling."""
    spellings = defaultdict(list)
    for label in counts:
        spellings[class_key(label)].append(label)
    if in_lists:
        _check_undivided(spellings)
    elif found := _what_else(list(spellings), sum(counts.values())):
        kind, examples = found
        raise DataError(
            f"The labels, such as {listing((spellings[key][0][:60] for key in examples[:3]), 3)}, "
            f"look like {kind}. Check label-column; if they are classes, list them in labels."
        )
    return sorted((min(names, key=len) for names in spellings.values()), key=natural_order)


def doubts(counts: Mapping[str, int]) -> dict[str, str]:
    """Why some of these classes may be mistakes, such as a totals row's."""
    usual = median(counts.values())
    found = {}
    for name, count in counts.items():
        if count and class_key(name) in UNLABELLED:
            found[name] = "often marks rows that have no label"
        elif 0 < count <= 2 and usual >= 2 * count:
            found[name] = f"has only {count} of the rows; it may be a total or a typing slip"
    return dict(sorted(found.items(), key=lambda entry: class_key(entry[0]) not in UNLABELLED))


def _what_else(keys: list[str], rows: int) -> tuple[str, list[str]] | None:
    """What a column with these distinct values holds, if not classes, and values that show it."""
    if fractions := real_values(keys, rows):
        return "real-valued scores, which call for task='regression'", fractions
    if lists := tag_lists(keys):
        return TAGS, lists
    if len(keys) > max(FEW_CLASSES, 0.9 * rows):
        numbers = " (or numbers for task='regression')" * all(map(NUMBER.fullmatch, keys))
        return f"ids or free text{numbers}, since {rows:,} rows have {len(keys):,} of them", keys
    return None


def real_values(keys: Sequence[str], rows: int) -> list[str]:
    """Those with a fraction, if these distinct values are measurements and not classes."""
    numbers = [match for key in keys if (match := NUMBER.fullmatch(key))]
    are_many = len(keys) > FEW_CLASSES or 2 * len(keys) > rows
    are_measured = are_many and len(numbers) > 0.8 * len(keys)
    return [match[0] for match in numbers if match["fraction"] and are_measured]


def _check_undivided(keys: Collection[str]) -> None:
    """A name with a comma in it is whole beside a bar, but alone in its cell it is cut in two."""
    for key in keys:
        parts = [part.strip() for part in re.split("[,;]", key)]
        if parts[1:] and all(part in keys for part in parts):
            raise DataError(
                f"{key!r} stands both as one label and as {len(parts)}. Write each row's labels "
                "as a JSON list."
            )


def tag_lists(keys: list[str]) -> list[str]:
    """In brackets, or joined by bars. A comma may be part of a name, unless parts move about."""
    if written := [k for k in keys if re.fullmatch(r"\[(\s*['\"\d].*)?\]|[({]['\"].*|.+\|.+", k)]:
        return written
    parts = {key: [part.strip() for part in re.split("[,;]", key)] for key in keys}
    positions = defaultdict(set)
    for own in parts.values():
        for position, part in enumerate(own):
            positions[part].add(position if len(own) > 1 else None)
    return [k for k, own in parts.items() if own[1:] and any(len(positions[p]) > 1 for p in own)]
