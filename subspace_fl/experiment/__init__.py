"""From a config to what it means: the task, the model to load, and the data.

The server and each client go the same way, so they arrive at the same rows.
"""

from dataclasses import dataclass, replace
from typing import Any

from subspace_fl.common.console import log
from subspace_fl.common.errors import Refusal, UserError
from subspace_fl.config.formats import History
from subspace_fl.config.keys import Lora, Rules, Schedule
from subspace_fl.config.run_config import Config
from subspace_fl.data.federated import FederatedData
from subspace_fl.data.reader import find_task
from subspace_fl.experiment import privacy
from subspace_fl.model import pooling
from subspace_fl.model.adapter import role
from subspace_fl.model.loading import ModelSpec, has_head
from subspace_fl.model.lora import LoraModel
from subspace_fl.model.pretrained import Pretrained, open_pretrained
from subspace_fl.objective import Objective
from subspace_fl.tasks import task_class
from subspace_fl.tasks.base import Task
from subspace_fl.tasks.base.fittable import FittableTask

MOST_ABSENT = 0.1  # of a starting adapter's classes


@dataclass(frozen=True)
class Recipe:
    """A config with nothing left to find out."""

    task: Task
    model: ModelSpec
    lora: Lora
    schedule: Schedule
    rules: Rules
    seed: int
    config: Config  # all of it as keys again, to store and to send

    def with_rank(self, rank: int) -> "Recipe":
        config = self.config.replace(rank=rank)
        return replace(self, lora=config.lora, config=config)

    def private_tensors(self, model: LoraModel, objective: Objective) -> list[str]:
        """What a private run trains. Of a head only the last matrix: each entry gets noise."""
        factors = objective.trained_factors if self.schedule.learning_rate else ""
        return [n for n in model.parameters if role(n) in set(factors) or n == model.output_name]


def prepare(
    config: Config,
    history: History | None = None,
    *,
    on_a_node: bool = False,
    add_classes: bool = False,
) -> tuple[Recipe, FederatedData]:
    """Read the data, which settles the task and its labels if the config does not.

    With `add_classes`, the config's labels are a starting adapter's, and the data's others follow.
    """
    history = history or History()
    if config.basics.task == "auto":
        config = config.replace(task=find_task(config.datasets, config.reading))
    task = _task(config, history)
    data = FederatedData(
        *(config.datasets, config.reading, config.partitioning, task, history),
        seed=config.basics.seed,
        scored_by_clients=config.rules.evaluation == "federated",
        unit_column=config.privacy.privacy_unit_column,
        add_classes=add_classes,
        sealed=on_a_node and config.privacy.is_on,
    )
    if task.has_values and not config.loss.label_range and not on_a_node:
        config = config.replace(label_range=data.value_range())
    if add_classes and _would_forget(config, data):
        log.warning(
            "%-10s data lacks some of init-adapter's classes. So that they are kept, only the "
            "head's last layer trains; add rows of each to train all of it",
            "start",
        )
        config = config.replace(learning_rate=0)
    task = replace(task, labels=tuple(data.labels), loss=config.loss)
    return _recipe(config, task, history), data


def settle(config: Config, history: History | None = None) -> Recipe:
    """Without data, for a config that names its task and its labels."""
    history = history or History()
    return _recipe(config, _task(config, history), history)


def _would_forget(config: Config, data: FederatedData) -> bool:
    """Factors that learn new classes with no rows of the old ones soon take every text for one."""
    known, schedule = len(config.reading.labels), config.schedule
    if not 0 < known < len(data.labels) or schedule.learning_rate != "auto":
        return False
    absent = data.training.class_counts(len(data.labels))[:known] == 0
    return schedule.classifier != "personal" and bool(absent.mean() > MOST_ABSENT)


def _task(config: Config, history: History) -> Task:
    kind, labels = task_class(config.basics.task), config.reading.labels
    if labels and not kind.has_classes:
        raise UserError(
            f"labels is set, but the task is {config.basics.task}, which has no classes."
        )
    if config.answers.max_new_tokens and not kind.generates:
        raise UserError(f"max-new-tokens is set, but {config.basics.task} generates no text.")
    if config.loss.label_range and not kind.has_values:
        raise UserError(f"label-range is set, but {config.basics.task} is no regression.")
    base = open_pretrained(config.basics.model)
    kind = kind.for_model(base)
    base.model_class(kind.auto_class(base))  # fails now if the model cannot do the task
    tokenizer = kind.tokenizer_for(base, legacy=history.legacy)
    length = base.max_length(config.basics.max_length)
    return kind(tokenizer, length, base.causal, base.stop_ids, labels, config.answers, config.loss)


def _recipe(config: Config, task: Task, history: History) -> Recipe:
    base = open_pretrained(config.basics.model)
    if task.has_values and not config.loss.label_range:
        raise UserError("A deployed regression needs label-range, such as '0,5'.")
    if config.privacy.is_on:
        privacy.check(config, history, has_head=has_head(task.auto_class(base)))
        config = config.replace(**privacy.defaults(config, task, base.text_config.hidden_size))
    found: dict[str, Any] = {"labels": task.labels, "max_length": task.max_length}
    found["classifier"] = classifier = _classifier(config, task, base, history)
    found["pooling"] = _pooling(config, task, base, classifier)
    if config.schedule.head_learning_rate == "auto":
        is_held = classifier == "fitted" and task.refits_head
        found["head_learning_rate"] = 0.0 if is_held else task.head_learning_rate
    if config.rules.server_momentum == "auto":
        found["server_momentum"] = task.server_momentum
    config = config.replace(**found)
    lora = config.lora
    model = ModelSpec(
        model=config.basics.model,
        auto_class=task.auto_class(base),
        num_labels=task.outputs,
        machine=config.machine,
        target_modules=lora.target_modules,
        lora_dropout=lora.lora_dropout,
        model_dropout=lora.model_dropout,
        every_layer=history.legacy,
        mean_pooling=lora.pooling == "mean",
    )
    return Recipe(task, model, lora, config.schedule, config.rules, config.basics.seed, config)


def can_fit_head(config: Config, task: Task) -> bool:
    if config.privacy.is_on or config.lora.init_adapter or not isinstance(task, FittableTask):
        return False
    return has_head(task.auto_class(open_pretrained(config.basics.model)))


def _classifier(config: Config, task: Task, base: Pretrained, history: History) -> str:
    asked, possible = config.schedule.classifier, can_fit_head(config, task)
    if asked == "auto":
        helps = task.fits_head and not base.classes(task.auto_class(base))
        return "fitted" if possible and helps and history.fits_heads else "skew-aware"
    if asked == "fitted" and not possible:
        raise UserError(
            "A head is fitted only where the task gives the model one, and without epsilon or "
            "init-adapter. Set classifier='auto'."
        )
    return asked


def _pooling(config: Config, task: Task, base: Pretrained, classifier: str) -> str:
    auto_class = task.auto_class(base)
    possible = auto_class.endswith("ForSequenceClassification") and pooling.is_possible(base.config)
    if config.lora.pooling == "auto":  # a saved classifier was trained on the model's own
        is_new = not base.classes(auto_class)
        leans_on_the_head = config.privacy.is_on or classifier == "fitted"
        return "mean" if possible and is_new and leans_on_the_head else "model"
    if config.lora.pooling == "mean" and not possible:
        raise Refusal(
            "pooling='mean' is for a head on a whole text, with a base model of the type bert."
        )
    return config.lora.pooling
