"""A deployed node: every message that it is sent, and all that it lets out in return."""

import hashlib
import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from subspace_fl.client import record
from subspace_fl.client.home import Home
from subspace_fl.client.ledger import Ledger
from subspace_fl.common import paths
from subspace_fl.common.console import log
from subspace_fl.common.errors import DataError, Refusal, UserError
from subspace_fl.common.seeds import node_number
from subspace_fl.config.formats import History
from subspace_fl.config.run_config import Config, parse
from subspace_fl.privacy.masking import Masker
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.gain import read_gain, scores_in
from subspace_fl.transport import wire
from subspace_fl.transport.wire import About, Answer, Ask, Packet

if TYPE_CHECKING:  # most steps need no model library
    from subspace_fl.client.host import Host
    from subspace_fl.client.work import Client

FULL = "its folder has reached the size that its policy allows"


class DataChangedError(Refusal):
    pass


class Node:
    def __init__(self, folder: Path, *, runs_submitted_code: bool = False) -> None:
        self._folder, self._runs_submitted_code = folder, runs_submitted_code
        self._host: Host | None = None
        self.masker: Masker | None = None  # of the one sum that is under way

    def answer(self, packet: Packet | Refusal) -> Packet:
        """Never raises for what it is sent. Its answer is in the record before it is returned."""
        home, ask = Home(self._folder), None
        if home.is_full():
            return wire.pack(Answer(failure=FULL))  # the one answer that cannot be noted
        facts: dict[str, Any] = {}
        try:
            if isinstance(packet, Refusal):
                raise packet
            ask = wire.read(Ask, packet)
            answer = self._step(home, ask, packet.arrays, facts)
        except Exception as error:
            self.masker = None
            log.error("Failed: %s", error, exc_info=not isinstance(error, UserError))
            # At a greeting the server does not yet know who is speaking.
            speaker = f"{home.name}: " if ask is None or ask.step == "greet" else ""
            reason = speaker + _public_reason(error)
            failure = Answer(failure=reason)
            if isinstance(error, DataChangedError):
                failure.fatal = True
            answer = wire.pack(failure)
        run, step = (ask.briefing.run_id, ask.step) if ask else ("", "unknown")
        record.note_sent(home.path, answer, run=run, step=step, **facts)
        return answer

    def _step(self, home: Home, ask: Ask, arrays: bytes, facts: dict[str, Any]) -> Packet:
        if ask.step == "greet":
            record.note(home.path, "run", run=ask.briefing.run_id, config=ask.briefing.config)
        run = _run_config(ask)
        config, me = home.config_for(run), home.member
        if config.privacy.is_on != (ask.briefing.plan is not None):
            raise Refusal("the run's epsilon and its plan do not go together")
        if ask.step == "greet":
            return wire.pack(Answer(about=self._greet(home, ask, config)))
        if ask.step == "close":
            if gain := read_gain(folder := _own_folder(home, ask).path):
                replace(gain, everyone={"federated": scores_in(ask.scores)}).write(folder)
            return wire.pack(Answer())
        if ask.step == "work":
            if not home.policy.allow_unmasked:
                raise Refusal("its policy does not allow an unmasked reply")
            if ask.summing and ask.summing.fewest:
                raise Refusal("it shares the noise only under a mask")
            return wire.pack_reply(self._work(home, ask, arrays, run, config, facts))
        if ask.step == "advertise" and ask.terms:
            self.masker = Masker(terms=ask.terms)
            return wire.pack(Answer(advert=self.masker.advertise(me, config.lora.rank, ask.least)))
        if (masker := self.masker) is None:
            raise Refusal("it has no sum under way")
        if ask.step == "share":
            return wire.pack(Answer(boxes=masker.share(me, ask.adverts)))
        if ask.step == "mask" and ask.summing:
            if ask.summing.fewest > 2:  # it adds only its share of the noise
                masker.require_sum_of(ask.summing.fewest)
            reply = self._work(home, ask, arrays, run, config, facts)
            masker.mask(me, wire.terms_of(ask, arrays), ask.boxes, reply.vector)
            return wire.pack_reply(reply)
        if ask.step == "confirm":
            return wire.pack(Answer(signature=masker.confirm(me, ask.survivors)))
        if ask.step == "reveal":
            shares, self.masker = masker.reveal(me, ask.signatures), None
            facts["peers"] = masker.survivors
            return wire.pack(Answer(shares=shares))
        raise Refusal(f"it was asked to {ask.step} without what that needs")

    def _greet(self, home: Home, ask: Ask, config: Config) -> About:
        from subspace_fl.experiment import privacy, summary

        client, me = self._client(home, ask, config), home.member
        log.info("Joined a run as %s, on %s.", me.name, client.model.describe())
        summary.log_data(client.recipe, client.data)
        if plan := ask.briefing.plan:
            log.info("%-10s the run may spend ε = %.2f. %s", "privacy", plan.epsilon, Ledger(home))
            privacy.warn_if_too_few(config, client.data, plan, len(me.roster.sites))
        return About(
            name=me.name,
            rank=config.lora.rank,
            roster=me.roster.fingerprint,
            least=me.least,
            majority=me.roster.majority,
            allows_unmasked=home.policy.allow_unmasked,
            runs_submitted_code=self._runs_submitted_code,
        )

    def _work(
        self,
        home: Home,
        ask: Ask,
        arrays: bytes,
        run: Config,
        config: Config,
        facts: dict[str, Any],
    ) -> Any:
        from subspace_fl.client import result

        client = self._client(home, ask, config)
        request = replace(wire.read_request(ask, arrays), client=node_number(home.name))
        ranks = {config.lora.rank, run.lora.rank}
        for adapter in filter(None, (request.train, request.evaluate, request.reference)):
            client.model.check_fit(adapter, ranks)
        if request.fit:
            client.model.check_fit(request.fit, ranks, or_head=True)
        if plan := ask.briefing.plan:
            share = config.datasets.eval_fraction
            facts["epsilon"] = Ledger(home).spend(ask.briefing.run_id, plan, share, request.cost)
        reply = client.answer(request)
        facts |= {"round": request.round, "holds": _finite(reply.metrics | reply.sums)}
        if request.last and request.evaluate:
            folder = _own_folder(home, ask)
            sums = client.exact_scores(request) if plan else reply.sums
            scores = result.keep(folder, client, request, sums, run.lora.rank, facts.get("epsilon"))
            where = str(folder.path)
            record.note(home.path, "result", run=ask.briefing.run_id, folder=where, scores=scores)
        return reply

    def _client(self, home: Home, ask: Ask, config: Config) -> "Client":
        Ledger(home).admit(ask.briefing.run_id, ask.briefing.plan, config.datasets.eval_fraction)
        from subspace_fl.client.host import Host

        self._host = self._host or Host(simulated=False)
        greeting = ask.step == "greet"  # its file may have changed since the last one
        client = self._host.client_for(
            ask.briefing, config, History(ask.briefing.format), afresh=greeting
        )
        digests = [store.digest for store in client.data.stores.values()]
        check_same_data(ask.briefing.run_id, home.name, digests, starting=greeting and ask.starting)
        return client


def check_same_data(run_id: str, name: str, digests: list[str], *, starting: bool) -> None:
    """Refuse to go on with a run on other data. The node keeps the digests: they never leave it."""
    memo = paths.cache_folder() / f"run-{hashlib.sha256(f'{run_id} {name}'.encode()).hexdigest()}"
    known, line = memo.read_text().splitlines() if memo.exists() else [], " ".join(digests)
    if line not in known:
        if known and not starting:
            raise DataChangedError("its data has changed since the run began")
        with memo.open("a") as file:
            file.write(f"{line}\n")


def _own_folder(home: Home, ask: Ask) -> RunFolder:
    return RunFolder(home.path / "runs" / ask.briefing.run_id, ask.briefing.format)


def _run_config(ask: Ask) -> Config:
    try:
        return parse(ask.briefing.config)
    except UserError as error:
        raise Refusal(f"the run's config is not valid: {error!s:.300}") from None


def _finite(values: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if math.isfinite(value)}


def _public_reason(error: Exception) -> str:
    """What the server is told. Any message not known to be clean might quote a row."""
    if isinstance(error, Refusal) or str(error).startswith("Out of memory."):
        return str(error)
    what = "its data cannot be used" if isinstance(error, DataError) else type(error).__name__
    return f"{what}; the node's own log has the details"
