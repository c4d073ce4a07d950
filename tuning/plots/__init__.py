"""A study as a Matplotlib figure, for `Study.plot`."""

import importlib.util
from collections.abc import Sequence
from typing import Any

from ..records import StudySpec, TrialRecord

KINDS = "history", "curves", "importances", "pareto", "slices", "contours"


def plot(
    spec: StudySpec,
    records: Sequence[TrialRecord],
    kinds: Sequence[str] = (),
    params: Sequence[str] | None = None,
    objective: str | None = None,
) -> Any:
    """Without `kinds`, all that apply to the study; without `objective`, for each objective in turn."""
    _check("plot", kinds, KINDS)
    _check("objective", [] if objective is None else [objective], spec.objectives)
    names = None if params is None else [params] if isinstance(params, str) else list(dict.fromkeys(params))
    _check("parameter", names or [], list(spec.space))
    if names == []:
        raise ValueError("`params` names no parameter. Leave it out to see the most important ones.")
    if "contours" in kinds and len(names or spec.space) < 2:
        raise ValueError("Contours take two parameters or more. For one, plot 'slices'.")
    if "pareto" in kinds and len(spec.objectives) < 2:
        raise ValueError("A Pareto front takes two objectives or more.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ModuleNotFoundError("study.plot() needs Matplotlib: pip install 'torchkiln[plot]'", name="matplotlib")
    from .figure import compose
    from .view import View

    views = [View(spec, records, name, names) for name in (spec.objectives if objective is None else [objective])]
    has_curves = any(len(record.curve) > 1 for record in records)
    return compose(views, list(dict.fromkeys(kinds)) or [kind for kind in KINDS if kind != "curves" or has_curves])


def _check(what: str, given: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"There is no {what} {unknown[0]!r}. Choose from {', '.join(map(repr, known))}.")
