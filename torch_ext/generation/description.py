"""What an engine knows of its model. Its file stores this."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Description:
    architecture: str
    vocabulary: int
    context: int  # The most tokens in a sequence.
    stop_ids: list[int]
    page_elements: int
    cache_dtype: str
    max_rows: int  # In a step.
    # The rest is of encoder-decoder models.
    max_source: int = 0  # The encoder's positions.
    audio_shape: list[int] | None = None  # Of the features, where the encoder takes those.
    # The decoder's first tokens, which are not part of the result. Of several ids, the model picks one.
    preamble: list[list[int]] = field(default_factory=list)
    languages: dict[str, int] = field(default_factory=dict)  # The ids of that choice, by their codes.
    never_ids: list[int] = field(default_factory=list)
    never_first_ids: list[int] = field(default_factory=list)
