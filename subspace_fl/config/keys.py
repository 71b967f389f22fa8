"""Every config key, once: its default, its range, its help, and who may set it.

Keys come in sections, and a part of the app is given the sections that it needs. After a change
here, `make reference` writes docs/configuration.md and pyproject.toml's defaults again.
"""

import enum
import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from subspace_fl.common.errors import suggest
from subspace_fl.common.paths import modules_in

DEMO = "demo"
RAW_TEXT = "text"  # this task can read most others' files, so a node does it only if it is set to
DEPLOYED_EPSILON = 4.0
MOST_NUMBER = 1e30  # of a regression, whose saved head is in float32
TRACKERS = ("tensorboard", "wandb")
Auto = Literal["auto"]


class Policy(enum.Flag):
    FIXED = 0
    RESUME = enum.auto()  # resuming may change it: it alters no result, or is compared by content
    USE = enum.auto()  # `evaluate`, `predict` and `export` may set it
    NODE = enum.auto()  # a node's operator may set it
    PRIVATE = enum.auto()  # the run's value never reaches a node's work
    SIMULATED = enum.auto()  # a deployed run that sets it is refused
    PATH = enum.auto()
    CARD = enum.auto()  # the model card shows it
    UNTUNABLE = enum.auto()  # it changes the validation rows, so a sweep could not rank its values
    COMPARE = enum.auto()  # `compare` sets it itself


FIXED, (RESUME, USE, NODE, PRIVATE, SIMULATED, PATH, CARD, UNTUNABLE, COMPARE) = Policy(0), Policy
OPERATOR = NODE | PRIVATE


def key(
    default: Any,
    help: str,
    policy: Policy = FIXED,
    check: Callable[[Any], object] | None = None,
    **limits: float,
) -> Any:
    """`limits` are pydantic's, such as `ge`. `check` raises ValueError for a wrong value."""
    about = {"help": help, "policy": policy, "check": check, "limits": limits}
    return field(default=default, metadata=about)


def items(text: str) -> list[str]:
    """The entries of "a, b", or of a JSON list, which entries that hold commas need."""
    if text.lstrip().startswith("["):
        return [str(entry) for entry in json.loads(text)]
    return [entry.strip() for entry in text.split(",") if entry.strip()]


def _must(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _task(name: str) -> None:
    _must(name in ("auto", *modules_in("tasks")), suggest(name, modules_in("tasks")))


def _strategy(name: str) -> None:
    known = name in modules_in("strategies") or re.fullmatch(r"[\w.]+:\w+", name)
    _must(known, f"no such method. {suggest(name, modules_in('strategies'))}")


def _options(options: tuple[str, ...]) -> None:
    _must(all("=" in option for option in options), "write them as in 'gamma=0.9,steps=2'")


def _encoding(name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("no such encoding. Try 'cp1252', 'utf-16' or 'shift_jis'") from None


def _labels(labels: tuple[str, ...]) -> None:
    _must(len(set(map(str.casefold, labels))) == len(labels), "a label stands twice")


def _ranks(ranks: tuple[str, ...]) -> None:
    _must(all(r.isdecimal() and int(r) for r in ranks), "list positive whole numbers, as '2,4,8'")


def _range(ends: tuple[str, ...]) -> None:
    in_order = len(ends) == 2 and -MOST_NUMBER < float(ends[0]) < float(ends[1]) < MOST_NUMBER
    _must(in_order or not ends, "give a lower and a higher number, as in '0,5'")


def _pattern(pattern: str) -> None:
    try:
        matches_nothing = re.fullmatch(pattern, "")
    except re.error as error:
        raise ValueError(f"it is no regular expression: {error}") from None
    _must(not (pattern and matches_nothing), "it matches an empty text, so all answers would agree")


def _device(name: str) -> None:
    known = re.fullmatch(r"auto|cpu|cuda(:\d+)?", name)
    _must(known, "choose 'auto', 'cpu', 'cuda' or one card, such as 'cuda:1'")


def _trackers(names: tuple[str, ...]) -> None:
    for name in names:
        _must(name in TRACKERS, f"no tracker {name!r}. {suggest(name, TRACKERS)}")


# fmt: off
@dataclass(frozen=True)
class Basics:
    """Model and task"""

    model: str = key(
        "sentence-transformers/all-MiniLM-L6-v2",
        "a Hub id or a folder; see [which models](guide.md#which-models)",
        RESUME | USE | NODE | PATH | CARD, min_length=1)
    task: str = key(
        "auto", "one of the [tasks](guide.md#tasks); `auto` finds it from the columns",
        NODE | CARD | UNTUNABLE, _task)
    max_length: int = key(
        0, "tokens in a sequence; 0 is the model's limit, up to 1,024", USE | CARD,
        lambda length: _must(not 0 < length < 8, "it must be at least 8, or 0"), ge=0)
    seed: int = key(
        42, "decides the clients, the start, the sampling, the batches and dropout",
        CARD | COMPARE, ge=0, lt=2**63)


@dataclass(frozen=True)
class Datasets:
    """Data

    [Data](data.md) explains these and the next section's.
    """

    data: str = key(
        DEMO, "a file, a folder, a glob or a Hub id",
        RESUME | OPERATOR | SIMULATED | PATH | CARD | UNTUNABLE, min_length=1)
    data_config: str = key("", "a Hub data set's config", USE | OPERATOR)
    data_split: str = key("train", "of a Hub or saved data set", USE | OPERATOR)
    eval_data: str = key(
        "", "the rows to report on; unset, they are held out",
        RESUME | OPERATOR | SIMULATED | PATH | UNTUNABLE)
    eval_split: str = key(
        "", "a split of `eval-data` (by default `validation`), or else of `data`", OPERATOR)
    eval_fraction: float = key(
        0.2, "the share that is [held out](data.md#held-out-rows)", UNTUNABLE, gt=0, lt=1)
    validation_fraction: float = key(
        0.0, "a further share of the training rows, scored as `validation_*`",
        PRIVATE | SIMULATED | UNTUNABLE, ge=0, lt=1)
    max_train_rows: int = key(0, "a seeded subset; 0 is all", ge=0)
    max_eval_rows: int = key(
        0, "a subset that is the same for every seed; 0 is all of `eval-data`, or 2,000 "
        "held-out rows", ge=0)


@dataclass(frozen=True)
class Reading:
    """Reading a file"""

    encoding: str = key(
        "utf-8", "of all text files in `data` and `eval-data`, such as `cp1252`",
        USE | OPERATOR, _encoding)
    skip_bad_rows: bool = key(False, "count bad rows instead of stopping", USE | NODE)
    labels: tuple[str, ...] = key(
        (), "the classes, in order; or a `.txt` file with one on each line", check=_labels)
    text_column: str = key("", "the text, words, question or prompt", USE | OPERATOR | SIMULATED)
    pair_column: str = key("", "a pair's second text", USE | OPERATOR | SIMULATED)
    context_column: str = key(
        "", "a question's passage, or a prompt's context", USE | OPERATOR | SIMULATED)
    choices_column: tuple[str, ...] = key(
        (), "one column of lists, or a list of columns", USE | OPERATOR | SIMULATED)
    label_column: str = key(
        "", "the class, tags, number or answer; or a list of 0/1 columns",
        USE | OPERATOR | SIMULATED)
    response_column: str = key(
        "", "the answer to an instruction, or the chosen one", USE | OPERATOR | SIMULATED)
    rejected_column: str = key("", "the worse answer of two", USE | OPERATOR | SIMULATED)
    messages_column: str = key("", "a chat", USE | OPERATOR | SIMULATED)
    answer_format: Literal["auto", "index", "number", "letter", "text"] = key(
        "auto", "`index`, `number`, `letter` or `text`", USE | NODE)


@dataclass(frozen=True)
class Partitioning:
    """Simulated clients"""

    partitioner: Literal["auto", "dirichlet", "iid", "natural", "files"] = key(
        "auto", "`dirichlet`, `iid`, `natural` or `files`", PRIVATE)
    partition_by: str = key("", "the column to split by; unset, the label", PRIVATE)
    num_clients: int = key(10, "for `dirichlet` and `iid`", PRIVATE, ge=1)
    dirichlet_beta: float = key(0.5, "smaller is more skewed", PRIVATE, gt=0)
    min_client_rows: int = key(1, "a split that gives a client fewer is an error", PRIVATE, ge=1)
    client_ranks: tuple[str, ...] = key(
        (), "ranks up to `rank`, dealt to the clients in turn", PRIVATE | SIMULATED, _ranks)
    pooled: bool = key(
        False, "one client gets all rows; the `centralized` yardstick sets it", PRIVATE)
    only_client: int = key(
        -1, "only this client trains; `local-only` and `personal` set it", PRIVATE | COMPARE, ge=-1)


@dataclass(frozen=True)
class MethodKeys:
    """Method

    The log names any of these that is set although the method does not use it.
    """

    strategy: str = key(
        "subspace-reg", "one of the [methods](methods.md), or `your.module:Class`",
        CARD | COMPARE, _strategy)
    strategy_options: tuple[str, ...] = key(
        (), "the method's [own options](methods.md#options-and-state), as in `eta=0.01,tau=1e-4`",
        CARD, _options)
    mu: float = key(0.05, "μ of Subspace-Reg and FedProx", CARD, ge=0)
    mu_share: float = key(
        0.0, "if above 0, Subspace-Reg sets μ at each step so that its gradient is this share of "
        "the task's", CARD, ge=0)
    basis_alpha: float = key(0.01, "Subspace-Reg's α", CARD, ge=0)
    lambda_: float = key(1e-5, "Subspace-Reg's λ", CARD, ge=0)
    init: Literal["orthonormal", "peft"] = key(
        "orthonormal",
        "Subspace-Reg's start; `peft` is A random and B zero, as for all other methods", CARD)
    rotation: float = key(0.5, "FedRot-LoRA's τ", CARD, ge=0, le=1)


@dataclass(frozen=True)
class Lora:
    """Adapter"""

    rank: int = key(8, "LoRA's rank r", NODE | CARD, ge=1)
    lora_alpha: float = key(16.0, "ΔW = `lora-alpha` / r · B·A", CARD, gt=0)
    lora_dropout: float = key(0.0, "on the input of A", ge=0, lt=1)
    model_dropout: bool = key(False, "`true` keeps the base model's own dropout in training", CARD)
    target_modules: tuple[str, ...] = key(
        (), "endings of layer names; unset, the language model's linear layers, but for routers "
        "and one-wide gates")
    pooling: Literal["auto", "mean", "model"] = key(
        "auto", "what a classifier reads: the [`mean`](methods.md#mean-pooling) of a BERT's "
        "tokens, as a fitted or private head does, or the `model`'s own choice", CARD)
    init_adapter: str = key(
        "", "a run's or a PEFT adapter's folder to start from", RESUME | PRIVATE | PATH)


@dataclass(frozen=True)
class Schedule:
    """Local training

    Each round uses a fresh AdamW without weight decay.
    """

    local_epochs: int = key(1, "passes over a client's rows in a round", CARD, ge=1)
    max_local_examples: int = key(0, "rows drawn afresh for each round; 0 is all", CARD, ge=0)
    batch_size: int = key(8, "rows in an optimiser step; it does not decide memory", CARD, ge=1)
    learning_rate: float | Auto = key(
        "auto", "of the factors: 0.04 / √(the model's width × the client's steps in a round, "
        "counted as 4 to 100), times 2 for several labels and 3 for tags; 0 trains only the "
        "head's last layer", CARD, ge=0)
    head_learning_rate: float | Auto = key(
        "auto", "of the head: 1e-2; 3e-2 for tags and several labels, 3e-4 for multiple choice, "
        "and 0 for one class if the head is fitted", CARD, ge=0)
    adam_beta1: float = key(
        0.9, "AdamW's momentum, except in a skew-aware output layer; with few steps in a round, "
        "0.5 weighs the batches more evenly", ge=0, lt=1)
    max_grad_norm: float = key(1.0, "0 does not clip", ge=0)
    classifier: Literal["auto", "fitted", "skew-aware", "plain", "personal"] = key(
        "auto", "how a [head](methods.md#the-classifier) starts and trains: `skew-aware`; also "
        "`fitted`, as a new one for a class, a number or a choice is; or `plain`, from a random "
        "start with AdamW. `personalize` sets `personal`", CARD)


@dataclass(frozen=True)
class Rules:
    """Rounds"""

    num_server_rounds: int = key(
        10, "rounds of training; a private run has its task's own default", RESUME | CARD, ge=0)
    fraction_train: float = key(1.0, "the share of clients in a round", CARD, gt=0, le=1)
    sampling: Literal["turns", "random"] = key(
        "turns", "clients take turns in a seeded order, or are drawn at `random`")
    server_momentum: float | Auto = key(
        "auto", "[over rounds](methods.md#what-all-methods-share): the task's own, or 0 if the "
        "method has one", CARD, ge=0, lt=1)
    averaging: float = key(
        0.7, "the share of itself that the run's adapter keeps in a round; 0 gives the last "
        "round's", CARD, ge=0, lt=1)
    weighting: Literal["rows", "uniform"] = key("rows", "by training rows, or `uniform`")
    evaluation: Literal["auto", "central", "federated"] = key(
        "auto", "`central` in a simulation, unless set to `federated`, as a deployment always is")
    secure_sum: bool | Auto = key(
        "auto", "the server gets [only sums](privacy.md): true in a deployment and in "
        "a private simulation, and else false")
    eval_every: int = key(
        1, "rounds between evaluations, 10 in a private run; the last is always evaluated, and "
        "with 0 only that", RESUME, ge=0)
    min_nodes: int = key(2, "nodes that a deployment waits for at its start", RESUME, ge=1)
    min_replies: int = key(
        0, "usable replies that a round needs; 0 is half of those asked", RESUME, ge=0)
    round_timeout: float = key(
        3600.0, "seconds that a deployment waits for nodes or replies", RESUME, gt=0)
    max_failed_rounds: int = key(3, "tries at a round before the run fails", RESUME, ge=1)
    max_update_ratio: float = key(
        10.0, "an update this many times the median is dropped, or with `secure-sum` cut back; 0 "
        "keeps all", FIXED,
        lambda ratio: _must(not 0 < ratio <= 1, "it must be above 1, or 0"), ge=0)

    def evaluates(self, number: int) -> bool:
        due = self.eval_every > 0 and number % self.eval_every == 0
        return due or number == self.num_server_rounds


@dataclass(frozen=True)
class Loss:
    """Tasks' own keys"""

    label_range: tuple[str, ...] = key(
        (), "for `regression`, between which two numbers most lie, as in `0,5`; unset, two "
        "standard deviations around the training rows' mean", CARD, _range)
    dpo_beta: float = key(
        0.1, "for `preference`: the larger, the nearer the model stays to its start", gt=0)


@dataclass(frozen=True)
class Answers:
    """Generated answers"""

    max_new_tokens: int = key(
        0, "if above 0, the last round [generates answers](guide.md#are-the-answers-right) of up "
        "to this length, and scores them", RESUME | USE, ge=0)
    answer_pattern: str = key(
        "", "a regular expression that finds the final answer, for `exact_match`",
        RESUME | USE | OPERATOR | SIMULATED, _pattern)


@dataclass(frozen=True)
class Privacy:
    """Differential privacy

    [Privacy](privacy.md#training-under-noise) explains these, and the other defaults that change.
    """

    epsilon: float | Literal["auto", "none"] = key(
        "auto", "ε of the whole run: 4 in a deployment, and `none` in a simulation", CARD,
        ge=0.1, le=50)
    delta: float = key(1e-6, "δ of the whole run", CARD, ge=1e-10, le=1e-2)
    privacy_unit_column: str = key(
        "", "names each row's person, whose rows are then protected, and held out, together",
        OPERATOR | SIMULATED | UNTUNABLE)
    private_steps: int = key(
        1, "steps in a round; with more than one, each node must add all of the noise", CARD,
        ge=1, le=100)
    sample_rate: float | Auto = key(
        "auto", "a row's chance to be in a step: the task's own, over `private-steps`", CARD,
        gt=0, le=1)

    @property
    def is_on(self) -> bool:
        return not isinstance(self.epsilon, str)


@dataclass(frozen=True)
class Machine:
    """Machine"""

    device: str = key("auto", "`cpu`, `cuda` or `cuda:1`", RESUME | USE | OPERATOR, _device)
    precision: Literal["auto", "float32", "bfloat16"] = key(
        "auto", "`float32` or `bfloat16`; see [Performance](performance.md#precision)", USE | NODE)
    quantize: bool = key(False, "a 4-bit base", USE | NODE | CARD)
    gradient_checkpointing: bool = key(False, "recompute activations", RESUME | NODE)
    max_tokens_per_pass: int = key(
        0, "0 is 1,024 on a CPU and 8,192 on a GPU; a sequence, or a row's choices, are never "
        "divided", RESUME | USE | NODE, ge=0)
    fast_path: bool = key(
        True, "`false` runs stock Transformers and PEFT on padded batches", RESUME | USE)


@dataclass(frozen=True)
class Output:
    """Output"""

    output_dir: str = key(
        "", "the [run's folder](runs.md); unset, a new one under `runs/`",
        RESUME | PRIVATE | COMPARE)
    resume: bool = key(
        False, "go on with the run in `output-dir`, or start it if there is none",
        RESUME | PRIVATE | COMPARE)
    trackers: tuple[str, ...] = key(
        (), "`tensorboard`, `wandb`; install the extra of the same name", RESUME, _trackers)
# fmt: on
