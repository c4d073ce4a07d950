"""Whole kernels as Triton functions."""

import hashlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import torch

from ..ir.contraction import FlexAttention, Matmul, PagedAttention
from ..ir.index import Index, SizeText, Symbol
from ..ir.scalar import Literal
from ..ir.tensor import Buffer, dense_strides
from ..loops.expansion import as_plain_loops
from ..loops.ir import Kernel, Store, flatten
from ..loops.library import Strided, library_call
from ..runtime.gpu.records import Dimension, Function, GpuKernel, Product, View
from .attention import AttentionWriter
from .code import Code, Parameter, Parameters
from .indices import Indices, size_over
from .levels import arrange
from .matmul import MatmulWriter, PackWriter, packed_buffer
from .paging import PagingWriter
from .statements import Statements

_PLACEHOLDER = "KERNEL"


@dataclass(frozen=True)
class TritonSource:
    name: str  # Made from the text, so equal kernels are built once.
    text: str
    parameters: Sequence[Parameter]
    kernel: GpuKernel


def emit_kernel(kernel: Kernel, private: Container[Buffer]) -> TritonSource:
    return _Emitter(kernel, private).emit()


class _Emitter:
    """A matrix product has several functions. But for memory that only they see, they take the same arguments."""

    def __init__(self, kernel: Kernel, private: Container[Buffer]) -> None:
        self.kernel, self.private, self.parameters = kernel, private, Parameters()
        self.used: set[str] = set()
        self.scratch: list[Buffer] = []

    def emit(self) -> TritonSource:
        problem = self.kernel.routine and self.kernel.routine.contraction
        if isinstance(problem, Matmul):
            return self.product(problem)
        if isinstance(problem, FlexAttention | PagedAttention):
            kind = AttentionWriter if isinstance(problem, FlexAttention) else PagingWriter
            writer = kind(self.kernel, self.parameters, self.private)
            draft = self.draft(writer.write(), problem.routine)
            draft = replace(draft, batches=self.size(writer.batches), shapes=writer.shapes)
        else:
            draft = self.draft(self.plain_loops(), self.kernel.routine_name or "loops")
        function = self.complete(draft)
        return TritonSource(function.name, function.source, self.arguments, function)

    def product(self, problem: Matmul) -> TritonSource:
        call, shape = library_call(self.kernel), (problem.batches, problem.rows, problem.columns)
        self.used.update(self.parameters.name(view.buffer) for view in (*call.operands, call.result) if view)
        unfinished = None if call.result else Buffer(shape, problem.dtype, strides=dense_strides(shape))
        has_kernel = problem.dtype != torch.float64
        packed = packed_buffer(self.kernel) if has_kernel else None
        self.scratch = list(filter(None, (unfinished, packed)))
        finish = pack = fused = None
        if unfinished:
            finish = self.draft(self.plain_loops(unfinished), "finish")
        if packed:
            pack = self.draft(PackWriter(self.kernel, self.parameters, packed).write(), "pack")
        if has_kernel:
            writer = MatmulWriter(self.kernel, self.parameters, self.private, packed)
            fused = replace(self.draft(writer.write(), problem.routine), batches=self.size(problem.batches))
            fused = replace(fused, is_split=problem.dtype == torch.float32, takes_single_rows=packed is None)
        product = Product(
            routine=call.routine,
            operands=list(map(self.view, call.operands)),
            settings=[list(map(self.size, each)) for each in call.settings],
            result=self.view(call.result) if call.result else None,
            packed=self.size(packed.elements if packed else 0),
            # Only now are all the arguments known.
            pointers=[each.dtype for each in self.buffers],
            finish=finish and self.complete(finish, unfinished),
            pack=pack and self.complete(pack, packed),
            fused=fused and self.complete(fused, packed),
        )
        functions = filter(None, (product.finish, product.pack, product.fused))
        text = "\n\n".join([_library_text(product), *(each.source for each in functions)])
        return TritonSource(_named(problem.routine, repr(product)), text, self.arguments, product)

    def plain_loops(self, product: Buffer | None = None) -> Statements:
        items, blocks = arrange(as_plain_loops(self.kernel, product))
        statements = Statements(Indices(Code(), self.parameters, blocks), self.private)
        statements.write(items)
        return statements

    def view(self, view: Strided) -> View:
        shape, strides = (list(map(self.size, sizes)) for sizes in (view.shape, view.strides))
        return View(self.buffers.index(view.buffer), self.size(view.start), shape, strides)

    def size(self, size: Index) -> SizeText:
        return size_over(size, self.parameters)

    @property
    def buffers(self) -> list[Buffer]:
        named = (each for each, name in self.parameters.names.items() if name in self.used)
        return [each for each in named if isinstance(each, Buffer) and each not in self.scratch]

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

    def complete(self, draft: Function, scratch: Buffer | None = None) -> Function:
        arguments = [*filter(None, [scratch]), *self.arguments]
        settings = [*(f"B{number}" for number in range(len(draft.dimensions))), "INDEX"]
        settings += ["PRECISION"] * bool(draft.shapes)
        names = [*map(self.parameters.name, arguments), *(f"{setting}: tl.constexpr" for setting in settings)]
        function = replace(
            draft,
            source=f"def {_PLACEHOLDER}({', '.join(names)}):\n    begin_kernel()\n{draft.source}\n",
            pointers=[each.dtype for each in arguments if isinstance(each, Buffer)],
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
    def text(view: View) -> str:
        return f"view({view.pointer}, {view.shape}, {view.strides}, {view.start})"

    arguments = [*map(text, product.operands), *(["None", *map(str, product.settings)] if product.settings else ())]
    arguments += [f"out={text(product.result)}"] if product.result else []
    return f"# By {'cuDNN' if product.settings else 'cuBLAS'}: torch.{product.routine}({', '.join(arguments)})\n"
