import pytest
import torch
from torch._dynamo.utils import counters

from torchkiln.torch_ext import check_options, why_not_compiled


def test_options_are_checked_without_a_model():
    check_options({"freeze": True, "quantize": "int8"})
    with pytest.raises(ValueError, match="Unknown kiln option 'frozen'"):
        check_options({"frozen": True})


def test_dynamos_reasons_are_given_until_it_traces_a_graph():
    counters.clear()
    recurrent = torch.nn.LSTM(2, 2)
    torch.compile(lambda x: recurrent(x), backend="kiln")(torch.ones(1, 2))
    assert "LSTM" in " ".join(why_not_compiled())
    torch.compile(lambda x: x + 1, backend="kiln")(torch.ones(2))
    assert why_not_compiled() == []
