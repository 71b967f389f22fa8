"""A run's privacy guarantee in words, for its model card and its report."""

from subspace_fl.config.run_config import Config


def guarantee(config: Config, *, simulated: bool) -> list[str]:
    privacy = config.privacy
    if not privacy.is_on:
        return ["There was no differential privacy, so the adapter may reveal its training text."]
    level = f"(ε = {privacy.epsilon:g}, δ = {privacy.delta:g})-differentially private"
    if simulated:
        unit = "person" if privacy.privacy_unit_column else "row"
        lines = [
            f"Training was as in a deployment that is {level} for each {unit}. But a simulation "
            "draws its noise from the seed, so this run itself gives no guarantee against anyone "
            "who knows the seed."
        ]
    else:
        lines = [
            f"All that left a node, and so this adapter, is {level} for each of its rows; for "
            "each person, where its operator set privacy-unit-column. That holds against the "
            "server together with any one other node."
        ]
    if config.rules.evaluation == "federated":
        lines.append("The scores have noise in them too.")
    if config.lora.init_adapter:
        lines.append("What the starting adapter had learnt is not covered.")
    return lines
