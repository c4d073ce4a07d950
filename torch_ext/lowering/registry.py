"""Tables from ATen operators to the functions that lower them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from ..ir.tensor import Shape
from ..targets import Target
from ..torch_compat import OpOverload, OpOverloadPacket, schema_of

aten = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])

# The node's result already shows these.
_IMPLIED = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "size", "keepdim"})
_RENAMED = {"self": "x", "input": "x", "pred": "condition"}


class Unsupported(Exception):
    """A lowering declines a node, which then runs in ATen. The message is the reason that users see."""


class Result(NamedTuple):
    shape: Shape
    dtype: torch.dtype


@dataclass(frozen=True)
class Lowering:
    """A function that takes the operator's arguments by name, with `x` for `self` or `input`.

    It may also ask for `out`, the result's shape and type, and for `on`, the target.
    """

    function: Callable[..., Any]
    parameters: frozenset[str]
    takes_rest: bool  # It has `**` to show that its other arguments make no difference.

    def __call__(
        self, operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any, on: Target
    ) -> Any:
        bound = {name: value for name, value in (("out", out), ("on", on)) if name in self.parameters}
        for position, argument in enumerate(schema_of(operator).arguments):
            value = args[position] if position < len(args) else kwargs.get(argument.name, argument.default_value)
            name = _RENAMED.get(argument.name, argument.name)
            if name in self.parameters:
                bound[name] = value
            elif not self.takes_rest and name not in _IMPLIED and value != argument.default_value:
                raise Unsupported(f"its argument `{argument.name}` is not handled")
        return self.function(**bound)


class Table(dict[OpOverload, Lowering]):
    def add(self, operators: Sequence[Any], function: Callable[..., Any], like: Callable[..., Any]) -> None:
        """Registers `function` with the parameters of `like`. A packet stands for its only, default overload."""
        names = frozenset(inspect.signature(like).parameters) | frozenset(inspect.signature(function).parameters)
        takes_rest = inspect.getfullargspec(like).varkw is not None
        for operator in operators:
            overload = operator.default if isinstance(operator, OpOverloadPacket) else operator
            self[overload] = Lowering(function, names, takes_rest)

    def __call__(self, *operators: Any) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.add(operators, function, like=function)
            return function

        return register
