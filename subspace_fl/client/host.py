"""A process that answers a server elsewhere: a simulation's worker, or a deployed node."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from subspace_fl import experiment
from subspace_fl.client import node
from subspace_fl.client.work import Client
from subspace_fl.common import paths
from subspace_fl.common.console import log
from subspace_fl.config.formats import History
from subspace_fl.config.run_config import parse
from subspace_fl.experiment import summary
from subspace_fl.model import fingerprint
from subspace_fl.model.lora import ModelSlot
from subspace_fl.runs.folder import RunFolder
from subspace_fl.transport.messages import Briefing

Operator = Mapping[str, Any]  # a node's own settings


class Host:
    """Keeps the data and the model of the run that it last worked for."""

    def __init__(self) -> None:
        self._slot = ModelSlot()
        self._last: tuple[Briefing, Client] | None = None

    def client_for(
        self, briefing: Briefing, operator: Operator | None, *, starting: bool = False
    ) -> Client:
        """With no `operator`, a simulated one."""
        if self._last and self._last[0] == briefing:
            return self._last[1]
        self._last = None
        if briefing.code != paths.code_digest():
            raise node.NodeConfigError(
                "The client runs other code than the app that was submitted."
            )
        run = parse(briefing.config)
        if operator is None:
            recipe, data = experiment.prepare(run, RunFolder(Path(run.output.output_dir)).history())
        else:
            recipe, data = experiment.prepare(
                node.node_config(run, operator), History(briefing.format)
            )
            digests = [store.digest for store in data.stores.values()]
            node.check_same_data(briefing.run_id, str(operator["name"]), digests, starting=starting)
        model = self._slot.get(recipe.model)
        if not fingerprint.match(model.fingerprint, briefing.base_model):
            raise node.NodeConfigError(f"its base model is not the run's, {run.basics.model}")
        self._last = briefing, Client(recipe, data, model, simulated=operator is None)
        return self._last[1]

    def introduce(
        self, briefing: Briefing, operator: Operator, *, starting: bool
    ) -> dict[str, Any]:
        self._last = None  # its file may have changed since it was last greeted
        client = self.client_for(briefing, operator, starting=starting)
        log.warning("Joined a run as %s, on %s.", operator["name"], client.model.describe())
        summary.log_data(client.recipe, client.data)
        about = {
            "name": str(operator["name"]),
            "rank": client.recipe.lora.rank,
            "rows": len(client.data.owners),
            "eval-rows": len(client.data.evaluation),
        }
        stores = client.data.stores.values()
        return about | {key: sum(s.about[key] for s in stores) for key in ("truncated", "skipped")}
