"""The keys of the plan cache. Whatever can change a plan must be in one, or a hit would be a wrong answer."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..devices import Devices
from ..graph.nodes import addresses_storage
from ..options import Options
from ..runtime.serialization import Unstorable
from ..targets import cpu_features, cpu_name, cpu_target
from ..toolchain import current_toolchain
from ..toolchain.flags import digest, package_digest
from ..torch_compat import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    has_checkpoint_policy,
    is_plain_tensor,
    is_weight,
    schema_of,
    tracing_settings,
)
from .encoding import digest_of, encode
from .graphs import TensorType, record_of, type_of

# All that these do is in their subgraphs.
_CLOSED = {
    *("cond", "while_loop", "scan", "map_impl", "associative_scan", "flex_attention"),
    *("tag_activation_checkpoint", "autograd_function_apply", "wrap_with_set_grad_enabled", "wrap_with_autocast"),
}


def key_of(*parts: Any) -> str:
    return digest([json.dumps(encode(list(parts), _identity))])


def _identity(value: Any) -> Any:
    is_custom = isinstance(value, OpOverload) and value.namespace != "aten"
    return str(schema_of(value)) if is_custom else digest_of(value)


def context_key(options: Options, places: Sequence[torch.device]) -> str:
    """The software, the machine, the options and torch's global modes."""
    toolchain = current_toolchain()
    versions = package_digest(), str(torch.__version__), torch.version.git_version, sys.version
    machine = toolchain and toolchain.isa.name, cpu_name(), cpu_features(), cpu_target(torch.get_num_threads())
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    devices = [*map(Devices(options).target, places), *(repr(torch.cuda.get_device_properties(n)) for n in gpus)]
    return key_of(versions, machine, devices, options, _modes(), tracing_settings())


def _modes() -> str:
    backends, cuda = torch.backends, torch.backends.cuda
    modes = [
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        *((torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")),
        *(torch.is_autocast_cache_enabled(), torch.get_default_dtype(), torch.get_default_device()),
        *(torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        *(each.fp32_precision for each in (cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)),  # type: ignore[attr-defined]
        *(backends.mkldnn.enabled, backends.cudnn.enabled, backends.cudnn.deterministic),
        *(
            cuda.flash_sdp_enabled(),
            cuda.mem_efficient_sdp_enabled(),
            cuda.math_sdp_enabled(),
            cuda.cudnn_sdp_enabled(),
        ),
        *(cuda.fp16_bf16_reduction_math_sdp_allowed(), backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        sys.float_info.min / 2 == 0,  # `set_flush_denormal`, which changes folded constants.
    ]
    return repr(modes)


def values_read(weights: Iterable[Tensor], options: Options) -> list[Tensor]:
    """The weights whose values, and not only their types, the passes may look at."""
    return [each for each in weights if options.quantize or (options.freeze and not each.is_floating_point())]


def dynamo_graph_facts(module: GraphModule, inputs: Sequence[Any], options: Options) -> list[Any]:
    """All that AOTAutograd learns from it. Raises Unstorable where tracing would run code that is not torch's."""
    for part in module.modules():
        if not isinstance(part, GraphModule) or has_checkpoint_policy(part):
            raise Unstorable("It holds a module that Dynamo has not traced, or a policy for checkpointing.")
        for node in part.graph.nodes:
            _require_closed(node.target)
    placeholders, storages = module.graph.find_nodes(op="placeholder"), dict[Any, int]()
    has_offsets = addresses_storage(module)

    def facts(node: Node, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return type_of(value)
        if not is_plain_tensor(value):
            raise Unstorable(f"It takes a {type(value).__name__}.")
        if options.freeze and value.is_inference() and is_weight(node, value):
            raise Unstorable("Its weights cannot be frozen.")
        kind: TensorType = type_of(node.meta.get("example_value", value))
        storage = storages.setdefault(value.untyped_storage(), len(storages))
        roles = value.requires_grad, value.is_leaf, value.is_inference(), is_weight(node, value)
        return kind if has_offsets else replace(kind, offset=0), storage, roles

    described = [facts(node, value) for node, value in zip(placeholders, inputs, strict=True)]
    weights = (value for node, value in zip(placeholders, inputs) if is_weight(node, value))
    return [record_of(module, lambda node: False), described, values_read(weights, options)]


def _require_closed(target: Any) -> None:
    is_open = isinstance(target, HigherOrderOperator) and target.name() not in _CLOSED
    is_custom = isinstance(target, OpOverload | OpOverloadPacket) and not str(target).startswith(("aten.", "prims."))
    if is_open or is_custom:
        raise Unstorable(f"It calls {target}, whose definition could change unnoticed.")
