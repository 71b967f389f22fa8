"""Judging a generated answer against its reference."""

import re
from collections.abc import Mapping

import regex

from subspace_fl.tasks.base.rows import plain
from subspace_fl.tasks.base.tallies import CLEAR, Tally, share

# The scores, each a mean over the tally "generated".
MEANS = ("exact_match", "rouge_l", "cut_off")
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"  # each character counts as a word
WORD = regex.compile(rf"(?V1)[{UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]+")


def judge(answer: str, reference: str, pattern: str, *, cut_off: bool) -> Tally:
    """An answer that was cut off matches nothing: its end is not known. Thoughts do not count."""
    answer, reference = (text.rpartition("</think>")[2] for text in (answer, reference))
    matches = not cut_off and final(answer, pattern) == final(reference, pattern)
    scores = int(matches), rouge_l(answer, reference), int(cut_off)
    return {"generated": 1} | dict(zip(MEANS, scores, strict=True))


def means(sums: Mapping[str, float], noise: float) -> dict[str, float]:
    if (generated := sums.get("generated", 0)) <= CLEAR * noise:
        return {}
    found = {name: share(sums.get(name, 0), generated) for name in MEANS}
    return found | {"generated": round(generated)}


def final(text: str, pattern: str) -> str:
    """The pattern's last match, or its first group there. Without a match, the whole text."""
    matches = list(re.finditer(pattern, text)) if pattern else []
    if not matches:
        return plain(text)
    return plain(next(filter(None, matches[-1].groups()), matches[-1][0]))


def rouge_l(answer: str, reference: str) -> float:
    """The F1 of their longest common subsequence of words (Lin, 2004), without stemming."""
    from rapidfuzz.distance import LCSseq

    ours, theirs = (WORD.findall(plain(text)) for text in (answer, reference))
    return 2 * LCSseq.similarity(ours, theirs) / max(1, len(ours) + len(theirs))
