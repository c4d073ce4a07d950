"""`Engine`."""

import contextlib
import os
import pkgutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import psutil
import torch
from torch import Tensor

from ..graph.paging import PAGE
from ..storage import Contents, read_archive, write_archive
from . import FORMAT, VERSION
from .pages import PagePool, pages_for
from .programs import Programs
from .prompts import PromptReader
from .scheduler import MAX_RUNNING, Scheduler
from .sequences import Sequence
from .settings import Settings
from .steps import Stepper
from .streams import Stream, result_of
from .text import Tokenizer

_USUAL_CACHE_BYTES = 1 << 30


class Engine:
    """Generates from a causal or encoder-decoder model of transformers. Calls that overlap share their steps.

    The engine has weights of its own, and the model is left as it was. `options` are those of the backend.
    """

    def __init__(
        self,
        model: Any,
        options: Mapping[str, Any] | None = None,
        cache_bytes: int | None = None,
        tokenizer: Any = None,
        *,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        from ..options import parse_options
        from .building.build import build

        _require_bytes(cache_bytes)
        own = None if tokenizer is None else Tokenizer.from_transformers(tokenizer)
        self._start(build(model, parse_options(options), cache_dtype), own, cache_bytes)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        options: Mapping[str, Any] | None = None,
        cache_bytes: int | None = None,
        *,
        dtype: torch.dtype | None = None,
        cache_dtype: torch.dtype | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        """With the checkpoint's tokenizer, and in its own type. The result is kept, so a second start only loads."""
        from .pretrained import Checkpoint

        _require_bytes(cache_bytes)
        checkpoint = Checkpoint(name_or_folder, revision, trust_remote_code, dtype)
        if (path := checkpoint.cached_path(options, cache_dtype)) and (contents := checkpoint.recall(path)):
            return cls._from_contents(contents, cache_bytes)
        model, tokenizer = checkpoint.read(options)
        engine = cls(model, options, None, tokenizer, cache_dtype=cache_dtype)
        del model, tokenizer
        if path and checkpoint.keep(path, engine.save):
            return cls.load(path, cache_bytes)
        engine._start(engine._programs, engine._reader.tokenizer, cache_bytes)
        return engine

    @classmethod
    def load(cls, path: str | os.PathLike[str], cache_bytes: int | None = None) -> Self:
        """Maps what `save` wrote. The file holds code that this process will run: load only what you trust."""
        _require_bytes(cache_bytes)
        return cls._from_contents(read_archive(path, FORMAT, VERSION)[0], cache_bytes)

    @classmethod
    def _from_contents(cls, contents: Contents, cache_bytes: int | None) -> Self:
        tokenizer = Tokenizer(contents.section("tokenizer")) if "tokenizer" in contents.manifest else None
        engine = cls.__new__(cls)
        engine._start(Programs.from_contents(contents), tokenizer, cache_bytes)
        return engine

    def _start(self, programs: Programs, tokenizer: Tokenizer | None, cache_bytes: int | None) -> None:
        self._programs, description = programs, programs.description
        self._page_bytes = description.page_elements * pkgutil.resolve_name(description.cache_dtype).itemsize
        longest = pages_for(description.context) + pages_for(description.max_source)
        if cache_bytes is None:
            memory = (
                torch.cuda.mem_get_info(programs.device)[0]
                if programs.device.type == "cuda"
                else psutil.virtual_memory().total
            )
            cache_bytes = min(max(_USUAL_CACHE_BYTES, longest * self._page_bytes), memory // 4)
        if not (pages := min(cache_bytes // self._page_bytes, MAX_RUNNING * longest)):
            raise ValueError(
                f"cache_bytes is {cache_bytes:,}, and one page of {PAGE} tokens takes {self._page_bytes:,}."
            )
        self._reader = PromptReader(description, tokenizer)
        self._scheduler = Scheduler(Stepper(programs, pages), PagePool(pages))

    def __repr__(self) -> str:
        return f"<Engine of {self._programs.description.architecture}, with a cache of {self.cache_tokens:,} tokens>"

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its result may have together."""
        return self._programs.description.context

    @property
    def has_chat_template(self) -> bool:
        return bool(self._reader.tokenizer and self._reader.tokenizer.contents.manifest["template"])

    @property
    def cache_tokens(self) -> int:
        """Those that the cache can hold."""
        return self._scheduler.pool.count * PAGE

    @property
    def free_cache_tokens(self) -> int:
        """Those of the pages that no running sequence holds."""
        return self._scheduler.pool.free * PAGE

    @property
    def steps(self) -> int:
        """Those that it has run. While this grows, a stream that is silent only waits for its turn."""
        return self._scheduler.steps

    def claim_memory(self) -> None:
        """Takes all of the cache's memory now, so that the process does not grow while the cache fills."""
        self._scheduler.claim_memory()

    def save(self, path: str | os.PathLike[str]) -> None:
        if (stored := self._programs.contents) is None:
            raise ValueError("Only an engine that runs C++ on the CPU can be saved.")
        contents = Contents(dict(stored.manifest), dict(stored.tensors))
        if self._reader.tokenizer and "tokenizer" not in contents.manifest:
            contents.add_section("tokenizer", self._reader.tokenizer.contents)
        write_archive(Path(path), FORMAT, VERSION, contents, "block_checksums")

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
        draft: str | None = "lookup",
        **more: Any,
    ) -> Any:
        """A list of results for a list of prompts, and one for one. docs/generating/index.md has the other settings.

        Token ids give the new ids, with the one that stopped them. Text, chat messages and audio give text.
        """
        settings = Settings.of(
            self._programs.description, max_new_tokens, temperature, top_p, top_k, seed, stop_ids, draft, **more
        )
        prompts = list(prompts) if hasattr(prompts, "__next__") else prompts
        is_single = self._reader.is_single(prompts)
        with contextlib.ExitStack() as stack:
            streams = self._submit(
                stack, [self._reader.read(each, settings) for each in ([prompts] if is_single else prompts)]
            )
            results = list(map(result_of, streams))
        return results[0] if is_single else results

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
        draft: str | None = "lookup",
        **more: Any,
    ) -> Stream:
        """As `generate`, piece by piece. The sequence starts at once, and runs until it ends or is closed."""
        settings = Settings.of(
            self._programs.description, max_new_tokens, temperature, top_p, top_k, seed, stop_ids, draft, **more
        )
        [stream] = self._submit(contextlib.ExitStack(), [self._reader.read(prompt, settings)])
        return stream

    def logits(self, ids: Any, source: Any = None) -> Tensor:
        """float32 [len(ids), vocabulary]. For an encoder-decoder model, `ids` are the decoder's."""
        description = self._programs.description
        if (source is None) == bool(description.max_source):
            raise TypeError("logits takes a source for an encoder-decoder model, and for no other.")
        settings = Settings(description, 0, draft=None)
        sequence = Sequence(self._reader.ids(ids, description.context)[0], settings)
        if source is not None:
            encoded, _ = self._reader.read(source, settings)
            sequence.source, sequence.source_length = encoded.source, encoded.source_length
        with torch.inference_mode(False):  # The engine's thread writes to it.
            sequence.logits = torch.empty(
                len(sequence.tokens), description.vocabulary, dtype=torch.float32, device="cpu"
            )
        with contextlib.ExitStack() as stack:
            result_of(*self._submit(stack, [(sequence, None)]))
        return sequence.logits

    def _submit(self, stack: contextlib.ExitStack, prompts: list[tuple[Sequence, Tokenizer | None]]) -> list[Stream]:
        for sequence, _ in prompts:
            # The last new token is never computed.
            tokens = max(sequence.limit - 1, sequence.prompt_length)
            if (pages := pages_for(tokens) + pages_for(sequence.source_length)) > self._scheduler.pool.count:
                raise ValueError(
                    f"The prompt and max_new_tokens need a cache of {pages * PAGE:,} tokens, and this one holds "
                    f"{self.cache_tokens:,}. Ask for fewer, or give cache_bytes={pages * self._page_bytes} or more."
                )
            if sequence.limit <= sequence.prompt_length and sequence.logits is None:
                sequence.end("length")
        streams = [stack.enter_context(Stream(self._scheduler, *each)) for each in prompts]
        self._scheduler.submit([sequence for sequence, _ in prompts])
        return streams


def _require_bytes(cache_bytes: object) -> None:
    if cache_bytes is not None and (
        isinstance(cache_bytes, bool) or not isinstance(cache_bytes, int) or cache_bytes <= 0
    ):
        raise ValueError(f"cache_bytes takes a whole number above 0, not {cache_bytes!r}.")
