"""The server's side of a masked sum: it passes the nodes' messages on, and holds no secret."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from subspace_fl.privacy import masking
from subspace_fl.transport import wire
from subspace_fl.transport.messages import Briefing, Request, Total
from subspace_fl.transport.wire import Answer, Ask, Packet

Call = Callable[[Mapping[str, Packet]], dict[str, Packet]]  # by the nodes' names


class _TooFewError(Exception):
    pass


class MaskedSum:
    """One attempt. A node that fails at any step is left out of the later ones."""

    def __init__(self, call: Call, briefing: Briefing, request: Request, size: int) -> None:
        self._call, self._briefing, self._request, self._size = call, briefing, request, size
        self._needed = 2
        self._failures: dict[str, str] = {}

    def over(self, names: list[str]) -> Total:
        try:
            return self._add_up(names)
        except _TooFewError as error:
            return Total(None, [], self._failures or {"all": str(error)})

    def _add_up(self, names: list[str]) -> Total:
        work, arrays = wire.Packer(self._briefing).ask(self._request, "mask")
        terms = wire.terms_of(work, arrays)
        least = work.summing.fewest if work.summing else 0
        answers = self._step(names, "advertise", terms=terms, least=least)
        adverts = {
            name: a.advert for name, a in answers.items() if a.advert and a.advert.name == name
        }
        adverts = self._with_the_usual_roster(adverts)
        everyone = list(adverts.values())
        self._needed = masking.threshold(everyone)

        answers = self._step(list(adverts), "share", adverts=everyone)
        boxes = {
            name: a.boxes
            for name, a in answers.items()
            if a.boxes.keys() == adverts.keys() - {name}
        }
        self._require_enough(list(boxes))
        asks = {
            name: work.model_copy(update={"boxes": {k: boxes[k][name] for k in boxes if k != name}})
            for name in boxes
        }
        total, survivors = np.zeros(self._size, np.int64), []
        for name, packet in self._call({n: wire.pack(a, arrays) for n, a in asks.items()}).items():
            if failure := wire.read_answer(packet).failure or self._misfit(packet):
                self._failures[name] = failure
            else:
                total += np.frombuffer(packet.arrays, "<i8")
                survivors.append(name)

        answers = self._step(survivors, "confirm", survivors=survivors)
        signatures = {
            name: answer.signature for name, answer in answers.items() if answer.signature
        }
        answers = self._step(list(signatures), "reveal", signatures=signatures)
        revealed = {
            name: a.shares for name, a in answers.items() if a.shares.keys() == boxes.keys()
        }
        self._require_enough(list(revealed))
        masking.unmask(total, terms, everyone, survivors, revealed)
        left_out = {name: why for name, why in self._failures.items() if name not in survivors}
        return Total(total, sorted(survivors), left_out)

    def _step(self, names: list[str], step: wire.Step, **fields: Any) -> dict[str, Answer]:
        self._require_enough(names)
        asks = dict.fromkeys(names, wire.pack(Ask(step=step, briefing=self._briefing, **fields)))
        answers = {name: wire.read_answer(packet) for name, packet in self._call(asks).items()}
        self._failures |= {name: a.failure for name, a in answers.items() if a.failure}
        return {name: answer for name, answer in answers.items() if not answer.failure}

    def _with_the_usual_roster(
        self, adverts: dict[str, masking.Advert]
    ) -> dict[str, masking.Advert]:
        """While a site is added, some operators have pinned the new roster and others not yet."""
        self._require_enough(list(adverts))
        usual = Counter(advert.roster for advert in adverts.values()).most_common(1)[0][0]
        for name in (name for name, advert in adverts.items() if advert.roster != usual):
            self._failures[name] = f"it has pinned another roster than {usual}"
        return {name: advert for name, advert in adverts.items() if advert.roster == usual}

    def _misfit(self, packet: Packet) -> str:
        return "" if len(packet.arrays) == 8 * self._size else "its masked array has the wrong size"

    def _require_enough(self, names: list[str]) -> None:
        if len(names) < self._needed:
            raise _TooFewError(f"a sum needs {self._needed} nodes, and {len(names)} are left")
