"""OpenAI's own client and LangChain, on one server with a model for each task."""

import contextlib
import io
import json
import os
import random
import signal
import socket
import time
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest
import torch
import transformers
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.serving.harness import key, serving
from torchkiln.serving import Context
from torchkiln.serving.handlers.hf.batching import LengthBatcher, by_length

pytestmark = [pytest.mark.slow, pytest.mark.long]

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CHAT, RERANKER, LISTENER = "./chat", "reranker", "listener"
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def shrink(source, kind, folder, **sizes):
    """Random weights, with the real tokenizer and templates."""
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.from_pretrained(source, **sizes), dtype=torch.float32).eval()
    if model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(source)
    model.save_pretrained(folder)
    (reader := transformers.AutoProcessor.from_pretrained(source)).save_pretrained(folder)
    return model, reader


@contextlib.contextmanager
def openai_server(folder):
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    small["initializer_range"] = 0.3
    chat = small | {"num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 4096}
    whisper = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 1), ("ffn_dim", 64), ("attention_heads", 2)]
    }
    made = {
        "chat": shrink("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, folder / CHAT, **chat),
        "listener": shrink(
            "openai/whisper-tiny",
            transformers.AutoModelForSpeechSeq2Seq,
            folder / LISTENER,
            d_model=64,
            max_target_positions=16,
            init_std=0.3,
            **whisper,
        ),
    }
    shrink(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        transformers.AutoModelForSequenceClassification,
        folder / RERANKER,
        **small,
    )
    arguments = [word for each in (CHAT, EMBEDDER, RERANKER, LISTENER) for word in ("--hf", each)]
    with serving(folder, *arguments, "--set", "job_queue_size=4") as client:
        client.folder, client.made = folder, made
        client.inference.headers.update(inference := key(folder, "inference"))
        client.management.headers.update(key(folder, "management"))
        client.access = {"base_url": f"{client.inference.base_url}/v1", "api_key": inference["Authorization"][7:]}
        with openai.OpenAI(**client.access, max_retries=0) as client.openai:
            yield client


def say(server, **more):
    return server.openai.chat.completions.create(**{"model": CHAT, "messages": HELLO, "max_tokens": 8} | more)


def text(server, **more):
    return say(server, **more).choices[0].message.content


def gauge(server, name):
    lines = server.metrics.get("/metrics", params={"name[]": name}).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def chats_as_transformers_does(server):
    model, tokenizer = server.made["chat"]
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    ids = model.generate(prompt, max_new_tokens=8, do_sample=False)
    expected, scores = ids[0, prompt.shape[1] :], model(ids).logits[0, prompt.shape[1] - 1 : -1].log_softmax(-1)
    answer = say(server, temperature=0, logprobs=True, top_logprobs=2)
    [choice], usage = answer.choices, answer.usage
    assert (choice.message.content, choice.finish_reason, answer.model) == (tokenizer.decode(expected), "length", CHAT)
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt.shape[1], 8)
    tops = [[each.logprob for each in token.top_logprobs] for token in choice.logprobs.content]
    torch.testing.assert_close(torch.tensor(tops), scores.topk(2).values, atol=2e-2, rtol=0)
    plain = server.openai.completions.create(model=CHAT, prompt=prompt[0].tolist(), max_tokens=8, temperature=0)
    assert plain.choices[0].text == choice.message.content


def streams_what_it_would_have_answered(server):
    whole = say(server, seed=1, n=2)
    *chunks, last = say(server, seed=1, n=2, stream=True, stream_options={"include_usage": True})
    for index, choice in enumerate(whole.choices):
        own = [each.choices[0] for each in chunks if each.choices[0].index == index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "length")
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert (last.choices, last.usage.completion_tokens) == ([], 16)


def stops_at_a_string_that_spans_tokens(server):
    whole = text(server, temperature=0)
    stop, expected = whole[8:20], whole[: whole.index(whole[8:20])]
    [choice] = say(server, temperature=0, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    assert (
        "".join(each.choices[0].delta.content for each in say(server, temperature=0, stop=[stop], stream=True))
        == expected
    )


def honours_bias_and_penalties(server):
    [token] = server.made["chat"][1].encode(" cat")
    assert text(server, temperature=0, logit_bias={token: 100}) == " cat" * 8
    lightly = {"temperature": 0, "logit_bias": {token: 16}, "max_tokens": 16}
    assert text(server, **lightly, frequency_penalty=2).count(" cat") < text(server, **lightly).count(" cat")


def keeps_even_a_random_model_to_a_schema(server):
    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=8)
        legs: int = pydantic.Field(ge=0, le=8)
        is_tame: bool

    answer = server.openai.chat.completions.parse(model=CHAT, messages=HELLO, response_format=Pet, n=4, seed=0)
    assert [type(each.message.parsed) for each in answer.choices] == [Pet] * 4
    assert say(server, messages=[*HELLO, answer.choices[0].message, *HELLO]).usage.completion_tokens == 8


def calls_tools_and_reads_their_results(server):
    asked = {"tools": [WEATHER], "tool_choice": "required", "max_tokens": 100, "seed": 0}
    [choice] = say(server, **asked).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    with server.openai.chat.completions.stream(model=CHAT, messages=HELLO, **asked) as stream:
        assert (
            stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments == call.function.arguments
        )
    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    assert say(server, messages=history, tools=[WEATHER]).usage.completion_tokens == 8


def holds_only_a_strict_tool_to_every_keyword(server):
    def call(**function):
        tool = {"type": "function", "function": {"name": "f", **function}}
        return say(server, tools=[tool], tool_choice=tool, max_tokens=100).choices[0].message.tool_calls[0].function

    unique = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True, "maxItems": 0}}}
    assert call(parameters=unique).name == "f" and call(parameters={}).arguments == "{}"
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        call(parameters=unique, strict=True)


def neither_repeats_nor_drops_broken_characters(server):
    half, _ = server.made["chat"][1].encode("\U0001f600")[:2]
    [cat] = server.made["chat"][1].encode(" cat")
    for prompt, token, expected in (
        ("bad \ufffd", cat, " cat cat"),
        ([cat, half], cat, " cat cat"),
        ("a", half, "\ufffd" * 2),
    ):
        answer = server.openai.completions.create(model=CHAT, prompt=prompt, max_tokens=2, logit_bias={token: 100})
        assert answer.choices[0].text == expected


def stops_more_choices_than_run_at_once(server):
    [cat] = server.made["chat"][1].encode(" cat")
    answer = say(server, n=70, stop="cat cat", logit_bias={cat: 100}, max_tokens=4000)
    assert {each.message.content for each in answer.choices} == {" "} and answer.usage.completion_tokens == 140


def refuses_what_it_cannot_honour(server):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    unknown_type = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "colour"}}}
    for more, cause in [
        ({"prediction": {"type": "content", "content": "a"}}, "prediction is not supported"),
        ({"messages": picture}, "Only parts of the type"),
        ({"temperature": 3}, "temperature"),
        ({"max_tokens": 5000}, "The context holds 4,096"),
        ({"messages": [{"role": "user", "content": "x" * 10**6}]}, "far past the context"),
        ({"logit_bias": {10**6: 1}}, "outside the vocabulary"),
        ({"response_format": unknown_type}, "cannot be kept to"),
        ({"model": EMBEDDER}, "answers at /v1/embeddings"),
        ({"stream": True, "top_logprobs": 1}, "needs logprobs"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause) as refusal:
            say(server, **more)
        assert refusal.value.type == "invalid_request_error"
    with pytest.raises(openai.NotFoundError, match=f"This server has {CHAT}") as refusal:
        say(server, model="gpt-4")
    assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="wrong").models.list()
    too_large = server.inference.post("/v1/embeddings", content=b" " * (27 << 20))
    assert (too_large.status_code, list(too_large.json())) == (413, ["error"])


def lists_the_models_as_they_were_typed(server):
    assert [each.id for each in server.openai.models.list()] == [CHAT, EMBEDDER, RERANKER, LISTENER]
    assert server.openai.models.retrieve(EMBEDDER).id == EMBEDDER


def reuses_a_prefix(server):
    long = [{"role": "user", "content": "Once more. " * 40}]
    first, second = (say(server, messages=long).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < 64 < 128 <= second.prompt_tokens_details.cached_tokens
    server.management.get("/token?type=inference", headers=key(server.folder, "API")).raise_for_status()
    server.inference.headers.update(renewed := key(server.folder, "inference"))
    server.openai.api_key = server.access["api_key"] = renewed["Authorization"][7:]
    assert say(server, messages=long).usage.prompt_tokens_details.cached_tokens == 0


def embeds_as_sentence_transformers_does(server):
    generator, model = random.Random(0), SentenceTransformer(EMBEDDER)
    words = "the", "kiln", "fires", "clay", "until", "hard", "Straße", "東京"
    texts = [" ".join(generator.choices(words, k=generator.choice([1, 3, 9, 40, 150]))) for _ in range(24)]
    expected = model.encode(texts)
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(
            lambda n: server.openai.embeddings.create(model=EMBEDDER, input=texts[n : n + 6]), range(0, 24, 6)
        )
    np.testing.assert_allclose([each.embedding for answer in answers for each in answer.data], expected, atol=1e-4)
    one = server.openai.embeddings.create(model=EMBEDDER, input=texts[0], encoding_format="float")
    np.testing.assert_allclose(one.data[0].embedding, expected[0], atol=1e-4)
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] is longer than the 256 tokens"):
        server.openai.embeddings.create(model=EMBEDDER, input=["a", "a " * 300])
    cut = server.openai.embeddings.create(model=EMBEDDER, input="a " * 300_000, extra_body={"truncate": True})
    np.testing.assert_allclose(cut.data[0].embedding, model.encode("a " * 300), atol=1e-4)
    langchain = OpenAIEmbeddings(model=EMBEDDER, **server.access, check_embedding_ctx_length=False)
    np.testing.assert_allclose(langchain.embed_documents(texts), expected, atol=1e-4)


def reranks_as_the_cross_encoder_does(server):
    query, documents = "what is a kiln", ["an oven for clay", "a kind of bird that lives near the sea", "fire"]
    expected = CrossEncoder(str(server.folder / RERANKER)).predict([(query, each) for each in documents])
    body = {"model": RERANKER, "query": query, "documents": documents, "top_n": 2}
    results = server.inference.post("/v1/rerank", json=body).json()["results"]
    assert [each["index"] for each in results] == np.argsort(-expected)[:2].tolist()
    np.testing.assert_allclose([each["relevance_score"] for each in results], -np.sort(-expected)[:2], atol=1e-3)


def transcribes_as_transformers_does(server):
    samples = (np.random.default_rng(0).normal(size=16_000) * 3000).astype("<i2")
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    model, processor = server.made["listener"]
    features = processor(samples / 32768, sampling_rate=16_000, return_tensors="pt").input_features
    expected = processor.batch_decode(
        model.generate(features, language="en", max_new_tokens=12), skip_special_tokens=True
    )
    create = server.openai.audio.transcriptions.create
    assert create(model=LISTENER, file=("a.wav", file.getvalue()), language="en").text == expected[0].strip() != ""
    with pytest.raises(openai.BadRequestError, match="no audio"):
        create(model=LISTENER, file=("a.wav", b"RIFF and no more"))


def serves_langchain(server):
    class Answer(pydantic.BaseModel):
        is_sure: bool

    model = ChatOpenAI(model=CHAT, **server.access, temperature=0, max_tokens=8)
    expected = text(server, temperature=0)
    assert model.invoke("Hello").content == "".join(each.content for each in model.stream("Hello")) == expected
    model = ChatOpenAI(model=CHAT, **server.access)
    assert isinstance(model.with_structured_output(Answer).invoke("Hello"), Answer)
    assert model.bind_tools([WEATHER], tool_choice="weather").invoke("Hello").tool_calls[0]["name"] == "weather"


def endless(server, **more):
    return say(server, stream=True, max_tokens=4000, extra_body={"ignore_eos": True}, **more)


def frees_the_cache_when_clients_leave_and_refuses_past_its_queue(server):
    with contextlib.ExitStack() as streams:
        for _ in range(3):
            next(streams.enter_context(endless(server)))
        os.kill(worker := server.pids("chat")[0], signal.SIGSTOP)
        streams.callback(os.kill, worker, signal.SIGCONT)
        body = json.dumps({"model": CHAT, "messages": HELLO}).encode()
        for _ in range(61 + 4):
            connection = streams.enter_context(socket.create_connection(("127.0.0.1", server.inference.base_url.port)))
            head = f"POST /v1/chat/completions HTTP/1.1\r\nAuthorization: Bearer {server.access['api_key']}\r\n"
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        server.wait_for(lambda: server.waiting("chat") == 4)
        with pytest.raises(openai.RateLimitError, match="4 requests wait"):
            say(server)
    server.wait_for(lambda: text(server) is not None and gauge(server, "kiln_cache_usage_ratio") == 0)
    assert gauge(server, "kiln_time_to_first_token_seconds_count") > 0
    assert gauge(server, "kiln_time_between_tokens_seconds_count") > 0


def ends_a_killed_workers_streams_with_an_error(server):
    with endless(server) as stream, ThreadPoolExecutor() as pool:
        next(stream)
        os.kill(worker := server.pids("chat")[0], signal.SIGSTOP)
        unstarted = pool.submit(say, server)
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="Worker died"):
            list(stream)
    assert unstarted.result().usage.completion_tokens == 8


CHECKS = [
    lists_the_models_as_they_were_typed,
    chats_as_transformers_does,
    streams_what_it_would_have_answered,
    stops_at_a_string_that_spans_tokens,
    honours_bias_and_penalties,
    keeps_even_a_random_model_to_a_schema,
    calls_tools_and_reads_their_results,
    holds_only_a_strict_tool_to_every_keyword,
    neither_repeats_nor_drops_broken_characters,
    stops_more_choices_than_run_at_once,
    refuses_what_it_cannot_honour,
    reuses_a_prefix,
    embeds_as_sentence_transformers_does,
    reranks_as_the_cross_encoder_does,
    transcribes_as_transformers_does,
    serves_langchain,
    frees_the_cache_when_clients_leave_and_refuses_past_its_queue,
    ends_a_killed_workers_streams_with_an_error,
]


def test_openais_api(tmp_path, subtests):
    """One test, since each of pytest's processes would otherwise start such a server."""
    with openai_server(tmp_path) as server:
        for check in CHECKS:
            with subtests.test(check.__name__):
                check(server)
        assert "Traceback" not in server.server.log, server.server.log


def test_a_small_request_passes_a_large_one_which_shows_signs_of_life():
    order, signs, context = [], [], Context("m", ".", {})
    context.on_progress = lambda: signs.append(len(order))
    batcher = LengthBatcher(lambda batch: time.sleep(0.03) or order.extend(batch) or batch)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(batcher.map, range(20), [2048] * 20, context)
        while not order:
            time.sleep(0.001)
        assert batcher.map(["small"], [3]) == ["small"] and not large.done()
    assert large.result() == list(range(20)) and signs


@pytest.mark.parametrize("seed", range(5))
def test_batches_by_length_cover_all_texts_and_pad_little(seed):
    generator = random.Random(seed)
    lengths = sorted(min(round(generator.lognormvariate(3, 1)) + 2, 512) for _ in range(256))
    batches = [lengths[part] for part in by_length(lengths)][::-1]
    assert [each for batch in batches for each in batch] == lengths
    assert sum(len(batch) * batch[-1] for batch in batches) < 1.15 * sum(lengths)
