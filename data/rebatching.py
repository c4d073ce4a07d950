"""Takes a batch apart into examples, and puts examples together into a batch of the same form."""

from collections import UserDict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from .fields import TOP, Fields, child, find_fields, is_constant
from .trees import duplicate, is_dense, map_leaves, parts, typed_like, with_parts

Example = tuple[Any, ...]  # Its value in each field.


class Layout(NamedTuple):
    template: Any  # The batch, with each field replaced by its number.
    forms: list[str]  # Of each field: "tensor", "array", "list" or "tuple".


class Split(NamedTuple):
    layout: Layout
    kind: str  # Equal for batches whose examples fit together.
    examples: list[Example]
    paths: tuple[str, ...]  # Of the fields.


def split(batch: Any, batch_size: int | None, known: Collection[str]) -> Split | None:
    """None if the batch can be read in two ways."""
    if (fields := find_fields(batch, batch_size, known)) is None:
        return None
    kind: list[Any] = []
    layout = Layout(_template(batch, TOP, fields, kind), list(map(_form, fields.values())))
    return Split(layout, repr(kind), list(zip(*map(_rows, fields.values()))), tuple(fields))


def join(layout: Layout, examples: Sequence[Example]) -> Any:
    """Shares no memory with the examples."""
    fields = [_JOINS[form](column) for form, column in zip(layout.forms, zip(*examples))]
    return _fill(layout.template, fields)


def transform_each(transform: Callable[[Any], Any], layout: Layout, examples: Sequence[Example]) -> Any:
    """The transform sees an example in the form of a batch, less the first dimension. It may return another form."""
    results = [transform(_fill(layout.template, duplicate(example))) for example in examples]
    return _collate(layout.template, layout.forms, results, TOP)


_JOINS: dict[str, Callable[[Any], Any]] = {
    "tensor": lambda column: typed_like(column[0], torch.stack(column)),
    "array": np.stack,
    "list": lambda column: list(duplicate(column)),
    "tuple": duplicate,
}


def _form(field: Any) -> str:
    if is_dense(field):
        return "tensor" if isinstance(field, torch.Tensor) else "array"
    return "list" if isinstance(field, list) else "tuple"


def _rows(field: Any) -> Sequence[Any]:
    """Copies, since a view of one row would keep its whole batch alive."""
    if isinstance(field, torch.Tensor):
        return [typed_like(field, row) for row in torch.ops.aten.unbind_copy.int(field)]
    return [field[row, ...].copy() for row in range(len(field))] if is_dense(field) else duplicate(field)


def _fill(template: Any, fields: Sequence[Any]) -> Any:
    return map_leaves(lambda leaf: fields[leaf] if isinstance(leaf, int) else leaf, template)


def _template(node: Any, path: str, fields: Fields, kind: list[Any]) -> Any:
    """Adds to `kind` all that two batches must share to be mixed."""
    kind += path, type(node).__name__
    if path in fields:
        if is_dense(node):
            kind += node.dtype, tuple(node.shape[1:]), getattr(node, "device", None), getattr(node, "__dict__", None)
        return list(fields).index(path)
    if is_constant(node):
        kind.append(node)
        return node
    own = {name: _template(part, child(path, name), fields, kind) for name, part in (parts(node) or {}).items()}
    # A BatchEncoding also holds the tokenizer's record of each row, which would be wrong for other rows.
    return type(node)(own) if isinstance(node, UserDict) and hasattr(node, "encodings") else with_parts(node, own)


def _collate(template: Any, forms: list[str], results: list[Any], path: str) -> Any:
    """Whatever was a list of examples stays one. All else is stacked, as a DataLoader would."""
    if isinstance(template, int) and forms[template] in ("list", "tuple"):
        return results if forms[template] == "list" else tuple(results)
    first = results[0]
    if any(map(is_constant, results)):
        is_shared = (first is None or isinstance(template, str)) and all(map(is_constant, results))
        return first if is_shared and len(set(results)) == 1 else results
    if (names := parts(first)) is None:
        if is_dense(first) and len(shapes := {tuple(result.shape) for result in results}) > 1:
            raise ValueError(f"The transform gave {path} several shapes, which cannot be stacked: {sorted(shapes)}.")
        return np.stack(results) if isinstance(first, np.ndarray) else typed_like(first, default_collate(results))
    before, each = parts(template) or {}, [parts(result) or {} for result in results]
    if any(own.keys() != names.keys() for own in each):
        raise ValueError(f"The transform gave {path} several lengths or sets of keys, which cannot be stacked.")
    collated = {
        name: _collate(before.get(name), forms, [own[name] for own in each], child(path, name)) for name in names
    }
    return with_parts(first, collated)
