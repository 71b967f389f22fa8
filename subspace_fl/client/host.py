"""A process that answers a server elsewhere: a simulation's worker, or a deployed node."""

from subspace_fl import experiment
from subspace_fl.client.work import Client
from subspace_fl.common.errors import Refusal
from subspace_fl.config.formats import History
from subspace_fl.config.run_config import Config
from subspace_fl.model import fingerprint
from subspace_fl.model.lora import ModelSlot
from subspace_fl.transport.messages import Briefing


class Host:
    """Keeps the data and the model of the run that it last worked for."""

    def __init__(self, *, simulated: bool) -> None:
        self._simulated = simulated
        self._slot = ModelSlot()
        self._last: tuple[tuple[Briefing, Config], Client] | None = None

    def client_for(
        self, briefing: Briefing, config: Config, history: History, *, afresh: bool = False
    ) -> Client:
        if afresh or not self._last or self._last[0] != (briefing, config):
            self._last = None
            recipe, data = experiment.prepare(config, history, on_a_node=not self._simulated)
            model = self._slot.get(recipe.model)
            if not fingerprint.match(model.fingerprint, briefing.base_model):
                raise Refusal(f"its base model is not the run's, {briefing.config['model']!r:.200}")
            self._last = (
                (briefing, config),
                Client(recipe, data, model, self._simulated, briefing.plan),
            )
        return self._last[1]
