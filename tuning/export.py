"""A study as a file for other tools."""

import csv
import dataclasses
import io
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from .records import StudySpec, TrialRecord

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # Some locales read the wide ones too.


def to_json(name: str, spec: StudySpec, trials: Sequence[TrialRecord]) -> str:
    """Everything, with learning curves as [step, value] pairs."""
    fields = [field.name for field in dataclasses.fields(TrialRecord)]
    rows = [{key: getattr(trial, key) for key in fields} | {"curve": list(trial.curve.items())} for trial in trials]
    return json.dumps({"name": name, **spec.to_json(), "trials": rows}, ensure_ascii=False) + "\n"


def to_csv(spec: StudySpec, trials: Sequence[TrialRecord]) -> str:
    """A row for each trial. It starts with a byte order mark, without which Excel does not read UTF-8."""
    names = parameter_names(spec, trials)
    values = ["value"] if isinstance(spec.goal, str) else [f"value.{name}" for name in spec.objectives]
    header = ["number", "state", *values, *(f"params.{name}" for name in names), "worker", "started", "ended", "note"]
    text = io.StringIO()
    csv.writer(text).writerow(header)
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [
            *(trial.number, trial.state, *objective_values(spec, trial)),
            *(_cell(trial.params[name]) if name in trial.params else "" for name in names),
            *(_cell(trial.worker or ""), _moment(trial.started), _moment(trial.ended), _cell(trial.note or "")),
        ]
        for trial in trials
    )
    return "\ufeff" + text.getvalue()


def parameter_names(spec: StudySpec, trials: Sequence[TrialRecord]) -> list[str]:
    """Those of the space, and then those that only earlier spaces had."""
    return list(dict.fromkeys([*spec.space, *(name for trial in trials for name in trial.params)]))


def objective_values(spec: StudySpec, trial: TrialRecord) -> list[float | None]:
    return [trial.value[name] if isinstance(trial.value, dict) else trial.value for name in spec.objectives]


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(("\t", "\r")) or value.lstrip().startswith(_FORMULA_STARTS) else value
    return value if isinstance(value, int | float) else repr(value)


def _moment(seconds: float | None) -> str:
    return "" if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
