"""Loading, compiling and the built-in handlers. The differential test has what TorchServe does alike."""

import io
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import torch
import transformers
from PIL import ExifTags, Image
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.handlers.tiny_models import Classifier
from tests.serving.harness import HANDLERS, archive, serving
from torchkiln.serving import (
    BaseHandler,
    Context,
    Dimension,
    MetricTypes,
    ObjectDetector,
    PredictionException,
    VisionHandler,
)
from torchkiln.serving.handlers.models import pt2_compile_arguments
from torchkiln.serving.handlers.rows import TensorRow
from torchkiln.serving.instance.bodies import encode
from torchkiln.serving.metrics import MAX_CUSTOM_SERIES, MetricStore
from torchkiln.torch_ext import export

pytestmark = [pytest.mark.slow, pytest.mark.long]

EXAMPLES = Path(__file__).parents[2] / "examples/serving"


def predict(client, name, **request):
    return client.inference.post(f"/predictions/{name}", **request).json()


def test_a_warmed_up_model_compiles_nothing_later(client, deploy, tmp_path):
    (tmp_path / "sample.json").write_text("[0.5, 1, 2]")
    kiln = {"options": {"disable": ["cse"]}, "warmup": ["sample.json"]}
    deploy("net", handler=HANDLERS / "compiled.py", extra=[tmp_path / "sample.json"], batchSize=5, kiln=kiln)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
    answers, x = [predict(client, "net", json=[1.0, 2.0, 3.0])], torch.tensor([1.0, 2.0, 3.0])
    with ThreadPoolExecutor(5) as pool:
        client.wait_for(
            lambda: (
                answers.extend(pool.map(lambda _: predict(client, "net", json=x.tolist()), range(20)))
                or len({each["batch"] for each in answers}) > 1
            )
        )
    assert {each["graphs"] for each in answers} == {2}
    torch.testing.assert_close(torch.tensor([each["y"] for each in answers]), model(x).expand(len(answers), 2))

    # Another model takes cores away. Compiled code is bound to its threads, so a new worker takes over, warmed up.
    if answers[0]["threads"] > 1:
        deploy()
        client.wait_for(
            lambda: (
                (answer := predict(client, "net", json=x.tolist()))["graphs"] != 2 or answer["pid"] != answers[0]["pid"]
            )
        )
        last = predict(client, "net", json=x.tolist())
        assert last["graphs"] == 2 and last["threads"] <= answers[0]["threads"]


@pytest.mark.parametrize(("choice", "threshold"), [("", None), ("gc.set_threshold(1234)", 1234)])
def test_requests_run_with_pythons_collector_or_the_handlers(choice, threshold, client, deploy, tmp_path):
    (tmp_path / "own.py").write_text(f"import gc\n{choice}\ndef handle(*_): return [list(gc.get_threshold()[:1])]")
    deploy("net", handler=tmp_path / "own.py")
    default = subprocess.check_output([sys.executable, "-c", "import gc; print(gc.get_threshold()[0])"])
    assert predict(client, "net", json=0) == [threshold or int(default)]


def test_pt2_compile_is_honoured(client, deploy):
    deploy("net", handler=HANDLERS / "compiled.py", pt2={"compile": {"enable": True, "backend": "eager"}})
    assert predict(client, "net", json=[1.0, 2.0, 3.0])["graphs"] == 1
    assert predict(client, "net", json="text")["code"] == 400


def test_a_model_that_pt2_compiles_keeps_its_backend_and_is_warmed_up(client, deploy, tmp_path):
    (tmp_path / "a.json").write_text("[1.0]")
    (tmp_path / "own.py").write_text(
        "import torch\nfrom torchkiln.serving import BaseHandler\nseen = []\n"
        "torch._dynamo.register_backend(lambda graph, _: seen.append('own') or graph, 'own')\n"
        "class Net(torch.nn.Module):\n def forward(self, x): return -x\n"
        "class Own(BaseHandler):\n model = Net()\n def postprocess(self, data): return [seen] * len(data)\n"
    )
    config = {"pt2": {"compile": {"enable": True, "backend": "own"}}, "kiln": {"warmup": "a.json"}, "batchSize": 3}
    deploy("net", handler=tmp_path / "own.py", extra=[tmp_path / "a.json"], **config)
    assert predict(client, "net", json=[1.0]) == ["own", "own"]


@pytest.mark.parametrize(
    "section, arguments",
    [("eager", {"backend": "eager"}), ({"compile": True}, {}), ({"compile": None}, None), ({"export": {}}, None)],
)
def test_the_forms_of_pt2(section, arguments):
    assert pt2_compile_arguments({"pt2": section}) == arguments


def test_a_built_in_handler_may_be_named_by_its_module(shared_server, client, tmp_path):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1, 2),)), tmp_path / "net.pt2")
    url = archive(shared_server[0], "net", files={"serializedFile": tmp_path / "net.pt2"})
    client.register(url, handler="ts.torch_handler.base_handler").raise_for_status()
    assert predict(client, "net", json=[-1.0, 2.0]) == [0.0, 2.0]


@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 1e-5), ("int8", 0.03)])
def test_an_exported_program_is_served(quantize, tolerance, client, deploy, tmp_path):
    model, x, dims = torch.nn.Linear(96, 128), torch.randn(2, 96), ({0: torch.export.Dim("batch")},)
    export(model, (x,), tmp_path / "net.kiln", options={"quantize": quantize}, dynamic_shapes=dims)
    deploy("net", handler="base_handler", files={"serializedFile": tmp_path / "net.kiln"})
    assert predict(client, "net", json=x[0].tolist()) == pytest.approx(model(x[0]).tolist(), abs=tolerance)


def test_a_state_dict_and_images_of_any_kind(client, deploy, tmp_path):
    source = (HANDLERS / "tiny_models.py").read_text()
    (tmp_path / "net.py").write_text(source[: source.index("class Segmenter")])
    torch.save((model := Classifier()).state_dict(), tmp_path / "net.pth")
    deploy(
        "net",
        handler="image_classifier",
        files={"modelFile": tmp_path / "net.py", "serializedFile": tmp_path / "net.pth"},
    )
    white = (1 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    best = model.linear(white).softmax(0).topk(5)
    for mode in "RGB", "L", "RGBA":
        Image.new(mode, (30, 20), "white").save(file := io.BytesIO(), "PNG")
        expected = dict(zip(map(str, best.indices.tolist()), best.values.tolist()))
        assert predict(client, "net", content=file.getvalue()) == pytest.approx(expected, rel=1e-5)
    assert "not an image" in predict(client, "net", content=b"\0junk")["message"]
    explanation = client.inference.post("/explanations/net", content=file.getvalue()).json()
    assert torch.tensor(explanation).shape == (3, 224, 224)


@pytest.mark.parametrize(
    "file, source",
    [
        ("random.py", "import random\ndef handle(data, context): return [random.choice(['ok'])]"),
        ("two.py:second", "def first(*_): return ['no']\ndef second(*_): return ['ok']"),
        ("classes.py", "class Helper: pass\nclass A:\n def handle(self, *_): return [self.x]\nclass B(A): x = 'ok'"),
        (
            "names.py",
            "from ts import context as c\ndef handle(*_): return ['ok' * ('torchkiln' in c.Context.__module__)]",
        ),
    ],
)
def test_entry_points(client, deploy, tmp_path, file, source):
    (tmp_path / file.partition(":")[0]).write_text(source)
    deploy(handler=tmp_path / file)
    assert client.ask().text == "ok"


def test_an_onnx_model_needs_no_handler_of_its_own(client, deploy, tmp_path):
    source = '<ir_version: 8, opset_import: ["": 17]> g (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(source), tmp_path / "net.onnx")
    deploy("net", handler="base_handler", files={"serializedFile": tmp_path / "net.onnx"})
    assert predict(client, "net", json=[1.0, -2.0]) == [-1.0, 2.0]


class Sums(BaseHandler):
    model, device = torch.nn.Identity(), "cpu"

    def postprocess(self, data):
        return data.sum(1).tolist()


@pytest.mark.parametrize("counts", [(1, 2), (2, 0), (0, 1, 2), (1, 1), (3, 2)])
def test_a_requests_result_does_not_depend_on_the_others_in_its_batch(counts):
    rows = [TensorRow({}, {"x": torch.full((count, 2), place)}) for place, count in enumerate(counts)]
    context = Context("m", ".", {})
    assert Sums().handle(rows, context) == [Sums().handle([row], context)[0] for row in rows]


def test_requests_of_different_datatypes_are_not_joined():
    with pytest.raises(ValueError, match="different"):
        Sums().preprocess([TensorRow({}, {"x": torch.ones(1, 2, dtype=each)}) for each in (torch.int64, torch.float32)])


def test_a_tensor_result_takes_nothing_else_of_its_batch_along():
    assert torch.load(io.BytesIO(encode(torch.arange(1000.0)[2:4]))).untyped_storage().nbytes() == 8


def test_a_handlers_metrics():
    metrics, store = Context("m", ".", {}).metrics, MetricStore()
    metrics.add_metric_to_cache("Sizes", "B", ["Kind"], MetricTypes.HISTOGRAM)
    for value in 1, 30:
        metrics.get_metric("Sizes", MetricTypes.HISTOGRAM).add_or_update(value, ["a"])
        metrics.add_percent("1 share", value, dimensions=[Dimension("a-b", 2)])
    metrics.add_counter("Negative", -1)
    store.apply(metrics.take_updates())
    page = store.render([], {}).decode()
    assert re.search(r'Sizes_bucket{.*le="25.0"} 1.0', page) and re.search(r"Sizes_sum{.*} 31.0", page)
    assert re.search(r'_1_share{.*ModelName="m",a_b="2"} 30.0', page) and "Negative" not in page
    store.apply(("counter", "Many", (("n", str(n)),), 1) for n in range(2 * MAX_CUSTOM_SERIES))
    assert len(store.counters) < MAX_CUSTOM_SERIES


def test_no_metric_of_a_handlers_spoils_the_page():
    metrics, store = Context("m", ".", {}).metrics, MetricStore()
    store.gauges["kiln_queue_length", ()] = 7
    for value in 1, float("nan"), float("inf"), None, "many":
        metrics.add_counter("Files", value, dimensions=[Dimension("name", os.fsdecode(b"caf\xe9"))])
        metrics.add_time("Lap", value, metric_type=MetricTypes.HISTOGRAM, dimensions=[Dimension("le", "x")])
    for order in 1, -1:
        metrics.add_counter("Alike", 1, dimensions=[Dimension(key, key) for key in ("a-b", "a_b", "__name__")[::order]])
    for name in "kiln_queue_length", "Lap_count", "\udce9":
        metrics.add_counter(name, 3, dimensions=[Dimension("server", "theirs")])
    store.apply(metrics.take_updates())
    page = MetricStore().render([], {"ours": store.families()}).decode()
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    named = {each.name.removesuffix("_total"): each for each in samples}  # The parser's suffix.
    assert len({(each.name, *sorted(each.labels.items())) for each in samples}) == len(samples)
    assert (named["Files"].value, named["Files"].labels["name"]) == (1, "caf\\udce9")
    assert (named["Lap_sum"].value, named["Lap_count"].value, named["Lap_bucket"].labels["le_"]) == (1, 1, "x")
    assert named["Alike"].value == 2 and {"a-b", "a_b", "__name__"} < set(named["Alike"].labels.values())
    assert "__name__=" not in page and named["handler_Lap_count"].labels["exported_server"] == "theirs"
    assert (named["kiln_queue_length"].value, named["handler_kiln_queue_length"].value) == (7, 3)


def image_files():
    """Each shows the same: four shades of grey, in an oblong."""
    grey = Image.fromarray(np.array([[0, 80], [160, 255], [255, 255]], np.uint8))
    yield grey, "PNG", {}
    yield grey.convert("CMYK"), "TIFF", {}
    yield grey.convert("RGB").quantize(4), "GIF", {}
    yield from (
        (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), kind, {}) for kind in ("PNG", "TIFF", "PPM")
    )
    # What is white is transparent here, and hides black.
    hidden, alpha = grey.point(lambda v: v % 255), grey.point(lambda v: 255 * (v < 255))
    yield Image.merge("LA", [hidden, alpha]), "PNG", {}
    yield Image.merge("RGBA", [hidden] * 3 + [alpha]), "PNG", {}
    yield grey.point(lambda v: 1 if v == 255 else v), "PNG", {"transparency": 1}
    for orientation, turn in (2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270"):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        yield from ((grey.transpose(Image.Transpose[turn]), kind, {"exif": exif}) for kind in ("PNG", "TIFF"))


def test_images_are_read_as_a_viewer_shows_them():
    def pixels(handler, image, kind, options):
        image.save(file := io.BytesIO(), kind, **options)
        return (handler.preprocess([{"body": file.getvalue()}])[0] * 255).round().tolist()

    grey = [[0, 80], [160, 255], [255, 255]]
    for file in image_files():
        assert pixels(ObjectDetector(), *file) == [grey] * 3, file
        assert pixels(VisionHandler(), *file)[0] == grey or file[0].mode[-1] == "A" or "transparency" in file[2], file
    with pytest.raises(PredictionException, match="32 bits"):
        pixels(ObjectDetector(), Image.new("F", (2, 2), 0.5), "TIFF", {})


def test_the_resnet_example(tmp_path):
    with serving(tmp_path, EXAMPLES / "resnet/handler.py", "--name", "resnet") as client:
        output = subprocess.check_output(re.search(r"curl .*", client.server.log)[0] + " -sf", shell=True, text=True)
    assert "clock" in output.splitlines()[1]


def test_the_distilbert_example():
    folder, texts = EXAMPLES / "distilbert", ["What a wonderful film!", "I want those two hours back.", "Fine. " * 400]
    reference = transformers.pipeline(
        "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    with serving(folder, "text_classifier", "--name", "sentiment", "--dt") as client, ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda text: predict(client, "sentiment", content=text), texts))
    for answer, expected in zip(answers, reference(texts, truncation=True)):
        assert answer[expected["label"]] == pytest.approx(expected["score"], abs=1e-4)
    assert answers[0]["POSITIVE"] > 0.9 and answers[1]["NEGATIVE"] > 0.9
