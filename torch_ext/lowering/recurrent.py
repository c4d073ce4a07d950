"""The steps of a recurrent layer."""

from ..graph.primitives import kiln
from ..ir.contraction import Lstm
from ..ir.tensor import Tensor
from ..targets import Target
from .contractions import leave_to_library, operands_of, result_of
from .registry import Table
from .views import reshape

lowers = Table()


@lowers(kiln.lstm)
def lstm(gates: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor, reverse: bool, on: Target) -> Tensor:
    leave_to_library(on, "cuDNN")
    matrices = {"weight": weight, "hidden": hidden, "cell": cell}
    operands = operands_of(gates=gates, **{name: reshape(each, (1, *each.shape)) for name, each in matrices.items()})
    steps = gates.shape[0]
    return result_of(Lstm(steps + 1, hidden.shape[0], hidden.shape[1], operands, steps, reverse)).read()
