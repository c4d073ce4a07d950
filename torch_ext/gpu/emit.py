"""Whole kernels as Triton functions."""

import hashlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import torch

from ..ir.contraction import FlexAttention, Matmul
from ..ir.index import Index, SizeText, Symbol
from ..ir.scalar import Literal
from ..ir.tensor import Buffer, dense_strides
from ..loops.expansion import as_plain_loops
from ..loops.ir import Kernel, Store, flatten
from ..loops.library import Strided, library_form, strided
from ..runtime.gpu.records import Dimension, Function, GpuKernel, Matrices, Product
from ..targets import Target
from .attention import AttentionWriter, shapes_for
from .code import Code, Parameter, Parameters
from .indices import Indices, size_over
from .levels import arrange
from .matmul import write_matmul
from .statements import Statements

_PLACEHOLDER = "KERNEL"


@dataclass(frozen=True)
class TritonSource:
    name: str  # Made from the text, so equal kernels are built once.
    text: str
    parameters: Sequence[Parameter]
    kernel: GpuKernel


def emit_kernel(kernel: Kernel, private: Container[Buffer], target: Target) -> TritonSource:
    return _Emitter(kernel, private).emit(target)


class _Emitter:
    """A matrix product may have two functions. They take the same arguments."""

    def __init__(self, kernel: Kernel, private: Container[Buffer]) -> None:
        self.kernel, self.private, self.parameters = kernel, private, Parameters()
        self.used: set[str] = set()

    def emit(self, target: Target) -> TritonSource:
        routine = self.kernel.routine
        if routine and isinstance(problem := routine.contraction, FlexAttention):
            draft = self.draft(AttentionWriter(self.kernel, self.parameters, self.private).write(), "attention")
            function = self.complete(replace(draft, batches=self.size(problem.batches), shapes=shapes_for(problem)))
            return TritonSource(function.name, function.source, self.arguments, function)
        if routine is None or not isinstance(routine.contraction, Matmul):
            function = self.complete(self.draft(self.plain_loops(), self.kernel.routine_name or "loops"))
            return TritonSource(function.name, function.source, self.arguments, function)

        views = self.library_views()
        self.used.update(self.parameters.name(view.buffer) for view in views if view)
        drafts = [self.draft(self.plain_loops(), "finish") if routine.staging else None, None]
        if target.fuses_products and routine.contraction.dtype != torch.float64:
            tiled = self.draft(write_matmul(self.kernel, self.parameters, self.private), "matmul")
            drafts[1] = replace(tiled, batches=self.size(routine.contraction.batches))
        batches, rows, columns = routine.contraction.batches, routine.contraction.rows, routine.contraction.columns
        depth = routine.contraction.depth
        shapes = (batches, rows, depth), (batches, depth, columns), (batches, rows, columns), (columns,)
        left, right, result, bias = (view and self.matrices(view, shape) for view, shape in zip(views, shapes))
        assert left and right and result
        finish, fused = (draft and self.complete(draft) for draft in drafts)
        product = Product([each.dtype for each in self.buffers], left, right, result, bias, finish, fused)
        name = _named("matmul", repr(product))
        texts = [_library_text(product), *(each.source for each in (product.finish, product.fused) if each)]
        return TritonSource(name, "\n\n".join(texts), self.arguments, product)

    def plain_loops(self) -> Statements:
        items, blocks = arrange(as_plain_loops(self.kernel))
        statements = Statements(Indices(Code(), self.parameters, blocks), self.private)
        statements.write(items)
        return statements

    def library_views(self) -> list[Strided | None]:
        """The left and right operands, the result and the bias."""
        routine = self.kernel.routine
        assert routine is not None
        views: list[Strided | None] = []
        for operand in routine.operands.values():
            batches = strided(operand.buffer, operand.start, (operand.batch,))
            assert batches is not None
            views.append(batches._replace(strides=(*batches.strides, *operand.strides)))
        if routine.staging and routine.staging.strides:
            return [*views, Strided(routine.staging, 0, routine.staging.strides), None]
        return [*views, *(library_form(self.kernel) or ())]

    def matrices(self, view: Strided, shape: Sequence[Index]) -> Matrices:
        # cuBLAS looks at the strides of dimensions of size 1, too.
        steps = zip(shape, view.strides[-len(shape) :], dense_strides(shape))
        strides = [dense if size == 1 else stride for size, stride, dense in steps]
        kept = slice(len(shape) == 3 and shape[0] == 1, None)
        shape_texts, stride_texts = (list(map(self.size, sizes[kept])) for sizes in (shape, strides))
        return Matrices(self.buffers.index(view.buffer), self.size(view.start), shape_texts, stride_texts)

    def size(self, size: Index) -> SizeText:
        return size_over(size, self.parameters)

    @property
    def buffers(self) -> list[Buffer]:
        return [each for each, name in self.parameters.names.items() if isinstance(each, Buffer) and name in self.used]

    @property
    def arguments(self) -> list[Parameter]:
        others = (each for kind in (Symbol, Literal) for each in self.parameters.names if isinstance(each, kind))
        return [*self.buffers, *others]

    def draft(self, statements: Statements, kind: str) -> Function:
        """It lacks its arguments, which are not all known yet."""
        statements.drop_unread_stores()
        lines, used = statements.code.finish()
        self.used |= used
        blocks = statements.indices.blocks
        dimensions = [
            Dimension(b.kind, self.size(b.typical), blocks.index(b.parent) if b.parent else None, b.is_contiguous)
            for b in blocks
        ]
        return Function(kind, "\n".join(lines), [], [], 0, dimensions, statements.indices.reach, self.is_repeatable)

    def complete(self, draft: Function) -> Function:
        arguments = self.arguments
        settings = [*(f"B{number}" for number in range(len(draft.dimensions))), "INDEX"]
        settings += ["PRECISION"] * (draft.batches is not None)
        names = [*map(self.parameters.name, arguments), *(f"{setting}: tl.constexpr" for setting in settings)]
        function = replace(
            draft,
            source=f"def {_PLACEHOLDER}({', '.join(names)}):\n{draft.source}\n",
            pointers=[each.dtype for each in self.buffers],
            hints=[each.hint for each in arguments if isinstance(each, Symbol)],
            floats=sum(isinstance(each, Literal) for each in arguments),
        )
        name = _named(draft.name, repr(function))
        return replace(function, name=name, source=function.source.replace(_PLACEHOLDER, name))

    @property
    def is_repeatable(self) -> bool:
        kernel = self.kernel
        combines = any(isinstance(each, Store) and each.combine for each in flatten(kernel.body))
        return not (combines or kernel.writes_input or kernel.overwrites)


def _named(kind: str, identity: str) -> str:
    return f"{kind}_{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


def _library_text(product: Product) -> str:
    def view(matrices: Matrices) -> str:
        return f"view({matrices.pointer}, {matrices.shape}, {matrices.strides}, {matrices.start})"

    operands = ", ".join(view(each) for each in (product.bias, product.left, product.right) if each)
    return f"# By cuBLAS: torch.{product.routine}({operands}, out={view(product.result)})\n"
