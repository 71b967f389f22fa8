"""A client's work on one message: local training or evaluation. It keeps no state."""

import json
from typing import Any

from flwr.app import ConfigRecord, Context, MetricRecord, RecordDict

from subspace_fl import node, paths
from subspace_fl.config import parse
from subspace_fl.console import log
from subspace_fl.experiment import log_data, model_for, prepare, prepare_once
from subspace_fl.flower import wire
from subspace_fl.flower.engine import is_simulation
from subspace_fl.objective import Objective
from subspace_fl.runs.formats import History
from subspace_fl.seeds import derive_seed
from subspace_fl.training import fingerprint, loop


class Client:
    """The partition that a message names or, in a deployment, the node's own data."""

    def __init__(self, content: RecordDict, context: Context) -> None:
        self._content = content
        self._asked: dict[str, Any] = dict(content.config_records["config"])
        if self._asked["code"] != paths.code_digest():
            raise node.NodeConfigError(
                "The client runs other code than the app that was submitted."
            )
        run, run_id = parse(json.loads(self._asked["run"])), self._asked["run-id"]
        if is_simulation(context):
            experiment, self._partition = prepare_once(run, run_id), self._asked["client"]
        else:
            own = node.node_config(run, context.node_config)
            experiment, self._partition = prepare(own, History(self._asked["format"])), 0
            self._name = str(context.node_config["name"])
            digests = [store.digest for store in experiment.data.stores.values()]
            starting = self._asked.get("starting", False)
            node.check_same_data(run_id, self._name, digests, starting=starting)
        self._experiment = experiment
        self._config, self._task, self._data = experiment.config, experiment.task, experiment.data
        self._model = model_for(self._config, legacy=History(self._asked["format"]).legacy)
        if not fingerprint.match(self._model.fingerprint, self._asked["base-model"]):
            raise node.NodeConfigError(f"its base model is not the run's, {run.model}")

    def introduce(self) -> RecordDict:
        log.warning("Joined a run as %s, on %s.", self._name, self._model.describe())
        log_data(self._experiment)
        about: dict[str, Any] = {
            "name": self._name,
            "rank": self._config.rank,
            "rows": len(self._data.owners),
            "eval-rows": len(self._data.evaluation),
        }
        for key in ("truncated", "skipped"):
            about[key] = sum(store.about[key] for store in self._data.stores.values())
        return RecordDict({"node": ConfigRecord(about)})

    def evaluate(self, key: str = "arrays") -> RecordDict:
        self._model.load(wire.unflatten(self._content, key), self._config.lora_alpha)
        rows = self._data.evaluation_rows(self._partition)
        sums = loop.evaluate(self._model, self._task, rows, self._config.max_tokens_per_pass)
        return RecordDict({"evaluation": MetricRecord({**sums})})

    def train(self) -> RecordDict:
        asked, config = self._asked, self._config
        # A message costs a node a new process, so the last round's evaluation rides along.
        reply = self.evaluate(asked["evaluate"]) if "evaluate" in asked else RecordDict()
        self._model.load(wire.unflatten(self._content), asked["lora-alpha"])
        rows = self._data.training_rows(self._partition)
        seed = derive_seed(config.seed, "train", asked["server-round"], asked["client"])
        objective, schedule = Objective.from_config(asked), config.build(loop.Schedule)
        classes = rows.class_counts(len(self._data.labels)) if config.skew_aware else None
        trained, metrics = loop.train(
            self._model, self._task, rows, objective, schedule, seed, classes
        )
        counts = {"num-examples": len(rows), "server-round": asked["server-round"]}
        reply.update({**wire.flatten(trained), "metrics": MetricRecord({**metrics, **counts})})
        return reply
