"""Applies one operator to tensors in index form: by its lowering, or else by those of its expansion."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx.node import map_aggregate

from ..graph.nodes import leaves_in
from ..ir.scalar import Scalar
from ..ir.tensor import Tensor
from ..sparsity.operators import kiln
from ..targets import Target
from ..torch_compat import FakeTensorMode, OpOverload
from .building import converted, elementwise, filled, store
from .decompositions import FUSED
from .expansion import NOT_GENERATED, expand
from .registry import Result, Unsupported, aten
from .sizes import Sizes
from .table import LOWERINGS

EMPTY = "it involves an empty tensor"

# These get None for a result that nothing uses, so that they can skip it.
_SKIPS_UNUSED = (
    aten.max_pool2d_with_indices,
    aten.max_pool3d_with_indices,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
    aten._embedding_bag,
    aten._embedding_bag_forward_only,
)
# These are right for an empty operand too. Batch norm in evaluation mode hands its backward two that are not read.
_TAKES_EMPTY = frozenset(
    {
        *(aten.cat, aten.sum, aten.prod, aten.mean, aten.any, aten.all, aten.dot, aten.native_batch_norm_backward),
        *(aten.var, aten.std, aten.var_mean, aten.std_mean, aten.linalg_vector_norm, aten.vdot),
        *(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty, aten.new_empty_strided),
        *(kiln.densify, kiln.by_columns),  # A pattern has empty parts.
    }
)
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)


class Evaluator:
    def __init__(self, sizes: Sizes, mode: FakeTensorMode, target: Target) -> None:
        self.sizes, self.mode, self.target = sizes, mode, target

    def evaluate(
        self, operator: OpOverload, operands: Any, fakes: Any, value: Any, used: Collection[int] | None = None
    ) -> Any:
        """`operands` and `fakes` are (args, kwargs) in two forms. `value` is the fake result, or a list of them."""
        if not isinstance(value, tuple | list):
            out: Any = self.sizes.describe(value)
            parts = [out]
        else:
            skipped = used is not None and operator.overloadpacket in _SKIPS_UNUSED
            wanted = [None if skipped and i and i not in (used or ()) else part for i, part in enumerate(value)]
            parts = out = [None if part is None else self.sizes.describe(part) for part in wanted]
        if all(part is None or 0 in part.shape for part in parts) and operator.namespace == "aten":
            nothing = [part and filled(part.shape, 0, part.dtype) for part in parts]
            return nothing if parts is out else nothing[0]
        args, kwargs = operands
        if operator in _PRODUCTS and 0 in args[-1].shape:
            return _without_terms(args, kwargs, out)
        if operator not in LOWERINGS:
            return self.evaluate_expansion(operator, operands, fakes, out)
        if operator.overloadpacket not in _TAKES_EMPTY and any(0 in each.shape for each in _tensors_in(operands)):
            raise Unsupported(EMPTY)
        return LOWERINGS[operator](operator, args, kwargs, out, self.target)

    def evaluate_expansion(self, operator: OpOverload, operands: Any, fakes: Any, out: Any) -> Any:
        known: dict[int, Any] = {}
        for fake, operand in zip(leaves_in(fakes), leaves_in(operands), strict=True):
            if isinstance(fake, torch.Tensor):
                known[id(fake)] = operand

        def operand_for(fake: Any) -> Any:
            if isinstance(fake, torch.SymInt):
                return self.sizes.index(fake)
            if not isinstance(fake, torch.Tensor | torch.SymFloat | torch.SymBool):
                return fake
            if id(fake) in known:
                return known[id(fake)]
            constant = getattr(fake, "constant", fake)  # Made by torch.tensor().
            if not isinstance(constant, torch.Tensor) or constant.numel() != 1:
                raise Unsupported(NOT_GENERATED)
            return filled(constant.shape, constant.item(), constant.dtype)

        steps, result = expand(operator, fakes[0], fakes[1], self.mode)
        for step in steps:
            arguments = (step.args, step.kwargs)
            lowered = self.evaluate(step.operator, map_aggregate(arguments, operand_for), arguments, step.result)
            for fake, tensor in zip(leaves_in(step.result), leaves_in(lowered)):
                if fake is not None:
                    shape, dtype = self.sizes.describe(fake)
                    tensor = converted(Tensor(shape, tensor.dtype, tensor.at, tensor.whole), dtype)
                    is_free = step.operator.is_view or tensor.whole or 0 in shape or operator in FUSED
                    known[id(fake)] = tensor if is_free else store(tensor)
        results = [operand_for(fake) for fake in leaves_in(result)]
        for tensor, wanted in zip(results, [out] if isinstance(out, Result) else out):
            if wanted and not (isinstance(tensor, Tensor) and tensor.shape == wanted.shape):
                raise Unsupported(NOT_GENERATED)
        return results[0] if isinstance(out, Result) else results


def _without_terms(args: Any, kwargs: Any, out: Result) -> Tensor:
    """A product of matrices with no depth: zeros, or the scaled bias."""
    beta = kwargs.get("beta", 1) if len(args) == 3 else 0
    if beta == 0:
        return filled(out.shape, 0, out.dtype)
    return elementwise(Scalar.__mul__, converted(args[0], out.dtype), filled(out.shape, beta, out.dtype))


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_in(tree) if isinstance(leaf, Tensor)]
