"""What a config means in a deployment."""

from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.config.keys import DEPLOYED_EPSILON, Policy
from subspace_fl.config.run_config import DEFAULTS, Config, keys_that, refuse_row_limits
from subspace_fl.runs.folder import RunFolder
from subspace_fl.tasks import task_class, task_with_classes


def for_deployment(config: Config, folder: RunFolder | None = None) -> Config:
    """The server has no data, so the run config must say what the data would have."""
    stored = folder.config().as_dict() if folder and folder.started else DEFAULTS
    for key in keys_that(Policy.SIMULATED):
        if (value := config.as_dict()[key]) == DEFAULTS[key]:
            continue
        if value != stored[key] or (folder and folder.about["split"]):
            raise UserError(
                f"{key} is for simulations. A node's operator sets its data, columns and rank."
            )
        log.warning("This run began with %s=%r, which each operator now sets.", key, value)
        config = config.replace(**{key: DEFAULTS[key]})
    if config.rules.evaluation == "central":
        raise UserError("A deployed server has no data, so evaluation cannot be 'central'.")
    if config.privacy.epsilon == "auto":
        config = config.replace(epsilon=DEPLOYED_EPSILON)
    refuse_row_limits(config)
    task, labels = config.basics.task, config.reading.labels
    if task == "auto" and labels:
        task = task_with_classes()
    if task == "auto" or (task_class(task).has_classes and len(labels) < 2):
        raise UserError("A deployed run needs task, and for one with classes also its labels.")
    return config.replace(task=task, evaluation="federated")
