"""A step that the plan has drawn, and the work of making its batch."""

from typing import Any, NamedTuple

from .rebatching import Layout, join, transform_each
from .settings import Settings
from .trees import duplicate, pinned


class Form(NamedTuple):
    """What the batches of one kind share."""

    layout: Layout | None  # None for batches that are not split.
    is_pinned: bool
    is_whole: bool

    def plain(self) -> tuple[Any, ...]:
        """Without classes of ours, which `torch.load` would refuse."""
        return self.layout and tuple(self.layout), self.is_pinned, self.is_whole

    @classmethod
    def from_plain(cls, layout: Any, is_pinned: bool, is_whole: bool) -> "Form":
        return cls(layout and Layout(*layout), is_pinned, is_whole)


class Order(NamedTuple):
    form: Form
    # Examples, or one whole batch, split or not. Later steps share them, so nothing may write to them.
    items: list[Any]
    examples: int


def make_batch(order: Order, settings: Settings) -> Any:
    layout, transform = order.form.layout, settings.transform
    content = order.items[0] if order.form.is_whole else order.items
    if layout and transform is not None and settings.transforms_examples:
        batch = transform_each(transform, layout, content)
    else:
        batch = join(layout, content) if layout else duplicate(content)
        batch = batch if transform is None else transform(batch)
    return pinned(batch) if order.form.is_pinned else batch
