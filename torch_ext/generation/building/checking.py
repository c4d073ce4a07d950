"""A model's own code decides what mixes tokens, so a new engine is tried before it is trusted."""

from array import array

import torch

from ..programs import Programs
from ..sequences import Sequence, Span
from ..settings import Settings
from ..steps import Stepper
from .attention import Unservable

_BLANK_PAGE = 3  # It stands for the source.
_NOISE = 1e-3  # Of the logits' spread. On a CPU, the two runs are equal to the last bit.


def require_separate_sequences(programs: Programs) -> None:
    """Tokens must give the same logits whole and alone as in pieces behind another sequence."""
    description = programs.description
    stepper, ids = Stepper(programs, pages=4), [each % description.vocabulary for each in (3, 1, 4, 5)]
    sequence = Sequence(ids, Settings(description, 0))
    sequence.source_length = 1

    def span(page: int, start: int, end: int) -> Span:
        return Span(sequence, start, sequence.tokens[start:end], 1, array("i", [page]), array("i", [_BLANK_PAGE]))

    expected = stepper.step([span(0, 0, 4)])[1][-1]
    stepper.step([span(1, 0, 1), span(2, 0, 3)])
    found = stepper.step([span(1, 1, 2), span(2, 3, 4)])[1][-1]
    noise = _NOISE if programs.device.type == "cpu" else 0.1  # A GPU's products round by their number of rows.
    finite = expected.isfinite()
    if torch.dist(found[finite], expected[finite]) > noise * expected[finite].norm():
        raise Unservable(
            "its tokens depend on their neighbours or their places other than through attention and positions"
        )
