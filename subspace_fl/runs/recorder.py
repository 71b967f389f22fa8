"""Keeping what each round produced: on disk, on the terminal and in the trackers."""

import time
from typing import Any

from subspace_fl.config import Config
from subspace_fl.console import duration, log
from subspace_fl.runs import files, peft_folder
from subspace_fl.runs.folder import Inputs, RunFolder, State
from subspace_fl.runs.trackers import open_trackers, require_trackers
from subspace_fl.tasks import Instruction, Task
from subspace_fl.training.generation import sample_answers
from subspace_fl.training.model import LoraModel

SHOWN = {
    "loss": "loss {:.4f}",
    "accuracy": "accuracy {:.3f}",
    "perplexity": "perplexity {:.2f}",
    "train_loss": "train loss {:.3f}",
    "basis_overlap": "overlap {:.4f}",
    "update_cancellation_ratio": "uncancelled {:.2f}",
}


class Recorder:
    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        model: LoraModel,
        task: Task,
        inputs: Inputs,
        start: State,
    ) -> None:
        self._folder, self._config = folder, config
        self._model, self._task, self._data = model, task, inputs.data
        require_trackers(config)
        if config.resume:
            log.info("%-10s from round %d", "resuming", start.round)
        folder.begin(config, inputs, start.round)
        peft_folder.write_description(folder.adapter_path, config, model, task)
        self._trackers = open_trackers(config, folder, start.round)
        self._first: tuple[int, float] | None = None

    def save(self, state: State) -> None:
        """Make a round's result safe, before it is evaluated."""
        self._folder.write_checkpoint(state)
        peft_folder.write_weights(
            self._folder.adapter_path, self._model.frozen_extras() | state.adapter
        )

    def record(self, state: State, scores: dict[str, Any]) -> None:
        row = {"round": state.round, **scores, **state.metrics}
        if state.round in (0, self._config.num_server_rounds):
            self._keep_generations(state)
        if scores:
            peft_folder.write_card(self._folder.adapter_path, self._config, self._model, row)
        files.append_line(self._folder.metrics_path, row)
        for tracker in self._trackers:
            tracker.log(state.round, {k: v for k, v in row.items() if isinstance(v, int | float)})
        self._show(row)

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()

    def _show(self, row: dict[str, Any]) -> None:
        total, now = self._config.num_server_rounds, time.monotonic()
        parts = [f"round {row['round']:>{len(str(total))}}/{total}"]
        parts += [form.format(row[key]) for key, form in SHOWN.items() if row.get(key) is not None]
        self._first = self._first or (row["round"], now)
        if done := row["round"] - self._first[0]:
            elapsed = now - self._first[1]
            parts.append(
                f"[{duration(elapsed)}, {duration(elapsed / done * (total - row['round']))} left]"
            )
        log.info("%s", "  ".join(parts))

    def _keep_generations(self, state: State) -> None:
        if not isinstance(self._task, Instruction) or self._data is None:
            return
        path = self._folder.path / "generations.json"
        self._model.load(state.adapter, self._config.lora_alpha)
        samples = sample_answers(self._model, self._task, self._data.evaluation)
        earlier = files.read_json(path) if state.round and path.exists() else [{} for _ in samples]
        when = "after" if state.round else "before"
        merged = [
            old | {"prompt": prompt, "reference": reference, when: answer}
            for old, (prompt, reference, answer) in zip(earlier, samples, strict=True)
        ]
        files.write_json(path, merged)
