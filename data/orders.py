"""A step that the plan has drawn, and the work of making its batch."""

from typing import Any, NamedTuple

from .rebatching import Layout, join, split, transform_each
from .settings import Settings
from .trees import duplicate, pinned

WHOLE = "whole"  # The kind of a batch that stays in one piece.


class Form(NamedTuple):
    """What the batches of one kind share."""

    layout: Layout | None  # None for whole batches.
    is_pinned: bool
    batch_size: int | None  # As the source states it.

    def plain(self) -> tuple[Any, ...]:
        """Without classes of ours, which `torch.load` would refuse."""
        return self.layout and tuple(self.layout), self.is_pinned, self.batch_size

    @classmethod
    def from_plain(cls, layout: Any, is_pinned: bool, batch_size: int | None) -> "Form":
        return cls(layout and Layout(*layout), is_pinned, batch_size)


class Order(NamedTuple):
    form: Form
    items: list[Any]  # Examples, or one whole batch. Later steps share them, so nothing may write to them.
    examples: int


def make_batch(order: Order, settings: Settings) -> Any:
    layout, items, transform = order.form.layout, order.items, settings.transform
    if transform is not None and settings.transform_per == "example":
        if layout is None:
            layout, items = _split_for_transform(items[0], order.form.batch_size)
        batch = transform_each(transform, layout, items)
    else:
        batch = duplicate(items[0]) if layout is None else join(layout, items)
        batch = batch if transform is None else transform(batch)
    return pinned(batch) if order.form.is_pinned else batch


def _split_for_transform(batch: Any, batch_size: int | None) -> tuple[Layout, list[Any]]:
    if (pieces := split(batch, batch_size)) is None:
        raise ValueError(
            "transform_per='example' cannot tell the examples of this batch apart: it has a list that may hold either "
            "examples or fields. Give the fields names in a dictionary, or pass transform_per='batch'."
        )
    return pieces.layout, pieces.examples
