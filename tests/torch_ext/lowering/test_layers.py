"""Layers that are spelled in others, or have a routine of their own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ..harness import Compiled, check, trainable


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv3d(4, 6, (3, 2, 3), stride=(2, 1, 1), padding=1, dilation=(2, 1, 1), groups=2),
        nn.Conv3d(4, 5, (2, 3, 3), stride=(2, 3, 3), bias=False),
        nn.ConvTranspose3d(4, 3, (3, 1, 2), stride=(2, 1, 1), padding=(1, 0, 0), output_padding=(1, 0, 0)),
    ],
    ids=["dilated groups", "patches", "transposed"],
)
def test_a_convolution_of_volumes_and_its_gradients(layer):
    check(layer, trainable(2, 4, 7, 6, 6))


@pytest.mark.parametrize(("mode", "has_end"), [("sum", False), ("mean", True)])
def test_bags_are_trained(mode, has_end):
    indices, offsets = torch.randint(9, (14,)), torch.tensor([0, 0, 3, 4, 11, 14])

    def pool(table, weights):
        given = weights if mode == "sum" else None
        return F.embedding_bag(
            indices, table, offsets, mode=mode, per_sample_weights=given, include_last_offset=has_end
        )

    check(pool, trainable(9, 20), trainable(14))


def test_bags_scale_their_gradients_by_frequency():
    indices, offsets = torch.tensor([1, 1, 1, 2, 5, 5]), torch.tensor([0, 2])
    table, reference = (torch.ones(9, 4, requires_grad=True) for _ in range(2))

    def pool(table):
        return F.embedding_bag(indices, table, offsets, scale_grad_by_freq=True, mode="sum")

    for function, each in (torch.compile(pool, backend="kiln"), table), (pool, reference):
        function(each).sum().backward()
    torch.testing.assert_close(table.grad, reference.grad)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(("units", "rows"), [(7, 3), (100, 1), (72, 30)])
@torch.no_grad()
def test_an_lstm_of_any_length(units, rows, tmp_path):
    model = nn.LSTM(5, units, bidirectional=True).eval()
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = Compiled(model).check(torch.randn(140, rows, 5))
    assert not compiled.fallbacks and "lstm" in [each.kind for each in compiled.report.kernels]
