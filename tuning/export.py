"""A study as a file or a dataframe, for other tools."""

import csv
import dataclasses
import io
import json
import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from .records import StudySpec, TrialRecord

if TYPE_CHECKING:
    import pandas

_ABSENT = object()  # None can be a parameter's value.
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # Some locales read the wide ones too.


def to_json(name: str, spec: StudySpec, trials: Sequence[TrialRecord]) -> str:
    """Everything, with learning curves as [step, value] pairs."""
    fields = [field.name for field in dataclasses.fields(TrialRecord)]
    rows = [{key: getattr(trial, key) for key in fields} | {"curve": list(trial.curve.items())} for trial in trials]
    return json.dumps({"name": name, **spec.to_json(), "trials": rows}, ensure_ascii=False) + "\n"


def to_csv(spec: StudySpec, trials: Sequence[TrialRecord]) -> str:
    """A row for each trial. It starts with a byte order mark, without which Excel does not read UTF-8."""
    columns = _columns(spec, trials)
    text = io.StringIO()
    csv.writer(text).writerow(columns)
    rows = zip(*([_cell(value) for value in column] for column in columns.values()))
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return "\ufeff" + text.getvalue()


def to_dataframe(spec: StudySpec, trials: Sequence[TrialRecord]) -> "pandas.DataFrame":
    """With the columns of the CSV file, and values of their own types."""
    try:
        import pandas
    except ModuleNotFoundError as error:
        if error.name != "pandas":
            raise
        raise ModuleNotFoundError("A dataframe needs pandas: pip install pandas", name="pandas") from None

    def series(name: str, values: list[Any]) -> pandas.Series:
        if name in ("started", "ended"):
            return pandas.Series(pandas.to_datetime([None if each is _ABSENT else each for each in values], utc=True))
        is_measured = name.partition(".")[0] in ("value", "metrics", "seconds")
        dtype = "float64" if is_measured else _dtype(values)
        return pandas.Series([math.nan if each is _ABSENT else each for each in values], dtype=dtype)

    return pandas.DataFrame({name: series(name, values) for name, values in _columns(spec, trials).items()})


def parameter_names(spec: StudySpec, trials: Sequence[TrialRecord]) -> list[str]:
    """Those of the space, and then those that only earlier spaces had."""
    return list(dict.fromkeys([*spec.space, *(name for trial in trials for name in trial.params)]))


def objective_values(spec: StudySpec, trial: TrialRecord) -> list[float | None]:
    return [trial.value[name] if isinstance(trial.value, dict) else trial.value for name in spec.objectives]


def _columns(spec: StudySpec, trials: Sequence[TrialRecord]) -> dict[str, list[Any]]:
    def present(values: Iterable[Any]) -> list[Any]:
        return [_ABSENT if each is None else each for each in values]

    columns: dict[str, list[Any]] = {"number": [t.number for t in trials], "state": [t.state.value for t in trials]}
    for index, name in enumerate(spec.objectives):
        values = (objective_values(spec, trial)[index] for trial in trials)
        columns["value" if isinstance(spec.goal, str) else f"value.{name}"] = present(values)
    for name in parameter_names(spec, trials):
        columns[f"params.{name}"] = [trial.params.get(name, _ABSENT) for trial in trials]
    for group in "metrics", "attrs":
        for name in dict.fromkeys(name for trial in trials for name in getattr(trial, group)):
            columns[f"{group}.{name}"] = [getattr(trial, group).get(name, _ABSENT) for trial in trials]
    for name in "reports", "seconds", "worker":
        columns[name] = present(getattr(trial, name) for trial in trials)
    columns["started"] = present(_moment(trial.started) for trial in trials)
    columns["ended"] = present(_moment(trial.ended) for trial in trials)
    return columns | {"note": present(trial.note for trial in trials)}


def _dtype(values: Sequence[Any]) -> str | None:
    """Left to itself, pandas would round large integers beside a gap, and take a choice of None for a gap."""
    kinds = {type(each) for each in values if each is not _ABSENT}
    if kinds == {int}:
        fits = all(each is _ABSENT or -(2**63) <= each < 2**63 for each in values)
        return "object" if not fits else "Int64" if _ABSENT in values else "int64"
    return None if kinds in ({float}, {int, float}, {str}, {bool}) else "object"


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(("\t", "\r")) or value.lstrip().startswith(_FORMULA_STARTS) else value
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds")
    if isinstance(value, list | dict):  # An attribute.
        return json.dumps(value, ensure_ascii=False)
    return "" if value is _ABSENT else value if isinstance(value, int | float) else repr(value)


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
