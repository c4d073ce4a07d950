"""An answer does not depend on what shared its batch. An instance's runner is given the batches, in this process."""

import io
import itertools
import json
import sys
import tempfile
import textwrap

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

from torchkiln.serving.instance.runner import Runner
from torchkiln.serving.transport import wire

NUMBERS = itertools.count()
SUBCLASS = """
import torch
from torchkiln.serving import *

calls = []


class Own({base}):
    device = "cpu"

    def initialize(self, context):
        pass

    def model(self, x):
        calls.append(len(x) if x.ndim else 1)
        return {output}
"""


class Instance:
    def __init__(self, recipe, ledger, is_idempotent):
        self.ledger, self.sent, self.next_number = ledger, [], 1
        self.runner = Runner(wire.Launch(recipe, (), 1, None, False, is_idempotent), ledger, self.sent.append)
        self.module = sys.modules.get(recipe.handler.removesuffix(".py"))

    def run(self, *bodies, kind="predict"):
        """Each request's status and answer."""
        parts = [
            ("", each) if isinstance(each, bytes) else ("application/json", json.dumps(each).encode())
            for each in bodies
        ]
        results = self.runner.run(
            wire.Batch(self.next_number, [wire.Request("id", kind, {}, [("body", *each)]) for each in parts])
        )
        replies = dict(enumerate(results.replies, self.next_number))
        self.next_number, self.call_sizes = self.next_number + len(bodies), results.call_sizes
        for chunks in self.sent:
            replies |= {
                number: each for number, each in chunks.replies.items() if chunks.are_last and number in replies
            }
        return [(each.status, each.body.decode()) for each in replies.values()]

    def answers_alike(self, *bodies, kind="predict"):
        """Returns the statuses."""
        together = self.run(*bodies, kind=kind)  # Before the handler has learned anything from lone requests.
        alone = [self.run(body, kind=kind)[0] for body in bodies]
        assert together == alone == self.run(*bodies[::-1], kind=kind)[::-1] == self.run(*bodies, kind=kind)
        return [status for status, _ in alone]


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in "path", "meta_path":
        monkeypatch.setattr(sys, name, getattr(sys, name)[:])
    with tempfile.TemporaryFile() as memory:
        memory.truncate(wire.SHARED_BYTES + 4096)
        ledger = wire.Ledger(memory.fileno())

    def load(source=None, handler=None, envelope=None, is_idempotent=None, **entries):
        if source:
            (tmp_path / (handler := f"batched{next(NUMBERS)}.py")).write_text(source)
        names = "m", "1", str(tmp_path), {"model": entries}, "{}", handler, envelope
        return Instance(wire.Recipe(*names, 16, None, [], [], [], [], True, True, 1 << 30, []), ledger, is_idempotent)

    yield load
    ledger.close()


def subclass(output="x", base="BaseHandler", more=""):
    return SUBCLASS.format(base=base, output=output) + textwrap.indent(more, "    ")


def tensors(data, datatype="FP32", name="x"):
    return {"inputs": [{"name": name, "datatype": datatype, "shape": np.shape(data), "data": data}]}


def picture(width, shade=0, mode="RGB"):
    Image.new("L", (width, 4), shade).convert(mode).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    "more",
    [
        "",
        "def preprocess(self, data): return super().preprocess(data) * 1",
        "def handle(self, data, context): return self.postprocess(self.inference(self.preprocess(data)))",
    ],
)
def test_json_of_any_dtype_and_shape_beside_what_is_malformed(load, more):
    instance = load(subclass(more=more))
    good = [16777217, 3], [0.5, 1.5], [True, False], [1, 2], [[1, 2]], [1, 2, 3], 7, [], b"[4, 5]"
    bad = [[1], 2], "text", [2**63, 1], [1e39, 1.0], [None, 1], b"\0\1"
    assert instance.answers_alike(*good, *bad) == [200] * len(good) + [400] * len(bad)
    assert max(instance.call_sizes) == 3 and sum(instance.module.calls) == 4 * len(good)
    assert [json.loads(text) for _, text in instance.run(good[0], good[-1])] == [[16777217, 3], [4, 5]]


def test_an_override_that_edits_its_rows_is_obeyed_in_a_batch(load):
    more = "def preprocess(self, data):\n for row in data: row['body'].append(9)\n return super().preprocess(data)"
    assert load(subclass(more=more)).answers_alike([1], [2], [3]) == [200] * 3


@pytest.mark.parametrize("call", ["handle(data, context)", "postprocess(service.inference(service.preprocess(data)))"])
def test_a_handler_that_a_function_keeps_in_a_global(load, call):
    function = f"""
service = Own()

def handle(data, context):
    if data:
        for row in data:
            row["body"].append(9)
        return service.{call}
"""
    instance = load(subclass() + function)
    assert instance.answers_alike([16777217], [0.5], [1, 2], [3], [None]) == [200] * 4 + [400]
    assert max(instance.call_sizes) == 2


def test_a_chunk_goes_to_the_request_whose_id_it_names(load):
    instance = load("""
from ts.handler_utils.utils import send_intermediate_predict_response

def handle(data, context):
    for place, row in enumerate(data or ()):
        send_intermediate_predict_response([row["body"]], {0: context.get_request_id(place)}, "", 200, context)
    return data and ["end"] * len(data)
""")
    batch = [wire.Request(text, "predict", {}, [("body", "", text.encode())]) for text in "ab"]
    assert [reply.body for reply in instance.runner.run(wire.Batch(1, batch)).replies] == [b"end"] * 2
    assert [(n, reply.body) for each in instance.sent for n, reply in each.replies.items()] == [(1, b"a"), (2, b"b")]


def test_a_preprocess_of_its_own_gets_whole_batches(load):
    instance = load(
        subclass(more="def preprocess(self, data): return torch.tensor([len(row['body']) for row in data])")
    )
    assert instance.answers_alike([1], [0.5, 2], "abc") == [200] * 3 and instance.call_sizes == [3]


@pytest.mark.parametrize("output", ["x.squeeze()", "x[:, :1].squeeze()"])
def test_a_model_that_squeezes_its_batch_of_one_away(load, output):
    assert load(subclass(output)).answers_alike([1, 2], [3, 4], [5, 6]) == [200] * 3


@pytest.mark.parametrize(
    ("output", "is_shared"),
    [
        ("x", True),
        ("[x, x + 1]", True),
        ("x, x + 1", True),
        ("{'a': x, 'b': [x, x]}", True),
        ("x.sum()", False),
        ("x, torch.ones(3)", False),
    ],
)
def test_tensors_of_any_datatype_and_shape(load, output, is_shared):
    instance = load(subclass(output))
    good = [tensors([[1.5, 2]]), tensors([[3, 4], [5, 6]]), tensors([[7, 8]]), tensors([[2**40, 1]], "INT64")]
    good += tensors([[1, 2, 3]]), tensors([1, 2]), tensors(1), tensors([[1, 2]], name="data"), [1, 2]
    statuses = instance.answers_alike(*good, tensors(["a"], "BYTES"), tensors([0.5], "INT8"), kind="tensors")
    assert statuses[:8] == [200] * 8 and statuses[-2:] == [400, 400]
    instance = load(subclass(output))
    instance.answers_alike(*good[:3], kind="tensors")
    assert instance.call_sizes == ([3] if is_shared else [1, 1, 1])


def test_vectors_are_not_joined_into_a_longer_one(load):
    instance = load(subclass("x.softmax(-1)"))
    assert instance.answers_alike(*(tensors([1, n]) for n in range(3)), kind="tensors") == [200] * 3


def test_a_function_is_not_given_arrays_that_numpy_would_convert(load):
    instance = load("import numpy\ndef handle(rows, _): return rows and list(numpy.stack([row['x'] for row in rows]))")
    bodies = tensors([2**53 + 1], "INT64"), tensors([0.5]), tensors([1], "INT64")
    assert instance.answers_alike(*bodies, kind="tensors") == [200] * 3 and instance.call_sizes == [2, 1]


@pytest.mark.parametrize("envelope", ["json", "kserve"])
@pytest.mark.parametrize("is_built_in", [False, True])
def test_envelopes(load, tmp_path, envelope, is_built_in):
    torch.jit.script(torch.nn.Identity()).save(tmp_path / "model.pt")
    instance = load(None if is_built_in else subclass(), "base_handler", envelope, serializedFile="model.pt")
    groups = [[16777217]], [[0.5]], [[1], [2]], [[3]], [[1], [2.5]], [], [[1], [2, 3]], ["text"]
    statuses = instance.answers_alike(*({"instances": each} for each in groups), {"wrong": 1})
    assert statuses == [200] * 6 + [400] * 3 and max(instance.call_sizes) == 2 + is_built_in


@pytest.mark.parametrize("results", ["[0, *data]", "[context.set_response_status(201, '', 0) for _ in data]", "[{1}]"])
def test_an_envelope_around_a_handler_that_miscounts_or_uses_the_context(load, results):
    instance = load(f"def handle(data, context): return data and {results}", envelope="kserve")
    assert len(set(instance.answers_alike(*({"instances": [1] * count} for count in (2, 3, 2))))) == 1


@pytest.mark.parametrize("kind", ["predict", "tensors"])
def test_images_of_any_size_beside_one_that_is_none(load, kind):
    found = "[{'boxes': i[:, 0] * i.numel(), 'labels': torch.ones(3).int(), 'scores': torch.ones(3)} for i in x]"
    instance = load(subclass(found, "ObjectDetector"))
    files = picture(4, 10), picture(5, 20), picture(4, 30, "P"), picture(4, 40, "RGBA"), b"junk", picture(4)[:45]
    assert instance.answers_alike(*files, kind=kind) == [200] * 4 + [400] * 2
    assert max(instance.call_sizes) == 3 and sum(instance.module.calls) == 4 * 4


@pytest.mark.parametrize(
    ("kind", "padding", "is_shared"),
    [
        ("bert", {"pad_token": "pad"}, True),
        ("bert", {"pad_token": "pad", "padding_side": "left"}, False),
        ("convbert", {"pad_token": "pad"}, False),
        ("gpt2", {}, False),
    ],
)
def test_texts_are_padded_only_for_a_model_that_ignores_padding(load, tmp_path, kind, padding, is_shared):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "?": 1, "good": 2, "bad": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **padding).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 4}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    instance, texts = load(handler="text_classifier"), [b"good", b"bad bad good bad", b"good bad"]
    alone = [json.loads(instance.run(text)[0][1]) for text in texts]
    *together, (status, _) = instance.run(*texts, b"\xff")
    assert [json.loads(text) for _, text in together] == [pytest.approx(each, abs=1e-6) for each in alone]
    assert status == 400 and max(instance.call_sizes) == (3 if is_shared else 1)


def test_a_result_that_cannot_be_sent_fails_only_its_request(load):
    instance = load(subclass(more="def postprocess(self, x): return [y if y.any() else y.to_sparse() for y in x]"))
    assert instance.answers_alike(*(tensors([[n]]) for n in (1, 0, 2)), kind="tensors") == [200, 503, 200]


@pytest.mark.parametrize(
    ("source", "setting", "expected"),
    [
        (None, None, True),
        (None, False, False),
        (subclass(), None, False),
        (subclass(base="ImageClassifier"), None, False),
        (subclass(), True, True),
        (subclass(more="idempotent = True"), None, True),
        (subclass(more="idempotent = True"), False, False),
        ("def handle(*_): pass", None, False),
        ("idempotent = True\ndef handle(*_): pass", None, True),
    ],
    ids=itertools.count(),
)
def test_which_handlers_are_idempotent(load, tmp_path, source, setting, expected):
    torch.jit.script(torch.nn.Identity()).save(tmp_path / "model.pt")
    instance = load(source, "base_handler", is_idempotent=setting, serializedFile="model.pt")
    assert instance.runner.is_idempotent is expected


def test_a_second_run_gets_the_request_as_it_came(load):
    source = "idempotent = True\ndef handle(rows, _): return rows and [str(1 // row['body'].pop()) for row in rows]"
    assert load(source).answers_alike([0, 1], [1, 0], [1]) == [200, 503, 200]


def test_no_step_runs_for_a_client_that_has_left(load):
    instance = load(subclass(more="def preprocess(self, data): return leave() or super().preprocess(data)"))
    instance.module.leave = lambda: instance.ledger.abandon(2)
    instance.ledger.abandon(1)
    assert [status for status, _ in instance.run([1], [2], [3])] == [499, 499, 200]
    assert instance.call_sizes == [1, 1] and instance.module.calls == [1]


def test_a_worker_whose_gpu_stays_broken_exits(load, monkeypatch):
    def synchronize():
        raise RuntimeError("CUDA error: device-side assert triggered")

    instance = load(subclass("1 / 0"))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    assert instance.run([1]) == [(503, "Prediction failed")]
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with pytest.raises(SystemExit, match="device-side assert"):
        instance.run([1])
