"""What is known of the symbolic sizes in the frame that Dynamo is compiling."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..torch_compat import FakeTensorMode, hint_of, shape_env_of_frame


class Shapes:
    def __init__(self, inputs: Sequence[Any]) -> None:
        self._environment = shape_env_of_frame()
        self._inputs = [each for each in inputs if isinstance(each, torch.SymInt)]
        self.symbols = {str(each): each for each in self._inputs}

    def facts(self) -> list[str]:
        """All that a compiler may rely on, and each symbol's order of magnitude, by which it weighs costs."""
        if not (environment := self._environment):
            return []
        asserts = (each for some in environment.deferred_runtime_asserts.values() for each in some)
        hints = [hint_of(each) for each in self._inputs]
        return [
            *sorted(f"{symbol} in {values}" for symbol, values in environment.var_to_range.items()),
            *(str(each.expr) for each in (*environment.guards, *asserts)),
            *(str(hint.bit_length()) for hint in hints if isinstance(hint, int)),
        ]

    def are_all_inputs(self) -> bool:
        """Whether no symbol is a float or depends on data, so that `guards` leaves nothing out."""
        symbols = self._environment.var_to_range if self._environment else ()
        return all(symbol.name.startswith("s") for symbol in symbols)

    def guards(self) -> str | None:
        if not self._inputs:
            return None
        guards = self._environment.get_pruned_guards(self._inputs)
        return self._environment.produce_guards_expression(self._inputs, guards=guards)

    def adopt(self, guards: str | None) -> bool:
        """Whether they hold for this call. If so, Dynamo checks them for every later one."""
        if guards is None:
            return True
        holds = functools.partial(self._environment.evaluate_guards_expression, guards)
        return bool(holds([*map(hint_of, self._inputs)]) and holds(self._inputs))

    def fake_mode(self) -> FakeTensorMode:
        return FakeTensorMode(shape_env=self._environment or None, allow_non_fake_inputs=True, static_shapes=True)
