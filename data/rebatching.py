"""Takes a batch apart into examples, and puts examples together into a batch of the same form."""

import contextlib
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from .trees import duplicate, is_dense, is_plain_sequence, leaves, map_leaves, parts, with_parts

Example = tuple[Any, ...]  # Its value in each field.
_MOST_FIELDS_ALIKE = 3  # A longer list of tensors that look alike may as well be a list of examples.


class CannotRebatch(ValueError):
    """A batch is not made of one entry for each example in each field."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason}, so this batch cannot be split into examples. Pass level='batch' (and transform_per='batch') "
            "to echo whole batches, or have the field hold one row or list item for each example."
        )


class Layout(NamedTuple):
    template: Any  # The batch, with each field replaced by its number.
    forms: list[str]  # Of each field: "tensor", "array", "list" or "tuple".


class Split(NamedTuple):
    layout: Layout
    kind: str  # Equal for batches whose examples fit together.
    examples: list[Example]


def split(batch: Any, batch_size: int | None) -> Split | None:
    """None if the batch can be read in two ways, as when three images of three channels come in a list."""
    sizes = _top_sizes(batch, batch_size)
    if sizes is None:
        raise CannotRebatch(f"There is no tensor, array or list in a batch of type {type(batch).__name__}")
    if len(sizes) > 1:
        return None
    (size,) = sizes
    fields: dict[str, Any] = {}
    constants: list[str] = []
    try:
        template = _template(batch, "batch", size, fields, constants)
    except _Ambiguous:
        return None
    if batch_size is not None and size > batch_size:
        raise CannotRebatch(f"{next(iter(fields))} has {size} rows, though the loader's batch_size is {batch_size}")
    if not size:
        return None
    forms = list(map(_form, fields.values()))
    shapes = [
        f"{path} {field.dtype} {tuple(field.shape[1:])} {getattr(field, 'device', '')}" if is_dense(field) else path
        for path, field in fields.items()
    ]
    kind = repr([type(batch).__name__, forms, shapes, constants])
    return Split(Layout(template, forms), kind, list(zip(*map(_rows, fields.values()))))


def count_examples(batch: Any, batch_size: int | None) -> int:
    """Of a batch that cannot be split, it is the length of the first tensor."""
    with contextlib.suppress(CannotRebatch):
        if sizes := _top_sizes(batch, batch_size):
            return min(sizes)
    return next((len(leaf) for leaf in leaves(batch) if is_dense(leaf) and leaf.ndim), batch_size or 1)


def join(layout: Layout, examples: Sequence[Example]) -> Any:
    """Shares no memory with the examples."""
    fields = [_JOINS[form](column) for form, column in zip(layout.forms, zip(*examples))]
    return _fill(layout.template, fields)


def transform_each(transform: Callable[[Any], Any], layout: Layout, examples: Sequence[Example]) -> Any:
    """The transform sees an example in the form of a batch, less the first dimension. It may return another form."""
    results = [transform(_fill(layout.template, duplicate(example))) for example in examples]
    return _collate(layout.template, layout.forms, results, "batch")


_JOINS: dict[str, Callable[[Any], Any]] = {
    "tensor": torch.stack,
    "array": np.stack,
    "list": lambda column: list(duplicate(column)),
    "tuple": duplicate,
}


class _Ambiguous(Exception):
    pass


def _form(field: Any) -> str:
    if is_dense(field):
        return "tensor" if isinstance(field, torch.Tensor) else "array"
    return "list" if isinstance(field, list) else "tuple"


def _rows(field: Any) -> Sequence[Any]:
    """Copies, since a view of one row would keep its whole batch alive."""
    if isinstance(field, torch.Tensor):
        return torch.ops.aten.unbind_copy.int(field)
    return [field[row, ...].copy() for row in range(len(field))] if is_dense(field) else duplicate(field)


def _fill(template: Any, fields: Sequence[Any]) -> Any:
    return map_leaves(lambda leaf: fields[leaf] if isinstance(leaf, int) else leaf, template)


def _path(parent: str, name: Any) -> str:
    return f"{parent}[{name!r}]"


def _top_sizes(batch: Any, batch_size: int | None) -> set[int] | None:
    """At the top, a list or tuple usually holds fields, as in `images, labels`."""
    may_list_examples = is_plain_sequence(batch) and _are_alike(batch)
    sizes = (
        _shared_sizes(batch, "batch") if is_plain_sequence(batch) and not may_list_examples else _sizes(batch, "batch")
    )
    if sizes and batch_size in sizes:
        return sizes & {batch_size}
    if sizes and may_list_examples and len(batch) <= _MOST_FIELDS_ALIKE:
        as_fields = sizes - {len(batch)}
        # More rows than the loader states suggest a short last list of examples.
        if as_fields and not (batch_size and len(batch) < batch_size < max(as_fields)):
            return as_fields
    return sizes


def _are_alike(sequence: Sequence[Any]) -> bool:
    """As the items of a list of examples are."""
    return len({(type(item), *((item.dtype, item.ndim) if is_dense(item) else ())) for item in sequence}) <= 1


def _sizes(node: Any, path: str) -> set[int] | None:
    """The batch sizes that fit a node. None if any does."""
    if node is None or isinstance(node, str):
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
        if (own := _sizes(part, _path(path, name))) is None:
            continue
        if shared is None:
            shared, first = own, _path(path, name)
        elif not own & shared:
            count = len(part) if is_plain_sequence(part) else max(own)
            raise CannotRebatch(f"{_path(path, name)} has {count} entries where {first} has {max(shared)}")
        shared &= own
    return shared


def _template(node: Any, path: str, size: int, fields: dict[str, Any], constants: list[str]) -> Any:
    if node is None or isinstance(node, str):
        constants.append(f"{path} {node!r}")
        return node
    is_field = is_dense(node)
    if is_plain_sequence(node) and len(node) == size:
        is_field = size not in _sizes_as_fields(node)
        if not is_field and _are_alike(node):
            raise _Ambiguous
    if is_field:
        fields[path] = node
        return len(fields) - 1
    own = {
        name: _template(part, _path(path, name), size, fields, constants) for name, part in (parts(node) or {}).items()
    }
    # A BatchEncoding also holds the tokenizer's record of each row, which would be wrong for other rows.
    return type(node)(own) if isinstance(node, UserDict) else with_parts(node, own)


def _collate(template: Any, forms: list[str], results: list[Any], path: str) -> Any:
    """Whatever was a list of examples stays one. All else is stacked, as a DataLoader would."""
    if isinstance(template, int) and forms[template] in ("list", "tuple"):
        return results if forms[template] == "list" else tuple(results)
    if isinstance(template, str) or results[0] is None:
        return results[0]
    if (names := parts(results[0])) is None:
        if is_dense(results[0]) and len(shapes := {tuple(result.shape) for result in results}) > 1:
            raise ValueError(f"The transform gave {path} several shapes, which cannot be stacked: {sorted(shapes)}.")
        return np.stack(results) if isinstance(results[0], np.ndarray) else default_collate(results)
    before, each = parts(template) or {}, [parts(result) or {} for result in results]
    collated = {
        name: _collate(before.get(name), forms, [own[name] for own in each], _path(path, name)) for name in names
    }
    return with_parts(results[0], collated)
