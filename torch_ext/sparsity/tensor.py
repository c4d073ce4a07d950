"""The tensor that `sparse` returns. To autograd and Dynamo it is an ordinary matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from ..torch_compat import OpOverload, schema_of
from .entries import Entries
from .pattern import BY_ENTRY, Pattern
from .rules import apply_rule


class SparseMatrix(Entries):
    """Operators without a rule get its dense form, which the compiler may still do away with."""

    def to_dense(self, dtype: torch.dtype | None = None, *, masked_grad: bool | None = None) -> Tensor:
        return torch.cat([self]).to(dtype or self.dtype)  # Any operator without a rule, so that gradients flow.

    def to_sparse_coo(self) -> Tensor:
        indices = torch.stack(self.coordinates)
        return torch.sparse_coo_tensor(indices, self.stored, self.shape, check_invariants=False).coalesce()

    def to_sparse_csr(self, dense_dim: int | None = None) -> Tensor:
        return self.to_sparse_coo().to_sparse_csr()

    def __setitem__(self, index: Any, value: Any) -> None:
        raise _unwritable("Assigning to elements")  # They would go to a dense copy, and be lost.

    def fill_diagonal_(self, fill_value: Any, wrap: bool = False) -> Tensor:
        raise _unwritable("fill_diagonal_")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"sparse({self.shape[0]} x {self.shape[1]}, {self.stored.shape[0]} entries of {self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        return ["stored", *Pattern._fields], self.is_transposed

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], is_transposed: bool, shape: Any, strides: Any) -> "SparseMatrix":
        # While tracing, this also tells torch that the sizes are one symbol.
        assert all(inner[name].shape == inner["stored"].shape for name in BY_ENTRY)
        return SparseMatrix(inner["stored"], [inner[name] for name in Pattern._fields], shape, is_transposed)

    @classmethod
    def __torch_dispatch__(cls, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, and for a matrix that was made in it, `matmul` and its like arrive whole.
        if operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            return operator.decompose(*args, **kwargs)
        if operator.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False), torch.no_grad():  # A view must be of the same kind as its base.
                return cls.__torch_dispatch__(operator, types, args, kwargs)
        if (result := apply_rule(operator, args, kwargs)) is not NotImplemented:
            return result
        for position, argument in enumerate(schema_of(operator).arguments):
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            if argument.alias_info and argument.alias_info.is_write and isinstance(given, cls):
                raise _unwritable(str(operator))
        args, kwargs = map_aggregate(
            (args, kwargs), lambda each: each.densified(str(operator)) if isinstance(each, cls) else each
        )
        return operator(*args, **kwargs)


def _unwritable(operation: str) -> NotImplementedError:
    return NotImplementedError(
        f"{operation} would write where a sparse matrix stores nothing. Use the form that is not in place."
    )
