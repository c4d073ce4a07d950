"""Chat and completions. Each request's sequences join the running engine, and leave it when their client does."""

import contextlib
import json
import threading
import time
from typing import Any

import jinja2
import transformers

from torchkiln.torch_ext import Engine

from ..context import Context, send_intermediate_predict_response
from ..metrics import MetricTypes
from .choices import Calls, Choice
from .grammars import Grammars
from .parameters import MAX_CHOICES, Chat, Completion, Generation, Refusal
from .responses import ChatShape, CompletionShape, Fields
from .tools import callable_tools, template_arguments

_MAX_CHARACTERS_A_TOKEN = 64  # A longer prompt is refused without being read.
# Tokens that come faster than this share a write. Each write takes the cores from a step, at up to a tenth of its time.
_PACE_SECONDS = 0.03
_LOOK_SECONDS = 0.25
_AS_IN_ENGINE = {"temperature", "top_p", "top_k", "min_p", "logit_bias"}
_AS_IN_ENGINE |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}


class Generator:
    def __init__(self, source: str, name: str, options: dict[str, Any], config: Any) -> None:
        self._name, self._has_source = name, config.is_encoder_decoder
        self._engine = Engine.from_pretrained(source, options)
        self._engine.claim_memory()  # Placement and memory limits go by what a worker has once it is ready.
        self._tokenizer, self._tokenizing = transformers.AutoTokenizer.from_pretrained(source), threading.Lock()
        self._grammars = Grammars(self._tokenizer, config.get_text_config().vocab_size)
        self._engine.generate(self._encode("Hello", is_plain=True), max_new_tokens=2)  # It maps the weights in.
        if self._tokenizer.chat_template:
            self._render(Chat.read({"messages": [{"role": "user", "content": "Hello"}]}))

    def chat(self, body: Any, context: Context) -> Any:
        given, started = Chat.read(body), time.perf_counter()
        if given.top_logprobs and not given.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
        given.max_tokens = min(filter(None, [given.max_completion_tokens, given.max_tokens]), default=None)
        tools = callable_tools(given)
        needs_call = given.tool_choice not in ("auto", "none")
        if needs_call and given.stop:
            raise Refusal("stop would break the tool call that is asked for.", "stop")
        grammar = self._grammars.of(given.response_format, tools, needs_call, given.parallel_tool_calls)
        prompt = self._encode(self._render(given), is_plain=False)
        logprobs = given.top_logprobs if given.logprobs else None
        return self._generate(given, [prompt], grammar, bool(tools), logprobs, context, started)

    def complete(self, body: Any, context: Context) -> Any:
        given, started = Completion.read(body), time.perf_counter()
        if len(given.prompt) * given.n > MAX_CHOICES:
            raise Refusal(f"A request has at most {MAX_CHOICES} choices: its prompts, times n.", "prompt")
        prompts = [self._encode(each, is_plain=True) if isinstance(each, str) else each for each in given.prompt]
        grammar = self._grammars.of(given.response_format, [], False, False)
        return self._generate(given, prompts, grammar, False, given.logprobs, context, started)

    def _render(self, given: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise Refusal(f"{self._name} has no chat template. Use /v1/completions.", "model")
        arguments = template_arguments(given, str(self._tokenizer.chat_template))
        try:
            return str(self._tokenizer.apply_chat_template(**arguments, add_generation_prompt=True, tokenize=False))
        except (jinja2.TemplateError, TypeError) as error:
            raise Refusal(f"The chat template refuses these messages: {error}", "messages") from None

    def _encode(self, text: str, is_plain: bool) -> list[int]:
        if len(text) > self._engine.context * _MAX_CHARACTERS_A_TOKEN:
            message = f"The prompt has {len(text):,} characters, far past the context of {self._engine.context} tokens."
            raise Refusal(message, None, "context_length_exceeded")
        with self._tokenizing:
            return list(self._tokenizer.encode(text, add_special_tokens=is_plain, verbose=False))

    def _generate(
        self,
        given: Generation,
        prompts: list[list[int]],
        grammar: str | None,
        may_call: bool,
        logprobs: int | None,
        context: Context,
        started: float,
    ) -> Any:
        if grammar and (given.ignore_eos or (given.stop and given.response_format.type != "text")):
            raise Refusal("stop and ignore_eos would break the JSON that is asked for.", "stop")
        settings = given.model_dump(include=_AS_IN_ENGINE) | {"logprobs": logprobs}
        settings["stop_ids"] = [self._tokenizer.eos_token_id] if grammar else [] if given.ignore_eos else None
        settings["cache_salt"] = context.get_request_header(0, "authorization") or ""  # Keys share no pages.
        is_chat = isinstance(given, Chat)
        shape = (ChatShape if is_chat else CompletionShape)(
            self._name, None if logprobs is None else self._grammars.spell
        )
        calls: Calls = "never" if not may_call else "anywhere" if given.response_format.type == "text" else "first"
        with contextlib.ExitStack() as stack:
            stack.callback(self._note_cache, context)  # Once its own pages are free.
            choices = []
            for prompt in prompts:
                for number in range(given.n):
                    hook = grammar and self._grammars.hook(grammar, "tools" if may_call else "response_format")
                    seed = None if given.seed is None else given.seed + (number << 64)
                    stream = self._start(prompt, given.max_tokens, seed=seed, allowed_tokens=hook, **settings)
                    context.on_abandoned(stack.enter_context(stream).close)
                    before = [] if is_chat or self._has_source else prompt[-8:]
                    choices.append(Choice(stream, self._tokenizer.backend_tokenizer, before, given.stop, calls))
            self._follow(choices, shape if given.stream else None, context, started)
        usage = _usage(prompts, choices, given.n)
        for name, count in ("prompt", usage["prompt_tokens"]), ("generated", usage["completion_tokens"]):
            context.metrics.add_counter(f"kiln_{name}_tokens_total", count)
        context.metrics.add_counter("kiln_cached_tokens_total", usage["prompt_tokens_details"]["cached_tokens"])
        if not given.stream:
            return shape.whole(choices, usage)
        return (_event(shape.usage_chunk(usage)) if given.stream_options.include_usage else "") + "data: [DONE]\n\n"

    def _start(self, prompt: list[int], max_tokens: int | None, **settings: Any) -> Any:
        engine, read = self._engine, 0 if self._has_source else len(prompt)
        if (max_tokens or 1) > (room := min(engine.context, engine.cache_tokens) - read):
            asked = f"The prompt has {len(prompt):,} tokens" + (
                f", and {max_tokens:,} more are asked for" if max_tokens else ""
            )
            raise Refusal(f"{asked}. The context holds {room + read:,}.", None, "context_length_exceeded")
        try:
            return engine.stream(prompt, max_tokens or room, **settings)
        except ValueError as error:
            raise Refusal(str(error)) from None

    def _follow(self, choices: list[Choice], chunks: CompletionShape | None, context: Context, started: float) -> None:
        """Until all have ended. With `chunks`, their tokens go out as they come."""
        last, is_first = started, True
        while running := [(index, each) for index, each in enumerate(choices) if not each.finish_reason]:
            leader, events = running[0][1], []
            if not is_first:
                leader.stream.join(last + _PACE_SECONDS - time.perf_counter())
            steps = self._engine.steps
            while not leader.stream.poll(_LOOK_SECONDS) and not any(each.stream.poll() for _, each in running):
                if steps != (steps := self._engine.steps):
                    context.keep_alive()
            before = len(leader.stream.ids)
            for index, choice in running:
                for piece in choice.advance():
                    if chunks and (piece.text or piece.tokens or choice.finish_reason or len(choice.pieces) == 1):
                        events.append(_event(chunks.chunk(index, choice)))
            context.keep_alive()
            if events:
                context.set_response_content_type(0, "text/event-stream; charset=utf-8")
                send_intermediate_predict_response(["".join(events)], context.request_ids or {}, "", 200, context)
            now, count = time.perf_counter(), 1 if is_first else len(leader.stream.ids) - before
            name = "kiln_time_to_first_token_seconds" if is_first else "kiln_time_between_tokens_seconds"
            for _ in range(count):
                context.metrics.add_metric(name, (now - last) / count, metric_type=MetricTypes.HISTOGRAM)
            last, is_first = now, False

    def _note_cache(self, context: Context) -> None:
        used = 1 - self._engine.free_cache_tokens / self._engine.cache_tokens
        context.metrics.add_metric("kiln_cache_usage_ratio", used, metric_type=MetricTypes.GAUGE)


def _usage(prompts: list[list[int]], choices: list[Choice], each_prompt: int) -> Fields:
    read, written = sum(map(len, prompts)), sum(len(each.stream.ids) for each in choices)
    cached = sum(each.stream.cached_tokens for each in choices[::each_prompt])
    totals = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return totals | {"prompt_tokens_details": {"cached_tokens": cached}}


def _event(fields: Fields) -> str:
    return f"data: {json.dumps(fields, separators=(',', ':'))}\n\n"
