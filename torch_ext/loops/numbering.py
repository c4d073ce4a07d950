"""Writes statements so that each value is computed once, in the outermost loop that can know it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ..ir.dtypes import computed_as
from ..ir.index import Axis, Index, axes_of
from ..ir.rewriting import Rewriter
from ..ir.scalar import Constant, Load, Scalar, cast
from ..ir.tensor import Buffer
from .ir import Accumulator, Let, Loop, Span, Statement, Store, Update


@dataclass
class _Scope:
    body: list[Statement]
    values: dict[object, Scalar] = field(default_factory=dict)
    stored: dict[tuple[Buffer, Index], Scalar] = field(default_factory=dict)


class Writer:
    def __init__(self) -> None:
        self.body: list[Statement] = []
        self._scopes = [_Scope(self.body)]
        self._axes: list[Axis] = []
        self._depth: dict[Scalar | Axis, int] = {}

    @contextmanager
    def loops(self, axes: Sequence[Axis], span: Span, accumulators: Sequence[Accumulator] = ()) -> Iterator[None]:
        if not axes:
            yield
            return
        loop = Loop(axes[0], span=span, accumulators=list(accumulators))
        self._scopes.append(_Scope(loop.body))
        self._axes.append(loop.axis)
        self._depth[loop.axis] = len(self._axes)
        with self.loops(axes[1:], span):
            yield
        self._scopes.pop()
        self._axes.pop()
        # Only now does the loop take its place, after whatever was hoisted out of it.
        self._scopes[-1].body.append(loop)

    def accumulator(self, combine: str, dtype: torch.dtype) -> Accumulator:
        return Accumulator(combine, dtype, self._axes)

    def rewriter(self, axes: Mapping[Axis, Index]) -> Rewriter:
        """Writes the statements for whatever it rewrites."""
        return Rewriter(axes, self.number)

    def value(self, node: Scalar) -> Scalar:
        """Writes the statements for an expression over the loops that are open."""
        return self.rewriter({}).scalar(node)

    def update(self, accumulator: Accumulator, value: Scalar) -> None:
        self._scopes[-1].body.append(Update(accumulator, value))

    def expose(self, accumulator: Accumulator) -> None:
        """Lets the statements that follow use it."""
        self._depth[accumulator] = len(self._axes)

    def store(self, store: Store) -> None:
        if isinstance(store.value, Accumulator):
            self.expose(store.value)
            if store.value.dtype != (dtype := computed_as(store.buffer.dtype)):
                store.value = self.number(cast(store.value, dtype))
        self._scopes[-1].body.append(store)
        if not store.may_collide:
            self._scopes[-1].stored[store.buffer, store.offset] = store.value

    def number(self, node: Scalar) -> Scalar:
        """The value that stands for a node whose inputs have been written."""
        if isinstance(node, Accumulator):
            return node
        if isinstance(node, Load):
            for scope in self._scopes:
                if (forwarded := scope.stored.get((node.buffer, node.offset))) is not None:
                    return forwarded
        needs: list[Scalar | Axis] = [*node.inputs, *(axis for index in node.indices for axis in axes_of(index))]
        depth = max(map(self._depth.__getitem__, needs), default=0)
        scope = self._scopes[depth]
        key = (type(node), node.dtype, node.attributes, node.operands, node.indices)
        if key not in scope.values:
            scope.values[key], self._depth[node] = node, depth
            if not isinstance(node, Constant):
                scope.body.append(Let(node))
        return scope.values[key]
