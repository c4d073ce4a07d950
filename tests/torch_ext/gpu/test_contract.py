"""The result contract's tests again, on Triton's interpreter."""

import pytest
import torch

from .. import test_contract as contract
from ..harness import Compiled

pytestmark = pytest.mark.slow

TestFloats = contract.TestFloats
TestMemory = contract.TestMemory
TestMergingAndOrder = contract.TestMergingAndOrder
TestErrors = contract.TestErrors
TestFallbacks = contract.TestFallbacks


class TestIntegersAndTypes(contract.TestIntegersAndTypes):
    def test_indices_are_right_past_two_to_the_31(self, device):
        """Without the sum of 2^31 elements, which would take the interpreter minutes."""

        def function(table, rows):
            corner = table[:, -40:]
            return corner + 1, corner.sum(0), table[rows, -1], table.view(-1)[5 :: 2**29] * 2

        table = torch.empty(5, 2**29 + 64, dtype=torch.uint8, device=device)
        table[:, -40:], table.view(-1)[5 :: 2**29] = torch.arange(200).view(5, 40), torch.arange(6)
        rows = torch.tensor([4, 0, 3], dtype=torch.int32, device=device)
        for dynamic in False, True:
            torch._dynamo.reset()
            compiled = Compiled(function, dynamic=dynamic)
            torch.testing.assert_close(compiled(table, rows), function(table, rows))
            assert not compiled.fallbacks
