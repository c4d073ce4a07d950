"""Which replica has read a prompt's beginning before, and so has it in its cache."""

import json
from collections import OrderedDict
from typing import Any, NamedTuple

_CHARACTERS_A_TOKEN = 4  # A router has no tokenizer.
_BLOCK_TOKENS = 32
_BLOCK = _BLOCK_TOKENS * _CHARACTERS_A_TOKEN
_MAX_BLOCKS = 1024  # Of one prompt.
_REMEMBERED_BLOCKS = 8192  # For one replica.
_USUAL_ANSWER_TOKENS = 256
_READ_FOR_ONE_WRITTEN = 8  # About so many of a prompt's tokens are read in the time that it takes to write one.


class Hint(NamedTuple):
    """What a router can tell of a request before a worker has read it."""

    prompt_tokens: int
    cost: int  # Of reading the prompt and writing the answer, in tokens of a prompt.
    blocks: list[int]  # Each digest covers the prompt up to there.


def hint_for(body: dict[str, Any], salt: str) -> Hint:
    """For a body of OpenAI's API, which has yet to be checked. Requests share a cache only with the same `salt`."""
    prompt = body.get("messages") or body.get("prompt")
    text = json.dumps([body.get("tools"), prompt or body.get("input") or body.get("documents")], ensure_ascii=False)
    tokens, blocks = len(text) // _CHARACTERS_A_TOKEN, [hash(salt)]
    if not prompt:
        return Hint(tokens, tokens, [])
    for start in range(0, min(len(text) - _BLOCK + 1, _MAX_BLOCKS * _BLOCK), _BLOCK):
        blocks.append(hash((blocks[-1], text[start : start + _BLOCK])))
    longest = body.get("max_completion_tokens") or body.get("max_tokens")
    answer = min(longest, _USUAL_ANSWER_TOKENS) if isinstance(longest, int) and longest > 0 else _USUAL_ANSWER_TOKENS
    return Hint(tokens, tokens + answer * _READ_FOR_ONE_WRITTEN, blocks[1:])


class Prefixes:
    """Those that were last sent to one replica."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def unread_tokens(self, hint: Hint) -> int:
        known = next((count for count, each in enumerate(hint.blocks) if each not in self._blocks), len(hint.blocks))
        return hint.prompt_tokens - known * _BLOCK_TOKENS

    def add(self, hint: Hint) -> None:
        for block in reversed(hint.blocks):  # So that a prompt is forgotten from its end.
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > _REMEMBERED_BLOCKS:
            self._blocks.popitem(last=False)
