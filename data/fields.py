"""Finds the fields of a batch: the tensors, arrays and lists that hold one entry for each example."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .trees import is_dense, is_plain_sequence, leaves, parts

Fields = dict[str, Any]  # By path.
TOP = "batch"
_MAX_FIELDS_ALIKE = 3  # A longer list of tensors that look alike may as well be a list of examples.


class CannotRebatch(ValueError):
    """A batch is not made of one entry for each example in each field."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(
            f"{reason}, so this batch cannot be split into examples. Pass level='batch' (and transform_per='batch') "
            f"to echo whole batches, or have the field hold one row or list item for each example.{advice}"
        )


class _Ambiguous(Exception):
    pass


def child(path: str, name: Any) -> str:
    return f"{path}[{name!r}]"


def is_constant(node: Any) -> bool:
    return node is None or isinstance(node, str)


def find_fields(batch: Any, batch_size: int | None, known: Collection[str]) -> Fields | None:
    """None if the batch can be read in two ways, as when three images of three channels come in a list.

    `known` has the paths of an earlier batch's fields. They settle what the sizes in this one leave open.
    """
    if not (fields := _at_known_paths(batch, known) or _guess(batch, batch_size)):
        return None
    path, size = next(iter(fields)), len(next(iter(fields.values())))
    if batch_size is not None and size > batch_size:
        raise CannotRebatch(f"{path} has {size} rows, though the loader's batch_size is {batch_size}")
    return fields if size else None


def count_examples(batch: Any, batch_size: int | None) -> int:
    """Of a batch that cannot be split, it is the length of the first tensor."""
    with contextlib.suppress(CannotRebatch):
        if sizes := _top_sizes(batch, batch_size):
            return min(sizes)
    return next((len(leaf) for leaf in leaves(batch) if is_dense(leaf) and leaf.ndim), batch_size or 1)


def fields_at(batch: Any, paths: Collection[str]) -> Fields | None:
    """None unless the batch has just those fields, each with rows."""
    fields = _down_to(batch, TOP, paths)
    have_rows = all(is_plain_sequence(field) or (is_dense(field) and field.ndim) for field in fields.values())
    return fields if have_rows and fields.keys() == set(paths) else None


def _at_known_paths(batch: Any, known: Collection[str]) -> Fields | None:
    if not known or (TOP in known and is_plain_sequence(batch) and not _are_alike(batch)):
        return None
    fields = fields_at(batch, known)
    return fields if fields and len(set(map(len, fields.values()))) == 1 else None


def _down_to(node: Any, path: str, known: Collection[str]) -> Fields:
    if path in known or (own := parts(node)) is None:
        return {} if is_constant(node) else {path: node}
    return {at: field for name, part in own.items() for at, field in _down_to(part, child(path, name), known).items()}


def _guess(batch: Any, batch_size: int | None) -> Fields | None:
    if (sizes := _top_sizes(batch, batch_size)) is None:
        raise CannotRebatch(f"There is no tensor, array or list in a batch of type {type(batch).__name__}")
    try:
        return _of_size(batch, TOP, *sizes) if len(sizes) == 1 else None
    except _Ambiguous:
        return None


def _of_size(node: Any, path: str, size: int) -> Fields:
    if is_dense(node):
        return {path: node}
    if is_plain_sequence(node) and len(node) == size:
        # The second is the target of one image with one box.
        if size not in _sizes_as_fields(node) or (size == 1 and path != TOP and isinstance(node[0], Mapping)):
            return {path: node}
        if _are_alike(node):
            raise _Ambiguous
    own = parts(node) or {}
    return {at: field for name, part in own.items() for at, field in _of_size(part, child(path, name), size).items()}


def _are_alike(sequence: Sequence[Any]) -> bool:
    """As the items of a list of examples are."""
    if all(map(is_plain_sequence, sequence)):
        held = [set(map(type, item)) for item in sequence]
        if {dict} in held and any(types and dict not in types for types in held):
            return False  # As in `images, targets`.
    return len({(type(item), *((item.dtype, item.ndim) if is_dense(item) else ())) for item in sequence}) <= 1


def _top_sizes(batch: Any, batch_size: int | None) -> set[int] | None:
    """At the top, a list or tuple usually holds fields, as in `images, labels`."""
    may_list_examples = is_plain_sequence(batch) and _are_alike(batch)
    sizes = _shared_sizes(batch, TOP) if is_plain_sequence(batch) and not may_list_examples else _sizes(batch, TOP)
    if sizes and batch_size in sizes:
        return sizes & {batch_size}
    if sizes and may_list_examples and len(batch) <= _MAX_FIELDS_ALIKE:
        as_fields = sizes - {len(batch)}
        # More rows than the loader states suggest a short last list of examples.
        if as_fields and not (batch_size and len(batch) < batch_size < max(as_fields)):
            return as_fields
    return sizes


def _sizes(node: Any, path: str) -> set[int] | None:
    """The batch sizes that fit a node. None if any does."""
    if is_constant(node):
        return None
    if is_dense(node) and node.ndim:
        return {len(node)}
    if is_plain_sequence(node):
        return {len(node)} | _sizes_as_fields(node)
    if parts(node) is None:
        what = "a single number" if is_dense(node) or np.isscalar(node) else f"of type {type(node).__name__}"
        raise CannotRebatch(f"{path} is {'not dense' if torch.is_tensor(node) and node.ndim else what}")
    return _shared_sizes(node, path)


def _sizes_as_fields(sequence: Sequence[Any]) -> set[int]:
    try:
        return _shared_sizes(sequence, "") or set()
    except CannotRebatch:
        return set()


def _shared_sizes(node: Any, path: str) -> set[int] | None:
    shared, first = None, ""
    for name, part in (parts(node) or {}).items():
        if (own := _sizes(part, child(path, name))) is None:
            continue
        if shared is None:
            shared, first = own, child(path, name)
        elif not own & shared:
            count = len(part) if is_plain_sequence(part) else max(own)
            raise CannotRebatch(f"{child(path, name)} has {count} entries where {first} has {max(shared)}")
        shared &= own
    return shared
