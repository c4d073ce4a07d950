"""Search algorithms, by name."""

from collections.abc import Callable, Sequence

from .gp import GPBandit
from .history import Prior
from .mutation import Annealing, Evolution
from .policy import Policy
from .sampling import GridSearch, QuasiRandomSearch, RandomSearch

__all__ = [
    "POLICIES",
    "Annealing",
    "Evolution",
    "GPBandit",
    "GridSearch",
    "Policy",
    "Prior",
    "QuasiRandomSearch",
    "RandomSearch",
    "make_policy",
]

POLICIES: dict[str, Callable[[], Policy]] = {
    "gp": GPBandit,
    "random": RandomSearch,
    "quasirandom": QuasiRandomSearch,
    "grid": GridSearch,
    "annealing": Annealing,
    "evolution": Evolution,
}


def make_policy(policy: Policy | str | None, priors: Sequence[Prior] = ()) -> Policy:
    if policy is None or policy == "gp":
        return GPBandit(priors)
    if isinstance(policy, str):
        if policy not in POLICIES:
            raise ValueError(f"There is no policy {policy!r}. The known ones are {', '.join(POLICIES)}.")
    elif isinstance(policy, type) or not callable(getattr(policy, "suggest", None)):
        raise TypeError(f"policy must be a name or an instance of Policy, not {policy!r}.")
    if priors:
        raise ValueError(f"Only the default policy, 'gp', learns from priors; {policy!r} cannot.")
    return POLICIES[policy]() if isinstance(policy, str) else policy
