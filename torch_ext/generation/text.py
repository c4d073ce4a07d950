"""Text to tokens and back, and chat templates. It imports only `tokenizers` and Jinja, which start quickly."""

import datetime
import functools
import importlib.util
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

from ..storage import Contents

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")  # It only marks text for training.


class Tokenizer:
    """It is read when text first needs it."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents

    @classmethod
    def from_transformers(cls, tokenizer: Any) -> Self:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(
                f"Engine takes a tokenizer of transformers that has a tokenizer.json, not a {type(tokenizer).__name__}."
            )
        template = tokenizer.chat_template
        manifest = {
            "template": template.get("default") if isinstance(template, dict) else template,
            "special_tokens": {name: str(each) for name, each in tokenizer.special_tokens_map.items()},
        }
        return cls(Contents.of(manifest, {"json": tokenizer.backend_tokenizer.to_str().encode()}, {}))

    @functools.cached_property
    def _backend(self) -> Any:
        if importlib.util.find_spec("tokenizers") is None:
            raise ImportError("Text needs tokenizers, unlike token ids: pip install tokenizers")
        import tokenizers

        backend = tokenizers.Tokenizer.from_buffer(self.contents.part("json"))
        backend.no_truncation()  # Transformers leaves the settings of its last call there.
        backend.no_padding()
        return backend

    @functools.cached_property
    def _template(self) -> Any:
        """Set up as transformers would. It comes from a checkpoint, so it is sandboxed."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        if not (source := self.contents.manifest["template"]):
            raise ValueError("This model has no chat template, so its prompts are text or token ids.")
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        jinja.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.datetime.now().strftime(form),
        }
        return jinja.from_string(
            _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        )

    def encode(self, prompt: Any) -> list[int]:
        """A text, or chat messages."""
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        text.encode()  # For the clear error about a lone surrogate.
        ids: list[int] = self._backend.encode(text, add_special_tokens=text is prompt).ids
        return ids

    def _render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        import jinja2

        for message in messages:
            if (
                not isinstance(message, Mapping)
                or "role" not in message
                or not message.keys() & {"content", "tool_calls"}
            ):
                raise ValueError(f"A chat message is a dict with a 'role' and a 'content', not {message!r:.80}.")
        given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return str(self._template.render(self.contents.manifest["special_tokens"] | given))
        except (jinja2.TemplateError, TypeError) as error:
            _refuse(str(error))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=True))


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"The chat template refuses these messages: {message}")


class Detokenizer:
    """A token's text depends on those around it, so each is decoded behind the last that gave any."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode, self._ids, self._shown = tokenizer.decode, list[int](), 0

    def add(self, ids: Sequence[int], is_last: bool) -> str:
        """The new text. Bytes of an incomplete character wait for the rest."""
        self._ids += ids
        before, text = self._decode(self._ids[: self._shown]), self._decode(self._ids)
        if len(text) <= len(before) or (text.endswith(_INCOMPLETE) and not is_last):
            return ""
        self._ids = self._ids[self._shown :]
        self._shown = len(self._ids)
        return text[len(before) :]
