"""What every row of the table of formats promises."""

import typing

import pytest
import torch

from torchkiln.serving.config.server import Quantization
from torchkiln.torch_ext.toolchain.flags import INCLUDE_FOLDERS
from torchkiln.torch_ext.weights.formats import FORMATS, OPTIONS
from torchkiln.torch_ext.weights.quantization.recipes import relative_error

# The relative error on normal numbers, and the bits of a weight.
ENCODED = {
    "int8": (0.01, 8),
    "int8-weights": (0.01, 8),
    "int8-groups": (0.006, 8.5),
    "int6": (0.025, 6.5),
    "int4": (0.08, 4.5),
}


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_panels_hold_every_element_and_have_a_routine(format):
    stored = torch.randint(100, (3 * 21, 2 * format.group_elements)).to(format.storage)
    assert torch.equal(format.unpack(format.pack(stored, 3), 3, 21), stored.view(3, 21, -1))
    assert any((folder / f"{format.routine}.cpp").exists() for folder in INCLUDE_FOLDERS)


def round_trip(format, rows):
    stored, scales = format.encode(format.padded(rows))
    return format.weights(stored, scales[:, None], rows.shape[1]), stored


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.encode])
def test_encoding_keeps_its_error_and_size_at_any_scale(name, scale):
    rows = torch.randn(40, 256) * scale
    rows[3], rows[4, :64] = 0, 0
    found, stored = round_trip(FORMATS[name], rows)
    assert relative_error(found, rows) < ENCODED[name][0] and found[3].abs().max() < 1e-30
    assert 8 * stored.nbytes / rows.numel() == ENCODED[name][1]


def test_an_outlier_costs_its_group_few_levels():
    rows = torch.randn(40, 256)
    rows[:, ::32] = 12
    steps = rows.unflatten(1, (-1, 32)).abs().amax(2, keepdim=True) / 7.5
    nearest = ((rows.unflatten(1, (-1, 32)) / steps).round() * steps).flatten(1)
    assert relative_error(round_trip(FORMATS["int4"], rows)[0], rows) < 0.4 * relative_error(nearest, rows)


def test_the_server_takes_every_option():
    assert set(typing.get_args(Quantization)) == set(OPTIONS)
