"""A node's record of all that left it, and its summary for a privacy officer."""

import hashlib
import json
from collections import Counter, defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from subspace_fl.common import files
from subspace_fl.common.console import size
from subspace_fl.transport.wire import Packet

RECORD = "record.jsonl"
# For each value that a reply can hold, what it is.
MEANINGS = {
    "version": "its software's version",
    "about": "its name, rank, roster and policy",
    "advert": "public keys, made for one sum",
    "boxes": "shares of its masks, sealed for its peers",
    "signature": "its signature on the list of nodes in a sum",
    "shares": "shares that let the server unmask a sum",
    "masked array": "an update, counts and scores under a mask",
    "failure": "why it refused or failed",
    "fatal": "that its data has changed",
    "metrics": "IN THE CLEAR: its counts of rows, and its training loss",
    "sums": "IN THE CLEAR: its evaluation totals, also by class",
    "arrays": "IN THE CLEAR: its update",
}


def note(home: Path, event: str, **facts: Any) -> None:
    entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "event": event, **facts}
    files.append_line(home / RECORD, entry)


def note_sent(home: Path, packet: Packet, *, run: str, step: str, **facts: Any) -> None:
    """Called before the packet leaves. Small values are kept whole, and all with their sizes."""
    sent = {}
    for name, value in json.loads(packet.values, parse_constant=str).items():
        secret = name in ("boxes", "shares")  # the record must not help to unmask anything
        sent[name] = {"bytes": len(json.dumps(value)), "value": sorted(value) if secret else value}
    if packet.arrays:
        digest = hashlib.sha256(packet.arrays).hexdigest()
        kind = "masked array" if step == "mask" else "arrays"
        sent[kind] = {"bytes": len(packet.arrays), "sha256": digest}
    note(home, "sent", run=run, step=step, sent=sent, **facts)


def summarise(home: Path) -> str:
    by_run = defaultdict(list)
    for entry in files.read_lines(home / RECORD):
        by_run[entry["run"]].append(entry)
    return "\n\n".join(_of_run(*item) for item in by_run.items()) or "Nothing has left this node."


def _of_run(run: str, entries: list[dict[str, Any]]) -> str:
    lines = [
        f"Run {run or '(unreadable messages)'}, from {entries[0]['time']} to {entries[-1]['time']}"
    ]
    sent = [entry for entry in entries if entry["event"] == "sent"]
    for config in [entry["config"] for entry in entries if entry["event"] == "run"][-1:]:
        shown = (
            f"{key} {config.get(key)!r:.80}"
            for key in ("task", "model", "strategy", "num-server-rounds", "epsilon")
        )
        lines.append(f"  asked for: {', '.join(shown)}")
    for spent in [entry["epsilon"] for entry in sent if "epsilon" in entry][-1:]:
        lines.append(f"  spent ε = {spent:.2f}: all that came from its rows had noise in it")
    peers = Counter(", ".join(entry["peers"]) for entry in sent if entry.get("peers"))
    lines += [f"  in {count} sums with: {names}" for names, count in peers.items()]
    times, sizes = Counter[str](), Counter[str]()
    for name, item in (item for entry in sent for item in entry["sent"].items()):
        times[name] += 1
        sizes[name] += item["bytes"]
    lines.append("  sent:")
    lines += [
        f"  {times[n]:>6} × {size(sizes[n]):>9}  {what}" for n, what in MEANINGS.items() if times[n]
    ]
    reasons = Counter(e["sent"]["failure"]["value"] for e in sent if "failure" in e["sent"])
    lines += [f"  refused or failed {count} ×: {reason!r}" for reason, count in reasons.items()]
    for entry in [entry for entry in entries if entry["event"] == "result"][-1:]:
        scores = ", ".join(f"{name} {value:.4g}" for name, value in entry["scores"].items())
        lines.append(
            f"  kept here, not sent: {entry['folder']}; on its own rows {scores or 'no score'}"
        )
        lines.append("  `subspace-fl report` and `subspace-fl personalize` take that folder")
    return "\n".join(lines)
