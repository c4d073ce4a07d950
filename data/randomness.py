"""The generators that decide a source's order, saved as plain values so that a pass can be run again."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def helpers(loader: Any) -> Iterator[Any]:
    """The loader, and the samplers and datasets under it, each once."""
    found, seen = [loader], set()
    for each in found:
        if each is not None and id(each) not in seen:
            seen.add(id(each))
            found += (getattr(each, name, None) for name in ("sampler", "batch_sampler", "dataset"))
            yield each


def _own_generators(loader: Any) -> list[torch.Generator]:
    generators = (getattr(each, "generator", None) for each in helpers(loader))
    return [generator for generator in generators if isinstance(generator, torch.Generator)]


def own_states(loader: Any) -> list[torch.Tensor]:
    return [generator.get_state() for generator in _own_generators(loader)]


def set_own_states(loader: Any, states: list[torch.Tensor]) -> None:
    for generator, state in zip(_own_generators(loader), states):
        generator.set_state(state.cpu())


def global_states() -> dict[str, Any]:
    name, key, *rest = np.random.get_state()
    return {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": (name, list(map(int, key)), *rest)}


def set_global_states(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"].cpu())
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
