"""`compile_module`: compiles a model wherever a library enters it.

`torch.compile(model)` covers only calls of the object that it returns. `generate`, `encode` and pipelines call the
model itself, or its parts.
"""

import itertools
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from .options import parse_options
from .torch_compat import (
    call_uncompiled,
    dynamo_settings,
    forward_hooks_of,
    never_start_tracing_at,
    route_calls,
    uncompiled,
)

Model = TypeVar("Model")
_MAX_GRAPHS = 32  # For one entry. Generation alone needs several, for prompts and steps, with one row and with many.
_numbers = itertools.count()


def compile_module(model: Model, options: Mapping[str, Any] | None = None) -> Model:
    """In place. It takes a module, or a pipeline that holds modules. `options` are those of the backend."""
    parse_options(options)
    holder = uncompiled(model) if isinstance(model, nn.Module) else model
    held = [holder] if isinstance(holder, nn.Module) else getattr(holder, "__dict__", {}).values()
    if not (roots := [each for each in held if isinstance(each, nn.Module)]):
        raise TypeError(f"compile_module takes a torch.nn.Module or a pipeline of them, not a {type(model).__name__}.")
    # After a graph break Dynamo would start at these, and all modules would share their graphs.
    never_start_tracing_at(call_uncompiled)
    never_start_tracing_at(_CompiledCall.__call__)
    entries: dict[Any, Callable[..., Any]] = {}
    # Checkpointing runs a layer twice, and with this its effects on Python objects happen in the first run alone.
    apply_settings = dynamo_settings(
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        recompile_limit=_MAX_GRAPHS,
        allow_rnn=True,
        skip_nnmodule_hook_guards=False,  # Layers that share a graph may differ in their hooks.
    )
    for module in (each for root in roots for each in root.modules()):
        weights = tuple(
            (name, each.shape) for name, each in module.named_parameters() if not nn.parameter.is_lazy(each)
        )
        if (weights or module in roots) and not isinstance(module, torch.jit.ScriptModule):
            if (kind := (type(module), weights)) not in entries:  # Equal layers share their graphs.
                entries[kind] = _entry(type(module).__name__, options)
            route_calls(module, _CompiledCall(module, entries[kind], apply_settings))
    return model


def _entry(name: str, options: Mapping[str, Any] | None) -> Callable[..., Any]:
    """Dynamo keeps graphs, their limit and what it knows of dynamic sizes by code object, so each entry has its own."""

    def enter(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return call_uncompiled(self, *args, **kwargs)

    own = types.FunctionType(enter.__code__.replace(co_name=f"{name}_{next(_numbers)}"), globals())
    return torch.compile(own, backend="kiln", options=dict(options) if options else None)


def _leave_gradient_hooks_to_eager(table: nn.Module) -> None:
    """To checkpoint frozen layers, libraries make embeddings require gradients in a hook, where the graph must break.

    Dynamo finds that out only at the end of the model, and then traces it again for each function around the hook.
    """
    for key, hook in (hooks := forward_hooks_of(table)).items():
        if isinstance(hook, types.FunctionType) and "requires_grad_" in hook.__code__.co_names:
            hooks[key] = torch.compiler.disable(hook)


class _CompiledCall:
    def __init__(self, module: nn.Module, entry: Callable[..., Any], apply_settings: Callable[[], Any]) -> None:
        self.module, self.entry, self.apply_settings = module, entry, apply_settings
        self.tables = [each for each in module.modules() if isinstance(each, nn.Embedding)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # It is a part of a larger graph.
            return call_uncompiled(self.module, *args, **kwargs)
        for table in self.tables if self.module.training else ():
            _leave_gradient_hooks_to_eager(table)
        restore_settings = self.apply_settings()
        try:
            return self.entry(self.module, *args, **kwargs)
        finally:
            restore_settings()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not compiled. Torch sees to that, except in its recurrent layers."""
        return type(None), ()
