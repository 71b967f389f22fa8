"""Using a finished run: evaluating it and predicting with it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from subspace_fl import experiment
from subspace_fl.common import files
from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.config.run_config import Config
from subspace_fl.data.reader import Reader
from subspace_fl.data.sources import Source
from subspace_fl.data.store import open_store
from subspace_fl.experiment import reference
from subspace_fl.experiment.summary import log_store
from subspace_fl.model import fingerprint
from subspace_fl.model.lora import LoraModel
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.peft_folder import read_reference
from subspace_fl.tasks.base import Wanted
from subspace_fl.tasks.base.rows import Row
from subspace_fl.training import scoring


class TrainedRun:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self.folder, self._reading = folder, config.reading
        weights = files.read_tensors(folder.weights_path)
        # The run's own tokenizer, since the base's chat template may have changed.
        with files.reading(folder.adapter_path / "tokenizer.json"):
            tokenizer = AutoTokenizer.from_pretrained(folder.adapter_path)
        recipe = experiment.settle(config, folder.history())
        self.task, self.model = replace(recipe.task, tokenizer=tokenizer), LoraModel(recipe.model)
        base = recipe.model.model
        if not fingerprint.match(self.model.fingerprint, bytes.fromhex(folder.about["base-model"])):
            raise UserError(f"{base} is not the base model that this run was trained on.")
        self._recipe, self.saved = recipe, self.model.without_pooling(weights)
        self.model.load(self.task.as_trained(self.model, self.saved), recipe.lora.lora_alpha)
        log.info("%-10s %s, on %s", "model", base, self.model.describe())

    def evaluate(self, sources: Sequence[Source]) -> dict[str, Any]:
        store = open_store(sources, Reader(self.task.name, self._reading), self.task)
        log_store("data", sources[0].location, store, self.task.max_length)
        rows = store.rows(self.task.labels)
        if known := np.isin(rows.hashes, self.folder.history().trained_rows).sum():
            log.warning("%10s %d of them were trained on, which inflates the scores", "", known)
        rows = reference.attach(self._recipe, self.model, rows, read_reference(self.folder))
        sums = scoring.evaluate(self.model, self.task, rows, last=True)
        return {"rows": len(rows), **self.task.metrics(sums)}

    def predict(self, rows: Sequence[Row], wanted: Wanted) -> Iterator[dict[str, Any]]:
        for prediction, example in self.task.predict(self.model, rows, wanted):
            yield prediction | {"truncated": True} if example.truncated else prediction

    def predict_sources(
        self, sources: Sequence[Source], wanted: Wanted, id_column: str
    ) -> Iterator[dict[str, Any]]:
        reader = Reader(self.task.name, self._reading, labelled=False, id_column=id_column)
        for source in sources:
            where = {"file": source.location} if len(sources) > 1 else {}
            for chunk in reader.entries(source):
                found = self.predict([entry.row for entry in chunk], wanted)
                for entry, prediction in zip(chunk, found, strict=True):
                    yield where | {"row": entry.number} | entry.id | prediction
        if reader.skipped:
            log.warning("%d bad rows skipped, such as %s", reader.skipped, reader.first_skipped)
