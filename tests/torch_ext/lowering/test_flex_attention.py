import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from torchkiln.torch_ext import export, load

from ..harness import Compiled, assert_close, check

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")]


def operands(batch, heads, queries, keys, key_heads=None, dtype=torch.float32):
    shapes = (batch, heads, queries, 16), (batch, key_heads or heads, keys, 16), (batch, key_heads or heads, keys, 24)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize(("queries", "keys", "block"), [(200, 200, 128), (70, 300, 24), (1, 130, 64)])
def test_scores_and_masks_with_captured_tensors(queries, keys, block):
    slopes, bias = torch.rand(4), torch.randn(queries + keys)
    documents = torch.arange(300).div(90, rounding_mode="floor")

    def score_mod(score, b, h, i, j):
        return (score / 5).tanh() * 5 + slopes[h] * (j - i).abs() * -0.01 + bias[i - j] + b

    def sees(b, h, i, j):  # Query 7 sees nothing.
        return (documents[i] == documents[j]) & (j <= i + 40 * h) & (i != 7)

    mask = create_block_mask(sees, None, 4, queries, keys, "cpu", BLOCK_SIZE=block)

    def attend(q, k, v):
        result, aux = flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return result * 2, aux.lse

    compiled = check(attend, *operands(2, 4, queries, keys, key_heads=2))
    assert [each.kind for each in compiled.report.kernels].count("attention") == 1
    assert compiled.report.graphs[0].arena_bytes < 2 * 4 * max(queries, 20) * keys * 4  # No matrix of scores.


def test_masked_blocks_are_never_read():
    q, k, v = operands(1, 1, 64, 96)
    counts, lists = (
        torch.tensor([[[1, 1]]], dtype=torch.int32),
        torch.tensor([[[[0, 1, 2], [2, 0, 1]]]], dtype=torch.int32),
    )
    mask = BlockMask.from_kv_blocks(counts, lists, BLOCK_SIZE=32)
    expected = [
        flex_attention(q[:, :, i : i + 32], k[:, :, j : j + 32], v[:, :, j : j + 32]) for i, j in ((0, 0), (32, 64))
    ]
    k[:, :, 32:64] = v[:, :, 32:64] = torch.nan
    assert_close(Compiled(lambda *given: flex_attention(*given, block_mask=mask))(q, k, v), torch.cat(expected, 2))


def alibi(q, k, v):
    return flex_attention(q, k, v, lambda score, b, h, i, j: score + (j - i) * 0.1 * (h + 1))


def test_any_length_in_half_precision_and_exported(tmp_path):
    compiled = check(alibi, *operands(2, 3, 20, 33), dynamic=True).check(*operands(4, 3, 150, 9))
    assert len(compiled.compilations) == 1
    check(alibi, *operands(1, 2, 20, 33, dtype=torch.bfloat16))
    export(alibi, given := operands(2, 3, 20, 33), tmp_path / "program.kiln")
    assert_close(load(tmp_path / "program.kiln")(*given), alibi(*given))


def test_an_index_out_of_range_raises():
    short = torch.ones(5)
    with pytest.raises(IndexError):
        Compiled(lambda *given: flex_attention(*given, lambda s, b, h, i, j: s + short[j]))(*operands(1, 1, 8, 8))


def test_a_score_mod_that_reduces_is_left_to_aten():
    a, b = torch.randn(8, 9), torch.randn(8, 9)
    compiled = Compiled(lambda *given: flex_attention(*given, lambda s, _, h, i, j: s + (a[i] * b[j]).sum()))
    assert "not elementwise" in compiled.check(*operands(1, 1, 8, 8)).report.fallbacks[0].reason
