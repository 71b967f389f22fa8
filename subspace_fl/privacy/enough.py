"""How many rows a private run needs, over all sites, before the noise stops drowning them."""

from subspace_fl.common.console import log

FEWEST, FEWEST_OF_A_CLASS = 1000, 20  # at ε = 4


def needed(classes: int, epsilon: float) -> int:
    return int(round(max(FEWEST, FEWEST_OF_A_CLASS * classes) * 4 / epsilon, -2))


def warn_if_too_few(own: int, sites: int, classes: int, epsilon: float, *, people: bool) -> None:
    """Only the log is told: a refusal would give the count away."""
    if own * sites >= needed(classes, epsilon):
        return
    others = f", or {own * sites:,} if all {sites} sites are this size" if sites > 1 else ""
    log.warning(
        "%-10s too few %s for a useful private result: at ε = %.2g, all sites together need about "
        "%s to train on. Here there are %s%s",
        *("privacy", "people" if people else "rows", epsilon),
        *(f"{needed(classes, epsilon):,}", f"{own:,}", others),
    )
