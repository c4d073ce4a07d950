"""What Lightning and Accelerate expect of a loader. Neither is imported."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

_SHARDING_FRAMEWORKS = "lightning", "pytorch_lightning", "accelerate"
_UNSHARDED = RandomSampler, SequentialSampler


class EpochHandle:
    """Stands where training loops look for a sampler to call `set_epoch` on."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch


def rank() -> int | None:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else None


def warn_if_unsharded(loader: Any) -> None:
    """These frameworks shard a DataLoader by themselves, but not one that is wrapped."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    reads_all = type(batch_sampler) is BatchSampler and type(batch_sampler.sampler) in _UNSHARDED
    is_shared = rank() is not None and dist.get_world_size() > 1
    if reads_all and is_shared and any(name in sys.modules for name in _SHARDING_FRAMEWORKS):
        warnings.warn(
            "Every rank reads the whole dataset, since no framework shards a loader inside an EchoLoader. Give it a "
            "DistributedSampler; or, with Accelerate, write EchoLoader(accelerator.prepare(loader)).",
            stacklevel=3,
        )


class AccumulationGuard:
    """Accelerate forces an optimizer step once a prepared loader is at its last batch, which is now many steps early.

    So the source reports to this object instead, and this object tells Accelerate of the last echo.
    """

    remainder = -1  # Accelerate would trim this many examples from gathered metrics.

    def __init__(self, loader: Any) -> None:
        self.end_of_dataloader = False
        own = getattr(loader, "gradient_state", None) if hasattr(loader, "base_dataloader") else None
        self._state: Any = own._state if isinstance(own, AccumulationGuard) else own
        if self._state is None:
            return
        if hasattr(loader, "slice_fn") and loader.state.num_processes > 1:
            raise ValueError(
                "This loader sends batches between ranks as it is read, which cannot be done in the background. "
                "Prepare it with DataLoaderConfiguration(dispatch_batches=False)."
            )
        loader.gradient_state = self

    @property
    def is_needed(self) -> bool:
        return self._state is not None

    @contextlib.contextmanager
    def epoch(self) -> Iterator[None]:
        self.end_of_dataloader = False
        with contextlib.ExitStack() as undo:
            if self._state is not None:
                self._state._add_dataloader(self)
                undo.callback(self._state._remove_dataloader, self)
            yield

    def _add_dataloader(self, loader: Any) -> None:
        pass

    def _remove_dataloader(self, loader: Any) -> None:
        pass
