"""The check that runs between passes: the graph is well formed, and a caller sees what it saw before."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .nodes import base_of, first_input, is_pure, leaves_in, written_nodes
from .values import (
    all_equal,
    fake_mode_of,
    identical_layout,
    infer,
    infer_static_view,
    is_plain,
    is_strided,
    same_elements,
    same_strides,
    same_type,
    value_of,
)
from .views import SIMPLE_VIEWS


class VerificationError(RuntimeError):
    """A pass broke the graph. This is a fault of the compiler, never of the program."""


class _Violation(Exception):
    pass


class Verifier:
    """Remembers the promises of a graph as it stands, and checks later states of it against them."""

    def __init__(self, module: GraphModule) -> None:
        self._graph = graph = module.graph
        self._inputs = graph.find_nodes(op="placeholder")
        self._without_value = {node for node in graph.nodes if "val" not in node.meta}
        self._effects = self._find_effects()
        self._written = written_nodes(self._effects)
        self._results = [x.meta.get("val") if isinstance(x, Node) else x for x in self._outputs()]
        self._aliasing = self._find_aliasing()
        self._views = {node: _view_facts(node) for node in graph.nodes if self._is_checkable_view(node)}

    def check(self, after: str) -> None:
        """Raise a `VerificationError` that blames the pass named `after` if a promise is broken."""
        try:
            self._check_structure()
            self._check_effects()
            self._check_outputs()
            self._check_views()
        except _Violation as violation:
            raise VerificationError(
                f"The graph pass {after!r} left a broken graph: {violation}. This is a bug in torchkiln; "
                f'options={{"disable": ["{after}"]}} works around it.'
            ) from violation.__cause__

    def _check_structure(self) -> None:
        try:
            self._graph.lint()
        except RuntimeError as error:
            raise _Violation(str(error).splitlines()[0]) from error
        if self._graph.find_nodes(op="placeholder") != self._inputs:
            raise _Violation("the inputs changed")
        for node in self._graph.nodes:
            if "val" not in node.meta and node not in self._without_value:
                raise _Violation(f"{node.name} has no value in its meta")

    def _check_effects(self) -> None:
        effects = self._find_effects()
        if written := written_nodes(effects) - self._written:
            raise _Violation(f"{written.pop().name} is written to")
        remaining = set(effects)
        # Only a store may go, when it is dead.
        expected = [x for x in self._effects if x in remaining or x.target is not torch.ops.aten.copy_.default]
        if effects != expected:
            raise _Violation("writes, checks, random draws or opaque calls were added, dropped or reordered")

    def _check_outputs(self) -> None:
        outputs = self._outputs()
        if len(outputs) != len(self._results):
            raise _Violation(f"there are {len(outputs)} outputs instead of {len(self._results)}")
        for index, (output, before) in enumerate(zip(outputs, self._results)):
            after = output.meta.get("val") if isinstance(output, Node) else output
            if after is not before and not _same_result(before, after):
                raise _Violation(f"output {index} changed from {_describe(before)} to {_describe(after)}")
        for index, (now, then) in enumerate(zip(self._find_aliasing(), self._aliasing)):
            if now != then:
                raise _Violation(f"output {index} changed its aliasing from {then} to {now}")

    def _check_views(self) -> None:
        for node in self._graph.nodes:
            if node.target in SIMPLE_VIEWS and not self._is_unchanged(node) and self._is_checkable_view(node):
                self._check_view(node)
                self._views[node] = _view_facts(node)

    def _check_view(self, node: Node) -> None:
        source, value = value_of(first_input(node)), value_of(node)
        try:
            actual = infer_static_view(node)
            actual = infer(node, fake_mode_of(self._graph)) if actual is None else actual
        except (RuntimeError, ValueError, IndexError) as error:
            raise _Violation(f"{node.name} is not a valid view of {_describe(source)}") from error
        if actual.dtype != value.dtype or not all_equal(actual.shape, value.shape) or not same_strides(actual, value):
            raise _Violation(f"{node.name} is {_describe(actual)} but its meta says {_describe(value)}")

    def _is_unchanged(self, node: Node) -> bool:
        if node not in self._views:
            return False
        (source, value, args), (old_source, old_value, old_args) = _view_facts(node), self._views[node]
        if value is not old_value or args != old_args:
            return False
        return source is old_source or (same_type(source, old_source) and identical_layout(source, old_source))

    @staticmethod
    def _is_checkable_view(node: Node) -> bool:
        return node.target in SIMPLE_VIEWS and is_plain(node) and is_plain(first_input(node))

    def _outputs(self) -> list[Any]:
        return leaves_in(self._graph.output_node().args)

    def _find_effects(self) -> list[Node]:
        return [node for node in self._graph.nodes if node.op == "call_function" and not is_pure(node)]

    def _find_aliasing(self) -> list[str]:
        """For each output, in words: whose memory it shows, and whether it is that very tensor."""
        owners: dict[object, str] = {}
        tensors: dict[object, str] = {}
        pattern = []
        for index, output in enumerate(self._outputs()):
            if not isinstance(output, Node) or not isinstance(output.meta.get("val"), torch.Tensor):
                pattern.append("no tensor")
                continue
            base = base_of(output)
            owner = f"output {index}" if base.op == "call_function" else str(base.target)
            itself = f"output {index}" if output.op == "call_function" else str(output.target)
            owner, itself = owners.setdefault(_identity(base), owner), tensors.setdefault(_identity(output), itself)
            pattern.append(f"{itself} in the memory of {owner}")
        return pattern


def _identity(node: Node) -> object:
    """Two `getitem` nodes that pick the same result give the same tensor."""
    return node.args if node.target is operator.getitem else node


def _view_facts(node: Node) -> tuple[torch.Tensor, torch.Tensor, tuple[Any, ...]]:
    return value_of(first_input(node)), value_of(node), node.args[1:]


def _same_result(before: Any, after: Any) -> bool:
    if is_strided(before) and is_strided(after):
        return same_elements(before, after)
    return _describe(before) == _describe(after)


def _describe(value: Any) -> str:
    if is_strided(value):
        return f"{value.dtype}{list(value.shape)} with strides {value.stride()} at {value.storage_offset()}"
    return repr(value)
