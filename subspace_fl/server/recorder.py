"""Keeping what each round produced: on disk, on the terminal and in the trackers."""

import time
from collections.abc import Callable
from typing import Any

from subspace_fl.common import files
from subspace_fl.common.console import duration, log
from subspace_fl.experiment import Recipe, privacy
from subspace_fl.model.lora import LoraModel
from subspace_fl.runs import peft_folder, resuming
from subspace_fl.runs.checkpoint import State, write_checkpoint
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.guarantee import guarantee
from subspace_fl.server.trackers import open_trackers, require_trackers
from subspace_fl.training.scoring import numbers_in

WEAKEST_SHOWN = 3
SHOWN = {
    "loss": "loss {:.4f}",
    "loss_noise": "± {:.2f}",
    "accuracy": "accuracy {:.3f}",
    "accuracy_noise": "± {:.3f}",
    "f1": "F1 {:.3f}",
    "f1_noise": "± {:.3f}",
    "macro_f1": "macro F1 {:.3f}",
    "rmse": "RMSE {:.4g}",
    "pearson": "Pearson {:.3f}",
    "reward_accuracy": "reward accuracy {:.3f}",
    "reward_margin": "margin {:.3f}",
    "perplexity": "perplexity {:.2f}",
    "exact_match": "exact match {:.3f}",
    "rouge_l": "ROUGE-L {:.3f}",
    "cut_off": "cut off {:.0%}",
    "epsilon": "ε {:.2f}",
    "train_loss": "train loss {:.3f}",
    "basis_overlap": "overlap {:.4f}",
    "update_cancellation_ratio": "uncancelled {:.2f}",
}


class Recorder:
    def __init__(
        self,
        folder: RunFolder,
        recipe: Recipe,
        model: LoraModel,
        inputs: resuming.Inputs,
        start: State,
        unused_keys: list[str],
        protections: Callable[[], list[str]],
    ) -> None:
        self._folder, self._recipe, self._model, self._data = folder, recipe, model, inputs.data
        # A deployed server is not told what the data is.
        left_off = [
            *unused_keys,
            *privacy.unused_keys(recipe.config),
            *["data"] * (not inputs.data),
        ]
        self._card = peft_folder.card_settings(recipe, left_off)
        self._protections = protections
        output = recipe.config.output
        require_trackers(output.trackers)
        if output.resume:
            log.info("%-10s from round %d", "resuming", start.round)
        resuming.begin(folder, recipe.config, inputs, start.round)
        peft_folder.write_description(folder.adapter_path, recipe, model)
        self._trackers = open_trackers(output.trackers, folder, start.round)
        self._first: tuple[int, float] | None = None

    def save(self, state: State) -> None:
        """Make a round's result safe, before it is evaluated."""
        write_checkpoint(self._folder.checkpoint_path, state)
        peft_folder.write_weights(
            self._folder.adapter_path, self._recipe.task, self._model, state.adapter
        )

    def record(self, state: State, scores: dict[str, Any]) -> None:
        row = {"round": state.round, **scores, **state.metrics}
        if state.round in (0, self._recipe.rules.num_server_rounds):
            self._keep_generations(state)
        said = self._protections()
        if self._data is None:  # kept, so that a resumed run's card forgets nothing
            earlier = self._folder.about.get("protections", [])
            self._folder.about["protections"] = said = list(dict.fromkeys([*earlier, *said]))
            if said != earlier:
                files.write_json(self._folder.about_path, self._folder.about)
        if scores:
            said = [*said, *guarantee(self._recipe.config, simulated=self._data is not None)]
            folder, task = self._folder.adapter_path, self._recipe.task
            peft_folder.write_card(folder, task, self._model, self._card, state.round, scores, said)
        files.append_line(self._folder.metrics_path, row)
        for tracker in self._trackers:
            tracker.log(state.round, numbers_in(row))
        self._show(row)
        if state.round == self._recipe.rules.num_server_rounds:
            _show_weakest(scores.get("by_class", {}))

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()

    def _show(self, row: dict[str, Any]) -> None:
        total, now = self._recipe.rules.num_server_rounds, time.monotonic()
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
        if self._data is None:
            return
        self._model.load(state.adapter, self._recipe.lora.lora_alpha)
        if not (samples := self._recipe.task.samples(self._model, self._data.evaluation)):
            return
        path = self._folder.path / "generations.json"
        earlier = files.read_json(path) if state.round and path.exists() else [{} for _ in samples]
        when = "after" if state.round else "before"
        merged = [
            old | {"prompt": prompt, "reference": reference, when: answer}
            for old, (prompt, reference, answer) in zip(earlier, samples, strict=True)
        ]
        files.write_json(path, merged)


def _show_weakest(by_class: dict[str, Any]) -> None:
    scored = [(own["recall"], name, own["rows"]) for name, own in by_class.items() if own["rows"]]
    weakest = [
        f"{name!r} {round(recall * rows)} of {rows}"
        for recall, name, rows in sorted(scored)[:WEAKEST_SHOWN]
        if recall < 1
    ]
    if weakest:
        log.info("%-10s found: %s", "weakest", ", ".join(weakest))
