"""Using a finished run: evaluating it, predicting with it and exporting it."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer
from transformers.pytorch_utils import Conv1D

from subspace_fl.batching import BATCH_ROWS
from subspace_fl.config import Config, items
from subspace_fl.console import log
from subspace_fl.data.messages import with_system
from subspace_fl.data.reader import Reader
from subspace_fl.data.sources import Source
from subspace_fl.data.store import open_store
from subspace_fl.errors import UserError
from subspace_fl.experiment import log_store, model_for, task_for
from subspace_fl.rows import Conversation, LabelledText, Question, Row, Turn
from subspace_fl.runs import files, peft_folder
from subspace_fl.runs.folder import RunFolder
from subspace_fl.tasks import Instruction
from subspace_fl.training import fingerprint, loop
from subspace_fl.training.generation import generate
from subspace_fl.training.model import LoraModel, load_model

PROMPTS_AT_ONCE = 8


class TrainedRun:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder, self._config = folder, config
        self._labels = items(config.labels)
        weights = files.read_tensors(folder.weights_path)
        # The run's own tokenizer, since the base's chat template may have changed.
        with files.reading(folder.adapter_path / "tokenizer.json"):
            tokenizer = AutoTokenizer.from_pretrained(folder.adapter_path)
        self._task = replace(task_for(config, legacy=True), tokenizer=tokenizer)
        self._model = model_for(config, legacy=folder.history().legacy)
        if not fingerprint.match(
            self._model.fingerprint, bytes.fromhex(folder.about["base-model"])
        ):
            raise UserError(f"{config.model} is not the base model that this run was trained on.")
        self._model.load(weights, config.lora_alpha)
        log.info("%-10s %s, on %s", "model", config.model, self._model.describe())

    def evaluate(self, sources: Sequence[Source]) -> dict[str, float]:
        store = open_store(sources, self._config, self._task, grouped=False)
        log_store("data", sources[0].location, store, self._config)
        rows = store.rows(self._labels)
        if known := np.isin(rows.hashes, self._folder.history().trained_rows).sum():
            log.warning("%10s %d of them were trained on, which inflates the scores", "", known)
        sums = loop.evaluate(self._model, self._task, rows, self._config.max_tokens_per_pass)
        return {"rows": len(rows), **self._task.metrics(sums)}

    def predict_text(
        self, text: str, pair: str, choices: list[str], system: str, new_tokens: int
    ) -> dict[str, Any]:
        row: Row = LabelledText(text.strip(), pair.strip())
        if self._config.task == "instruction":
            asked = Turn(role="user", content="\n\n".join(filter(None, (text, pair))))
            row = Conversation(with_system(system, [asked]))
        elif self._config.task == "multiple-choice":
            row = Question(text.strip(), [choice.strip() for choice in choices])
        return self._predict([row], new_tokens)[0]

    def predict_sources(
        self, sources: Sequence[Source], new_tokens: int
    ) -> Iterator[dict[str, Any]]:
        reader = Reader(self._config, labelled=False)
        step = PROMPTS_AT_ONCE if self._config.task == "instruction" else BATCH_ROWS
        for source in sources:
            where = {"file": source.location} if len(sources) > 1 else {}
            for chunk in reader.entries(source):
                for start in range(0, len(chunk), step):
                    entries = chunk[start : start + step]
                    found = self._predict([entry.row for entry in entries], new_tokens)
                    for entry, prediction in zip(entries, found, strict=True):
                        yield where | {"row": entry.number} | prediction
        if reader.skipped:
            log.warning("%d bad rows skipped, such as %s", reader.skipped, reader.first_skipped)

    def export(self, target: Path, *, as_quantized: bool) -> None:
        """Write the merged model, which spoils this object's own."""
        if as_quantized:
            self._round_base_to_four_bits()
        merged = self._model.peft.merge_and_unload()
        load_model.cache_clear()
        if self._labels:
            merged.config.id2label = dict(enumerate(self._labels))
            merged.config.label2id = {label: index for index, label in enumerate(self._labels)}
        if isinstance(self._task, Instruction):
            merged.generation_config.eos_token_id = self._task.chat.stop_ids
            merged.generation_config.pad_token_id = self._task.tokenizer.pad_token_id
        if merged.can_generate():
            _drop_idle_settings(merged.generation_config)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as scratch:
            draft = Path(scratch, "model")
            merged.save_pretrained(draft)
            peft_folder.tokenizer_to_save(self._task).save_pretrained(draft)
            (draft / "training-config.toml").write_text(self._folder.config().to_toml(), "utf-8")
            draft.replace(target)

    def _round_base_to_four_bits(self) -> None:
        """The adapter was trained on these weights. Merging into 4 bits would round it away."""
        from bitsandbytes.functional import dequantize_4bit

        quantized = LoraModel(replace(self._model.spec, quantize=True))
        for name, weight in quantized.module.named_parameters():
            if hasattr(weight, "quant_state"):
                own = self._model.module.get_submodule(name.removesuffix(".weight"))
                rounded = dequantize_4bit(weight.data, weight.quant_state)
                own.weight.data.copy_(rounded.T if isinstance(own, Conv1D) else rounded)

    def _predict(self, rows: Sequence[Any], new_tokens: int) -> list[dict[str, Any]]:
        task = self._task
        if isinstance(task, Instruction):
            prompts = [task.encode_prompt(row) for row in rows]
            answers = generate(self._model, task, [p.ids[0].tolist() for p in prompts], new_tokens)
            found: list[dict[str, Any]] = [{"response": answer} for answer in answers]
            examples = prompts
        else:
            examples, found = task.encode(rows), [{} for _ in rows]
            for places, scores in loop.score_rows(
                self._model, task, examples, self._config.max_tokens_per_pass
            ):
                assert scores.logits is not None
                chances, picks = scores.logits.softmax(1).max(1)
                for place, pick, chance in zip(
                    places, picks.tolist(), chances.tolist(), strict=True
                ):
                    if self._labels:
                        found[place] = {"label": self._labels[pick], "probability": chance}
                    else:
                        text = rows[place].choices[pick]
                        found[place] = {"index": pick, "choice": text, "probability": chance}
        return [
            prediction | {"truncated": True} if example.truncated else prediction
            for prediction, example in zip(found, examples, strict=True)
        ]


def _drop_idle_settings(generation: Any) -> None:
    """Transformers loads, but will not save, a setting with no effect: `temperature` without
    `do_sample`, for one. Its complaint lists them."""
    try:
        generation.validate(strict=True)
    except ValueError as error:
        for name in re.findall(r"^- `(\w+)`", str(error), re.MULTILINE):
            setattr(generation, name, None)
