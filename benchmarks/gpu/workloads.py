"""The CPU's workloads at batches that fill a GPU. Weights are random, so no hub is needed."""

from collections.abc import Callable

import torch

from .. import workloads
from ..algebra.workloads import ALGEBRA, Case

BOUND_BY_MEMORY = ("sum-xyz", "l2svm")  # No rewrite has less to do for these.


def text(family: str, head: str, length: int, **config: object) -> workloads.Case:
    return workloads.random_text(family, head, 2, length, **config)


# Each with its batch.
MODELS: dict[str, tuple[Callable[[], workloads.Case], int]] = {
    "mlp": (workloads.mlp, 4096),
    "ranker": (lambda: workloads.ranker(4096), 4096),
    "minilm": (lambda: workloads.random_minilm(2, 128), 64),
    "distilbert": (lambda: text("DistilBert", "ForSequenceClassification", 128), 32),
    "distilgpt2": (lambda: text("GPT2", "LMHeadModel", 64, n_layer=6, bos_token_id=0, eos_token_id=0), 16),
    "resnet18": (lambda: workloads.random_image("resnet18", zero_init_last=False), 64),
    "resnet50": (lambda: workloads.random_image("resnet50"), 32),
    "mobilenetv3": (lambda: workloads.random_image("mobilenetv3_large_100"), 64),
    "train-mlp": (workloads.train_mlp, 4096),
    "train-cnn": (workloads.train_cnn, 512),
    "train-transformer": (workloads.train_transformer, 256),
}
HALVES = [f"{name}-bfloat16" for name in ("minilm", "distilgpt2", "resnet50")]
ENGINE = "engine-step"
SUITES = {"models": [*MODELS, *HALVES, ENGINE], "algebra": list(ALGEBRA)}
NAMES = [name for names in SUITES.values() for name in names]


def build(name: str, device: torch.device) -> Case:
    """On a CPU, where Triton is interpreted, a model gets two small examples and a formula its operands' corners."""
    torch.manual_seed(0)
    if name in ALGEBRA:
        function, args = ALGEBRA[name]()
        return function, tuple(each.to(device) if device.type == "cuda" else _corner(each) for each in args)
    if name in HALVES:
        model, args = build(name.removesuffix("-bfloat16"), device)
        assert isinstance(model, torch.nn.Module)
        return model.bfloat16(), tuple(each.bfloat16() if each.is_floating_point() else each for each in args)
    make, batch = MODELS[name]
    model, args = make()
    if device.type != "cuda" and isinstance(model, workloads.FirstOutput):
        args = tuple(each[:, -16:] for each in args)
    elif device.type != "cuda" and args[0].shape[-1] == 224:
        args = (args[0][..., :32, :32],)
    rows = torch.arange(batch if device.type == "cuda" else 2)
    return model.to(device), tuple(each[rows % len(each)].to(device) for each in args)


def _corner(tensor: torch.Tensor) -> torch.Tensor:
    corner = tensor.to_dense()[(slice(500),) * tensor.ndim].contiguous()
    return corner.to_sparse_csr() if tensor.is_sparse_csr else corner
