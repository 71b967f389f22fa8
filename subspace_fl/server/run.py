"""A run on the server: from a config and a claimed folder, through the rounds, to its result."""

import hashlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from subspace_fl import experiment
from subspace_fl.common import paths
from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.config.run_config import Config
from subspace_fl.data.federated import FederatedData
from subspace_fl.experiment import privacy, summary
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.loading import adapter_sizes
from subspace_fl.model.lora import ModelSlot
from subspace_fl.privacy.accounting import Plan
from subspace_fl.privacy.sums import MAX_CLIENTS
from subspace_fl.runs import peft_folder, resuming
from subspace_fl.runs.checkpoint import State, read_checkpoint
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.gain import scores_in
from subspace_fl.server import from_sums, method_code, steps, warm_start
from subspace_fl.server.deployed_config import for_deployment
from subspace_fl.server.evaluation import Evaluation, Scores, score_here
from subspace_fl.server.head_fit import HeadFit
from subspace_fl.server.method import Method
from subspace_fl.server.private import Account, PrivateRun
from subspace_fl.server.recorder import Recorder
from subspace_fl.server.rounds import Rounds
from subspace_fl.tasks.base.fittable import FittableTask
from subspace_fl.transport.clients import Clients
from subspace_fl.transport.messages import Briefing


class Run:
    """Making one reads the data and the model, and checks them. It writes nothing yet."""

    def __init__(
        self, config: Config, folder: RunFolder, method: Method, slot: ModelSlot, *, simulated: bool
    ) -> None:
        self.folder, self.method = folder, method
        self._only_sums = from_sums.is_wanted(config, simulated=simulated)
        if self._only_sums:
            from_sums.check_method(method)
        self._given_labels = config.reading.labels
        if method.has_momentum and config.rules.server_momentum == "auto":
            config = config.replace(server_momentum=0)
        config, history = warm_start.adopt_settings(config, folder), folder.history()
        self.data: FederatedData | None = None  # a deployed server has none
        if simulated:
            if not folder.trained_rows_path.exists() and not history.legacy:
                history = warm_start.history(config.lora.init_adapter)
            self.recipe, self.data = experiment.prepare(
                config, history, add_classes=not self._given_labels
            )
            summary.log_data(self.recipe, self.data)
            summary.log_clients(self.recipe, self.data)
            if config.rules.min_replies > (count := len(self.data.client_names)):
                raise UserError(f"min-replies is above the number of clients, {count}.")
            if self._only_sums and count > MAX_CLIENTS:
                raise UserError(f"secure-sum takes up to {MAX_CLIENTS} clients, not {count}.")
        else:
            self.recipe = experiment.settle(for_deployment(config, folder), history)

        spec = self.recipe.model
        adapter_sizes(spec, config.lora.rank)  # checks the rank before the weights are loaded
        if not simulated:  # it needs the model only for its shapes and its fingerprint
            spec = replace(spec, machine=replace(spec.machine, device="cpu", quantize=False))
        self.model = slot.get(spec)
        log.info(
            "%-10s %s for %s, on %s",
            "model",
            spec.model,
            self.recipe.task.name,
            self.model.describe(),
        )
        self._inputs = resuming.Inputs(self.data, self.model.fingerprint, self._digests())
        resuming.check_unchanged(folder, self.recipe.config, self._inputs)
        self._saved = read_checkpoint(folder.checkpoint_path)
        self.plan = self._plan() if self.recipe.config.privacy.is_on else None
        privacy.log_plan(self.plan, self.recipe.config, self.data, only_sums=self._only_sums)

    @property
    def briefing(self) -> Briefing:
        folder, keys = self.folder, self.recipe.config.as_dict()
        return Briefing(
            folder.run_id,
            keys,
            folder.format,
            self.model.fingerprint,
            paths.code_digest(),
            self.plan,
        )

    def restore_if_finished(self) -> bool:
        """If no round is left, write the adapter's folder again, in case it was lost or damaged."""
        rounds = self.recipe.rules.num_server_rounds
        if not self._saved or all(row["round"] < rounds for row in self.folder.metrics()):
            return False
        peft_folder.write_description(self.folder.adapter_path, self.recipe, self.model)
        peft_folder.write_weights(
            self.folder.adapter_path, self.recipe.task, self.model, self._saved.adapter
        )
        log.info("All %d rounds are done already.", rounds)
        return True

    def carry_out(self, clients: Clients, unused_keys: list[str]) -> None:
        recipe, method = self.recipe, self.method
        method.check_ranks(clients.ranks.values(), recipe.lora.rank)
        if self._only_sums and self.data is None:
            _check_ranks_hide(clients)
        state = self._saved or self._first_state()
        self._reference = self._find_reference(state)
        recorder = Recorder(
            self.folder,
            recipe,
            self.model,
            replace(self._inputs, plan=self.plan),
            state,
            unused_keys,
            lambda: self._protections(clients),
        )
        if not self._saved:
            peft_folder.write_reference(self.folder, self._reference)
        account = self._account(state) if self.plan else None
        evaluation = Evaluation(
            recipe.rules, recipe.task, self._score_here, recorder.record, account
        )
        with closing(recorder):
            alpha = recipe.lora.lora_alpha
            Rounds(
                recipe.rules,
                recipe.seed,
                alpha,
                self._only_sums,
                method,
                clients,
                evaluation,
                recorder,
                PrivateRun(account, recipe, self.model) if account else None,
                self._reference or None,
                self._head_fit(clients),
            ).run(state, is_new=not self._saved)
        clients.announce(scores_in(self.folder.metrics()[-1]))

    def _head_fit(self, clients: Clients) -> HeadFit | None:
        task, rules = self.recipe.task, self.recipe.rules
        if self.recipe.schedule.classifier != "fitted":
            return None
        assert isinstance(task, FittableTask)
        return HeadFit(self.model.output_names, task, rules, clients, self._only_sums)

    def _plan(self) -> Plan:
        """A resumed run keeps its own, whatever another release of the accountant would choose."""
        if self.folder.started:
            return Plan.model_validate(self.folder.about["plan"])
        return privacy.make_plan(self.recipe.config)

    def _account(self, state: State) -> Account:
        assert self.plan is not None
        if self.data is None:
            return Account.kept_in(self.folder.spent_path, self.plan)
        return Account.simulated(self.plan, self.recipe, state.round)

    def _protections(self, clients: Clients) -> list[str]:
        """For the model card."""
        if self.data is not None:
            return ["The clients were simulated, on one machine that had all their rows."]
        masks = "The server saw only sums of the nodes' updates, counts and scores."
        seen = masks if self._only_sums else "The server saw each node's own update, unmasked."
        return [seen, *(f"The node {relaxation}." for relaxation in sorted(clients.relaxations))]

    def _first_state(self) -> State:
        model, task, lora = self.model, self.recipe.task, self.recipe.lora
        adapter = model.new_adapter(lora.rank, self.recipe.seed)
        model.load(adapter, lora.lora_alpha)
        adapter |= task.first_head(model, self.recipe.schedule, private=bool(self.plan))
        if lora.init_adapter:
            adapter = warm_start.load_onto(
                adapter, lora.init_adapter, model, task, self._given_labels
            )
        else:
            adapter = self.method.initialize(adapter)
        return State(0, adapter, steps.no_metrics() | ({"epsilon": 0.0} if self.plan else {}))

    def _find_reference(self, state: State) -> Adapter | None:
        """A personal model keeps the shared run's, so that their scores can be compared."""
        start = self.recipe.lora.init_adapter
        if not (self.recipe.task.has_reference and start):
            return None
        if self._saved:
            return peft_folder.read_reference(self.folder)
        if self.recipe.schedule.classifier == "personal":
            return peft_folder.read_reference(RunFolder.open(Path(start))) or {}
        return state.adapter

    def _score_here(self, state: State) -> Scores:
        if self.data is None:
            return {}
        self.model.load(state.adapter, self.recipe.lora.lora_alpha)
        return score_here(self.recipe, self.model, self.data, self._reference, state.round)

    def _digests(self) -> dict[str, str | None]:
        stores = self.data.stores if self.data else {}
        template = repr(self.recipe.task.tokenizer.chat_template).encode()
        return {
            **{key: stores[key].digest if key in stores else None for key in ("data", "eval-data")},
            "init-adapter": warm_start.digest(self.recipe.lora.init_adapter),
            "the strategy's code": method_code.digest(type(self.method)),
            "the model's chat template": hashlib.sha256(template).hexdigest(),
        }


def _check_ranks_hide(clients: Clients) -> None:
    ranks, least = list(clients.ranks.values()), clients.fewest_in_a_sum
    log.info(
        "%-10s masked; a sum has at least %d nodes, as their policies demand", "privacy", least
    )
    if len(set(ranks)) > 1 and ranks.count(max(ranks)) < least:
        raise UserError(
            f"Only {ranks.count(max(ranks))} nodes have rank {max(ranks)}, so its last directions "
            f"would be a sum over fewer than {least}. Lower rank, or let more nodes train at it."
        )
