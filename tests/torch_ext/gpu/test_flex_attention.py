import pytest
import torch
from torch.nn.attention import flex_attention as module
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from ..harness import Compiled, assert_close, check

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")]


@pytest.fixture(autouse=True)
def _gradients_on_the_cpu(monkeypatch):
    """Torch refuses them there, though its eager formulas work on any device."""
    monkeypatch.setattr(module, "_validate_device", lambda *_: None)


def operands(device, queries, keys, key_batch=2, key_heads=2, dtype=torch.float32):
    shapes = (2, 2, queries, 12), (key_batch, key_heads, keys, 12), (key_batch, key_heads, keys, 20)
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(("queries", "keys", "sharing"), [(40, 50, (2, 1)), (1, 20, (1, 2))])
def test_results_and_gradients_with_masks_and_captured_tensors(device, queries, keys, sharing):
    slopes = torch.rand(2, device=device)

    def score_mod(score, b, h, i, j):
        return (score / 2).tanh() * 2 - slopes[h] * (j - i).abs() * 0.05 + b

    def sees(b, h, i, j):  # Query 7 sees nothing.
        return (j <= i + 9 * h + 3) & (i != 7)

    mask = create_block_mask(sees, 2, 2, queries, keys, device, BLOCK_SIZE=(16, 32))

    def attend(q, k, v):
        result, aux = flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return result * 2, aux.lse.clamp(min=-50)

    compiled = check(attend, *operands(device, queries, keys, *sharing))
    assert [each.kind for each in compiled.report.kernels].count("attention") == 4


def test_half_precision_at_any_length(device):
    def alibi(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + (j - i) * 0.1)

    compiled = Compiled(alibi, dynamic=None)
    for queries, keys in (9, 17), (20, 33), (70, 5):
        compiled.check(*operands(device, queries, keys, dtype=torch.bfloat16))
    assert not compiled.fallbacks and len(compiled.compilations) == 4


def test_masked_blocks_are_never_read(device):
    q, k, v = (each.detach() for each in operands(device, 16, 48))
    counts, lists = torch.tensor([[[2]]], device=device).int(), torch.tensor([[[[2, 0, 1]]]], device=device).int()
    mask, seen = BlockMask.from_kv_blocks(counts, lists, BLOCK_SIZE=16), [*range(16), *range(32, 48)]
    expected = flex_attention(q, k[:, :, seen], v[:, :, seen])
    k[:, :, 16:32] = v[:, :, 16:32] = torch.nan
    result = Compiled(lambda *given: flex_attention(*given, block_mask=mask))(q.requires_grad_(), k, v)
    assert_close(result.detach(), expected)
    assert torch.autograd.grad(result.sum(), q)[0].isfinite().all()


def test_the_gradient_of_a_captured_tensor_is_left_to_torch(device):
    def attend(q, k, v, bias):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + bias[j])

    compiled = Compiled(attend).check(*operands(device, 8, 8), torch.randn(8, device=device, requires_grad=True))
    assert ["captures" in each.reason for each in compiled.report.fallbacks] == [True]


def test_a_function_that_only_the_cpu_has_is_left_to_torch(device):
    compiled = Compiled(lambda *given: flex_attention(*given, lambda score, *_: torch.special.i0(score / 9)))
    compiled.check(*(each.detach() for each in operands(device, 8, 8)))
    assert ["CPU only" in each.reason for each in compiled.report.fallbacks] == [True]
