"""The kinds of parameter. Each maps its values to and from the unit interval, where policies search."""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Self

MAX_VALUES = 10_000


def key_of(value: Any) -> str:
    """Tells 1 from True, and survives storage."""
    return json.dumps(value, sort_keys=True)


def frozen(value: Any) -> Any:
    """JSON has no tuples."""
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def _plain(value: Any) -> Any:
    """JSON has none of NumPy's numbers or arrays either."""
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def _listed(given: Any) -> tuple[Any, ...]:
    """A list, a range or an array stands for its values. A tuple is one value."""
    given = _plain(given)
    return frozen([_plain(value) for value in (given if isinstance(given, list | range) else [given])])


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and abs(_plain(value)) <= sys.float_info.max


def _exact(number: float) -> Fraction:
    """As it was written, so that three steps of 0.1 are 0.3."""
    return Fraction(str(number))


@dataclass(frozen=True)
class Parameter:
    conditions: Mapping[str, tuple[Any, ...]] = field(default_factory=dict, kw_only=True, repr=False)

    def when(self, **conditions: Any) -> Self:
        """Tuned only where each named parameter has that value, or one of a list of values."""
        added = {name: _listed(value) for name, value in conditions.items()}
        return replace(self, conditions={**self.conditions, **added})

    def problem(self) -> str | None:
        """What is wrong with the definition. The space reports it, since only the space knows the name."""
        raise NotImplementedError

    @property
    def count(self) -> int | None:
        """How many values there are, or None for a continuum."""
        raise NotImplementedError

    def from_unit(self, position: float) -> Any:
        """A uniform position in [0, 1] gives a value drawn at random."""
        raise NotImplementedError

    def to_unit(self, value: Any) -> float | None:
        """Outside [0, 1] for a number from a wider range of the past; None for a value that has no place at all."""
        raise NotImplementedError

    def admit(self, value: Any) -> Any:
        """The value in the parameter's own type. Raises ValueError if it is not one of its values."""
        raise NotImplementedError


@dataclass(frozen=True)
class Float(Parameter):
    """Any number from `low` to `high`, both included. With `log`, each factor of ten gets the same attention.

    With `step`, only `low` plus a multiple of that.
    """

    low: float
    high: float
    log: bool = False
    step: float | None = None

    def __post_init__(self) -> None:
        for name in "low", "high", "log", "step":
            object.__setattr__(self, name, _plain(getattr(self, name)))

    def problem(self) -> str | None:
        if not (_is_number(self.low) and _is_number(self.high)):
            return f"its bounds must be finite numbers, not {self.low!r} and {self.high!r}"
        if self.low > self.high:
            return f"its low bound {self.low} is above its high bound {self.high}"
        if not _is_number(self.high - self.low):
            return f"the range from {self.low} to {self.high} is wider than a float can hold"
        if self.step is not None and not (_is_number(self.step) and self.step > 0 and not self.log):
            return f"its step must be a number above 0, on a scale that is not log, and is {self.step!r}"
        return f"a log scale needs a low bound above 0, not {self.low}" if self.log and self.low <= 0 else None

    @property
    def count(self) -> int | None:
        if self.step:
            return int((_exact(self.high) - _exact(self.low)) / _exact(self.step)) + 1
        return 1 if self.low == self.high else None

    @property
    def ends(self) -> tuple[float, float]:
        """Of the unit interval, on the scale that is searched."""
        return (math.log(self.low), math.log(self.high)) if self.log else (self.low, self.high)

    def from_unit(self, position: float) -> Any:
        if self.step:
            return float(self._at(position))
        start, end = self.ends
        scaled = start + position * (end - start)
        return float(min(max(math.exp(min(scaled, end)) if self.log else scaled, self.low), self.high))

    def to_unit(self, value: Any) -> float | None:
        if not _is_number(value) or (self.log and value <= 0):
            return None
        if self.step:
            return ((_plain(value) - self.low) / self.step + 0.5) / (self.count or 1)
        start, end = self.ends
        return ((math.log(value) if self.log else value) - start) / (end - start) if end > start else 0.5

    def admit(self, value: Any) -> Any:
        self._check_within(value, float(self.low), float(self.high))  # A large integer bound rounds as values do.
        return float(self._on_a_step(value) if self.step else value)

    def _at(self, position: float) -> Fraction:
        count = self.count or 1
        return _exact(self.low) + min(max(int(position * count), 0), count - 1) * _exact(self.step or 1)

    def _on_a_step(self, value: Any) -> Fraction:
        steps = (_exact(_plain(value)) - _exact(self.low)) / _exact(self.step or 1)
        if abs(steps - round(steps)) > 1e-6:
            raise ValueError(f"{value!r} is not {self.low} plus a multiple of {self.step}")
        return _exact(self.low) + round(steps) * _exact(self.step or 1)

    def _check_within(self, value: Any, low: float, high: float) -> None:
        if not (_is_number(value) and low <= type(low)(value) <= high):
            raise ValueError(f"{value!r} is not a number from {self.low} to {self.high}")


@dataclass(frozen=True)
class Int(Float):
    """Any integer from `low` to `high`, both included."""

    def problem(self) -> str | None:
        if not (isinstance(self.low, Integral) and isinstance(self.high, Integral)):
            return f"its bounds must be integers, not {self.low!r} and {self.high!r}"
        if not isinstance(self.step, Integral | None):
            return f"its step must be an integer, not {self.step!r}"
        return super().problem()

    @property
    def count(self) -> int:
        return int((self.high - self.low) // (self.step or 1)) + 1

    @property
    def ends(self) -> tuple[float, float]:
        low, high = self.low - 0.5, self.high + 0.5  # The bounds are then as likely as their neighbours.
        return (math.log(low), math.log(high)) if self.log else (low, high)

    def from_unit(self, position: float) -> int:
        if self.step:
            return int(self._at(position))
        # Floats skip integers beyond 2**53, so the offset from the bound is found first.
        whole = round(super().from_unit(position)) if self.log else self.low + int(position * self.count)
        return int(min(max(whole, self.low), self.high))

    def to_unit(self, value: Any) -> float | None:
        if self.log or self.step or not _is_number(value):
            return super().to_unit(value)
        return (_plain(value) - self.low + 0.5) / self.count

    def admit(self, value: Any) -> int:
        self._check_within(value, self.low, self.high)
        if value % 1:
            raise ValueError(f"{value!r} is not an integer")
        return int(self._on_a_step(value) if self.step else value)


@dataclass(frozen=True, init=False)
class Choice(Parameter):
    """One of some values that have no order: strings, numbers, booleans, None, or tuples of those."""

    values: tuple[Any, ...]

    def __init__(self, *given: Any, values: Sequence[Any] = (), conditions: Mapping[str, Any] | None = None) -> None:
        object.__setattr__(self, "values", _listed(given[0] if len(given) == 1 else [*given, *values]))
        object.__setattr__(self, "conditions", conditions or {})

    def problem(self) -> str | None:
        if not 0 < len(self.values) <= MAX_VALUES:
            return f"it needs from 1 to {MAX_VALUES:,} values, not {len(self.values):,}"
        if odd := [value for value in self.values if not _is_storable(value)]:
            return f"{odd[0]!r} cannot be stored in a study; choose among names, and look the object up by its name"
        return "it lists a value twice" if len(set(map(key_of, self.values))) < len(self.values) else None

    @property
    def count(self) -> int:
        return len(self.values)

    def index(self, value: Any) -> int | None:
        equal = [i for i, own in enumerate(self.values) if own == frozen(value)]
        return next((i for i in equal if type(self.values[i]) is type(value)), equal[0] if equal else None)

    def from_unit(self, position: float) -> Any:
        return self.values[min(int(position * self.count), self.count - 1)]

    def to_unit(self, value: Any) -> float | None:
        return None if (index := self.index(value)) is None else (index + 0.5) / self.count

    def admit(self, value: Any) -> Any:
        if (index := self.index(value)) is None:
            raise ValueError(f"{value!r} is not one of {', '.join(map(repr, self.values))}")
        return self.values[index]


@dataclass(frozen=True, init=False)
class Discrete(Choice):
    """One of some numbers. Neighbours in size are taken to behave alike."""

    def __init__(self, *given: Any, values: Sequence[Any] = (), conditions: Mapping[str, Any] | None = None) -> None:
        super().__init__(*given, values=values, conditions=conditions)
        if all(map(_is_number, self.values)):
            object.__setattr__(self, "values", tuple(sorted(self.values)))

    def problem(self) -> str | None:
        odd = [value for value in self.values if not _is_number(value)]
        return f"{odd[0]!r} is not a finite number; Choice takes other values" if odd else super().problem()


def is_ordered(parameter: Parameter) -> bool:
    return type(parameter) is not Choice


def _is_storable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_storable, value))
    return value is None or isinstance(value, str | bool) or _is_number(value)
