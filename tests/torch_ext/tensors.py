"""Awkward inputs, and comparisons that see more than values."""

import torch

INF, NAN = float("inf"), float("nan")


def floats(*shape, dtype=torch.float32):
    """Random numbers that start with those which break careless algebra."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape)))
    special = torch.tensor([-0.0, 0.0, INF, -INF, NAN, 1e30, -1e-30])[: values.numel() // 2]
    values.view(-1)[: len(special)] = special
    return values.to(dtype)


def finite(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def integers(*shape, dtype=torch.int64):
    values = torch.randint(0, 100, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    values.view(-1)[:2] = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max])
    return values


def assert_same(actual, expected, tolerance=0.0, floor=0.0):
    if not isinstance(expected, torch.Tensor):
        assert actual == expected
        return
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=floor, equal_nan=True)
    if expected.layout == torch.strided:
        assert layout_of(actual) == layout_of(expected)
        if expected.is_floating_point():
            zeros = (actual == 0) & (expected == 0)
            assert torch.equal(actual.signbit() & zeros, expected.signbit() & zeros)


def duplicate(x):
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        return x
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def layout_of(x):
    return x.numel() and ([stride for size, stride in zip(x.shape, x.stride()) if size > 1], x.storage_offset())


def address_of(x):
    return x.untyped_storage().data_ptr()


def aliasing_of(values):
    tensors = [x for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided and x.numel()]
    return [[(a is b, address_of(a) == address_of(b)) for b in tensors] for a in tensors]
