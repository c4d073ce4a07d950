"""A search space: named parameters, some of which count only for certain values of others."""

import dataclasses
import graphlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from .parameters import Choice, Discrete, Float, Int, Parameter, frozen, is_ordered

Params: TypeAlias = dict[str, Any]
MAX_PARAMETERS = 1000
_KINDS = {kind.__name__: kind for kind in (Float, Int, Discrete, Choice)}


class Space(Mapping[str, Parameter]):
    """Checked when made. It lists a parameter after those that its conditions name."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        if not 0 < len(parameters) <= MAX_PARAMETERS:
            raise ValueError(f"A space needs from 1 to {MAX_PARAMETERS:,} parameters, not {len(parameters):,}.")
        for name, parameter in parameters.items():
            if not isinstance(parameter, Parameter):
                raise TypeError(
                    f"Parameter {name!r} must be a Float, Int, Discrete or Choice, not {parameter!r}. "
                    "An argument that is not tuned goes in optimize(fixed={...})."
                )
            if problem := parameter.problem():
                raise ValueError(f"Parameter {name!r}: {problem}.")
        for name, parameter in parameters.items():
            _check_conditions(name, parameter, parameters)
        try:
            graphlib.TopologicalSorter({name: each.conditions for name, each in parameters.items()}).prepare()
        except graphlib.CycleError as error:
            raise ValueError(f"Parameters {' and '.join(map(repr, error.args[1][1:]))} depend on each other.") from None
        self._parameters: dict[str, Parameter] = {}
        for name in parameters:
            self._add(name, parameters)

    def _add(self, name: str, parameters: Mapping[str, Parameter]) -> None:
        for parent in parameters[name].conditions:
            if parent not in self._parameters:
                self._add(parent, parameters)
        self._parameters[name] = parameters[name]

    def __getitem__(self, name: str) -> Parameter:
        return self._parameters[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    def __repr__(self) -> str:
        return f"Space({self._parameters})"

    def is_active(self, name: str, params: Mapping[str, Any]) -> bool:
        return all(parent in params and params[parent] in values for parent, values in self[name].conditions.items())

    def from_unit(self, positions: Sequence[float]) -> Params:
        """From a position in [0, 1] for each parameter, in order, to the values of those that are active."""
        params: Params = {}
        for (name, parameter), position in zip(self.items(), positions, strict=True):
            if self.is_active(name, params):
                params[name] = parameter.from_unit(position)
        return params

    def to_unit(self, params: Mapping[str, Any]) -> list[float | None]:
        """None for a parameter that is absent, or whose value has no place in this space."""
        return [parameter.to_unit(params[name]) if name in params else None for name, parameter in self.items()]

    def admit(self, params: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Params:
        """Checks values that come from a user or a policy, and drops those of inactive parameters."""
        if unknown := [name for name in params if name not in self]:
            raise ValueError(f"There is no parameter {unknown[0]!r}. The space has {', '.join(map(repr, self))}.")
        given = {**(defaults or {}), **params}
        admitted: Params = {}
        for name, parameter in self.items():
            if self.is_active(name, admitted):
                if name not in given:
                    raise ValueError(f"Parameter {name!r} has no value.")
                try:
                    admitted[name] = parameter.admit(given[name])
                except ValueError as error:
                    raise ValueError(f"Parameter {name!r}: {error}.") from None
        return admitted

    def enabling(self, given: Mapping[str, Any], others: Mapping[str, Any]) -> Params:
        """`others`, changed where the given parameters would otherwise be inactive."""
        params, needed = dict(others), set(given)
        for name in reversed(self._parameters):
            for parent, values in self[name].conditions.items() if name in needed else ():
                needed.add(parent)
                if params[parent] not in values:
                    params[parent] = values[0]
        return params

    def check_follows(self, earlier: "Space") -> None:
        """Ranges, choices and whole parameters may come and go. What a name stands for may not change."""
        for name in self.keys() & earlier.keys():
            if is_ordered(self[name]) != is_ordered(earlier[name]):
                raise ValueError(
                    f"Parameter {name!r} was {earlier[name]!r} and cannot become {self[name]!r}. Use a new study name."
                )

    def to_json(self) -> dict[str, Any]:
        def fields(parameter: Parameter) -> dict[str, Any]:
            return {key: value for key, value in dataclasses.asdict(parameter).items() if value is not None}

        return {name: {"kind": type(each).__name__, **fields(each)} for name, each in self.items()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Space":
        def parameter(kind: str, conditions: Mapping[str, Any], **fields: Any) -> Parameter:
            return _KINDS[kind](**fields, conditions={parent: frozen(values) for parent, values in conditions.items()})

        return cls({name: parameter(**fields) for name, fields in stored.items()})


def _check_conditions(name: str, parameter: Parameter, parameters: Mapping[str, Parameter]) -> None:
    for parent, values in parameter.conditions.items():
        if parent not in parameters:
            raise ValueError(f"Parameter {name!r} depends on {parent!r}, which is not in the space.")
        if parameters[parent].count is None or not values:
            raise ValueError(
                f"Parameter {name!r} must depend on some values of an Int, Discrete or Choice: {parent!r}."
            )
        for value in values:
            try:
                parameters[parent].admit(value)
            except ValueError as error:
                hint = " Several values go in a list, not a tuple." if isinstance(value, tuple) else ""
                raise ValueError(
                    f"Parameter {name!r} depends on a value that {parent!r} never has: {error}.{hint}"
                ) from None
