"""From a tag for each word to entities, as the CoNLL script reads IOB1, IOB2 and IOBES."""

import re
from collections.abc import Iterator, Sequence

PREFIXED = re.compile(r"([BIESLU])[-_](.+)|([BIESO])", re.IGNORECASE)
ALIASES = {"L": "E", "U": "S"}  # BILOU's
UNTYPED = "entity"


def parts(tag: str) -> tuple[str, str]:
    """A tag's place in its entity, and the entity's type. Without a prefix, a run is one entity."""
    if not (match := PREFIXED.fullmatch(tag)):
        return "I", tag
    prefix = (match[1] or match[3]).upper()
    return ALIASES.get(prefix, prefix), "" if prefix == "O" else match[2] or UNTYPED


def spans(tags: Sequence[tuple[str, str]]) -> Iterator[tuple[str, int, int]]:
    """Each entity's type, its first word, and the word after its last."""
    start, (last_prefix, last_kind) = 0, ("O", "")
    for place, (prefix, kind) in enumerate([*tags, ("O", "")]):
        if kind != last_kind or prefix in "BS" or last_prefix in "ES":
            if last_kind:
                yield last_kind, start, place
            start = place
        last_prefix, last_kind = prefix, kind
