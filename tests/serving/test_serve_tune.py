"""`torchkiln serve-tune`. No test depends on which settings turn out fastest."""

import asyncio
import contextlib
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from tests.serving.harness import HANDLERS, key, serving, torchkiln
from torchkiln.cli.main import app
from torchkiln.serving.archives.manifest import loose_handler
from torchkiln.serving.config.samples import Sample, read_sample
from torchkiln.serving.config.server import server_settings
from torchkiln.serving.tuner.answers import error_between
from torchkiln.serving.tuner.candidates import PRECISIONS, Bounds, Candidate, config_for, write_config
from torchkiln.serving.tuner.load import Client, Refused, Run
from torchkiln.serving.tuner.search import Search

pytestmark = [pytest.mark.slow, pytest.mark.long]

SCORER = """
import torch
from torchkiln.serving import BaseHandler

class Scorer(BaseHandler):
    def initialize(self, context):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(256, 256)
        super().initialize(context)
"""
RECURRENT = """
import torch
from torchkiln.serving import BaseHandler

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.GRU(2, 2)

    def forward(self, x):
        for cell in self.children():
            x = cell(x)[0]
        return x

class Scorer(BaseHandler):
    def initialize(self, context):
        torch.manual_seed(0)
        self.model = Model()
        super().initialize(context)
"""
# A call takes as long for any number of requests, so only batches can pass 20 requests a second.
SLEEPER = """
import time

def handle(data, context):
    time.sleep(0.05)
    return data and [row["body"] for row in data]
"""


def serve_tune(folder, handler, *arguments, sample="[1.5]"):
    (folder / "handler.py").write_text(handler)
    (folder / "sample.json").write_text(sample)
    return torchkiln("serve-tune", "handler.py", "sample.json", "--seconds", 0.1, *arguments, folder=folder)


def test_it_keeps_other_settings_refuses_an_inexact_precision_and_writes_a_file_that_serves(tmp_path):
    (config := tmp_path / "model-config.yaml").write_text(before := "# Mine\nBatchSize: 7\nhandler: {mine: 1}\n")
    arguments = "--p99", "2s", "--trials", 1, "--max-batch-size", 1, "--max-workers", 1, "--tolerance", 0
    done = serve_tune(tmp_path, SCORER, *arguments, "--precision", "eager,int8", sample=str([0.3] * 256))
    assert done.returncode == 0, done.stderr
    assert "int8 is left out. Its answers have an error of" in done.stdout
    written = yaml.safe_load(config.read_text())
    assert written["handler"] == {"mine": 1} and written["batchSize"] == 1 and "BatchSize" not in written
    assert (tmp_path / "model-config.yaml.1.bak").read_text() == before
    assert done.stdout.endswith("Serve it with: torchkiln serve handler.py\n")
    with serving(tmp_path, "handler.py") as client:
        answer = client.inference.post("/predictions/handler", json=[0.3] * 256, headers=key(tmp_path, "inference"))
        assert len(answer.json()) == 256


@pytest.mark.parametrize(
    ("different", "precisions", "usable"),
    [
        (1, PRECISIONS, ["eager", "float32"]),
        (29, ["float32", "int8"], ["float32"]),
        (30, ["float32", "int8"], ["float32", "int8"]),
        (1, ["int8"], ["int8"]),
    ],
)
def test_a_narrow_precision_is_chosen_only_on_many_different_samples(tmp_path, different, precisions, usable):
    """Each precision is exact on all 40 samples, of which some differ only in their spaces."""
    samples, said = [tmp_path / f"{number}.json" for number in range(40)], []
    for number, path in enumerate(samples):
        path.write_text(f"[{number % different}.5{' ' * number}]")

    class Exact(Search):
        @contextlib.asynccontextmanager
        async def _serving(self, candidate):
            yield SimpleNamespace(ask=lambda: asyncio.sleep(0), answers=[{b"[1.0]"}] * 40)

    archive, settings = loose_handler(str(HANDLERS / "probe.py"), {}), server_settings(None, {}, {})
    search = Exact(archive, samples, target=1, tolerance=0.01, seconds=1, settings=settings, say=said.append)
    asyncio.run(search._take_references(1))
    assert asyncio.run(search._screen(precisions, 1)) == usable
    assert (f"30 different samples to show that, and not {different}" in said[-1]) == ("int8" not in usable)
    warmup = search.config(Candidate(1, 1, 1, "eager"))["kiln"]["warmup"]
    assert len(warmup) == 8 and {str(samples[0]), str(samples[-1])} <= set(warmup)


def test_new_files_are_as_private_as_the_one_that_was_read(tmp_path):
    (private := tmp_path / "c.yaml").touch(0o600)
    write_config(private, {}, "")
    write_config(tmp_path / "other.yaml", {}, "", source=private)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * 3


def test_it_finds_that_batches_pay(tmp_path):
    arguments = "--p99", "1s", "--max-batch-size", 4, "--max-workers", 1, "--precision", "eager"
    done = serve_tune(tmp_path, SLEEPER, *arguments, "--trials", 3, "--output", "my config.yaml", sample="[1.5")
    assert done.returncode == 0, done.stderr
    assert yaml.safe_load((tmp_path / "my config.yaml").read_text())["batchSize"] > 1
    assert "sample.json is not valid JSON" in done.stdout and "--config-file 'my config.yaml'" in done.stdout


def test_a_model_that_dynamo_skips_is_not_credited_with_a_precision(tmp_path):
    arguments = "--p99", "2s", "--precision", "float32,int8"
    done = serve_tune(tmp_path, RECURRENT, *arguments, sample="[1.5, 2.5]")
    assert done.returncode == 1 and "None of the precisions" in done.stderr
    assert done.stdout.count("kiln does not compile the model") == 1 and "allow_rnn" in done.stdout


@pytest.mark.parametrize(
    ("handler", "message"),
    [(SLEEPER, "No settings that were tried keep p99 within 10 ms"), ("import no_such_module", "no_such_module")],
)
def test_nothing_is_written_without_a_result(tmp_path, handler, message):
    done = serve_tune(tmp_path, handler, "--p99", "10 MS", "--trials", 1, "--precision", "eager")
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr.splitlines()[0]
    assert not (tmp_path / "model-config.yaml").exists()
    assert ("A lone request takes" in done.stdout) == (handler == SLEEPER)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("probe.py probe.py --p99 50", "unit"),
        ("probe.py probe.py --p99 0ms", "unit"),
        ("probe.py probe.py --p99 1s --precision int4", "Unknown precision 'int4'"),
        ("probe.mar sample.txt --p99 1s", "Unpack an archive"),
        ("sample.txt probe.py --p99 1s", "The handler comes before"),
        ("probe.py probe.py --p99 1s --output absent/config.yaml", "cannot be written"),
    ],
)
def test_bad_arguments_are_named(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    shutil.copy(HANDLERS / "probe.py", tmp_path)
    (tmp_path / "sample.txt").touch()
    result = CliRunner().invoke(app, ["serve-tune", *arguments.split()])
    assert result.exit_code != 0 and message in result.output


def test_arrivals_do_not_wait_for_answers(tmp_path):
    """A client that waited would never see the queue that too high a rate builds."""
    (tmp_path / "sample.txt").write_text("x")

    async def offer(rate):
        one_at_a_time = asyncio.Lock()

        async def answer(reader, writer):
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
                while await reader.readuntil(b"\r\n\r\nx"):
                    async with one_at_a_time:
                        await asyncio.sleep(0.02)
                    writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

        await asyncio.start_unix_server(answer, socket := tmp_path / str(rate))
        with contextlib.closing(Client(socket, "key", "model", [read_sample(tmp_path / "sample.txt")])) as client:
            return await client.offer(rate, 0.1, target=1.5)

    assert asyncio.run(offer(10)).p99 >= 0.02
    assert asyncio.run(offer(2000)) is None


@pytest.mark.parametrize(
    ("answer", "reference", "error"),
    [
        (b"\xff", b"\xff", 0),
        (b"[3.0, 4.5]", b"[3.0, 4.0]", 0.1),
        (b'{"b": 1.0, "a": "cat"}', b'{"a": "cat", "b": 1.0}', 0),
        (b'{"cat": 0.5}', b'{"dog": 0.5}', math.inf),
        (b"[1001]", b"[1000]", math.inf),
        (b"[NaN]", b"[1.0]", math.inf),
        (b"[1.0]", b"[0.0]", math.inf),
        (b"[1.0]", b"[1.0, 1.0]", math.inf),
        (b"cat", b"dog", math.inf),
        (b'[{"box": [900.0, 700.0], "score": 0.25}]', b'[{"box": [900.0, 700.0], "score": 0.5}]', 0.5),
        (b'{"cat": 1.0, "dog": 0.001}', b'{"cat": 1.0, "dog": 0.0}', 0.001),
    ],
)
def test_only_floats_may_differ(answer, reference, error):
    assert error_between(answer, reference) == pytest.approx(error)


def test_no_candidate_needs_more_cores_than_there_are():
    bounds = Bounds(cores=12, workers=8, batch_size=3)
    space = bounds.space(["eager"])
    found = {
        bounds.candidate(3, each, fill, "eager") for each in space["threads"].values for fill in space["fill"].values
    }
    assert all(1 <= each.workers <= 8 and each.workers * each.threads <= 12 for each in found)
    assert {(8, 1), (6, 2), (1, 12)} <= {(each.workers, each.threads) for each in found}


def test_a_second_search_replaces_the_first_ones_precision_and_keeps_each_earlier_file(tmp_path):
    given = {"kiln": {"options": {"disable": ["cse"]}, "warmup": "a.json"}}
    for precision in "int8", "eager", "float32":
        given = config_for(Candidate(64, 2, 1, precision), given, ["b.json"], queue_size=100)
        write_config(tmp_path / "c.yaml", given, precision)
    options = {"disable": ["cse"], "freeze": True}
    assert given["kiln"] == {"cores": 1, "options": options, "warmup": ["a.json", "b.json"]}
    assert given["jobQueueSize"] == 256
    assert [path.read_text().split()[1] for path in sorted(tmp_path.iterdir())] == ["float32", "int8", "eager"]


@pytest.mark.parametrize(
    ("properties", "written"),
    [
        ({}, 128),
        ({"job_queue_size": 1000}, None),
        ({"job_queue_size": 1000, "models": '{"probe": {"1.0": {"jobQueueSize": 2}}}'}, 128),
    ],
)
def test_the_queue_is_lengthened_only_if_the_one_in_force_is_too_short(properties, written):
    archive, settings = loose_handler(str(HANDLERS / "probe.py"), {}), server_settings(None, properties, {})
    search = Search(archive, [], target=1, tolerance=0, seconds=1, settings=settings, say=print)
    assert search.config(Candidate(32, 2, 1, "eager")).get("jobQueueSize") == written


def test_a_server_that_has_died_misses_the_target_and_does_not_end_the_search(tmp_path):
    async def load():
        client = Client(tmp_path / "gone", "key", "model", [Sample("predict", "text/plain", b"x")])
        assert await client.offer(1000, 0.01, target=1) is None
        with pytest.raises(Refused, match="no answer"):
            await client.saturate(2, 0.01)

    asyncio.run(load())


def test_the_trial_server_has_the_handlers_settings_in_order_and_a_linked_samples_own_type(tmp_path):
    handler = """
def handle(data, context):
    assert list(context.model_yaml_config["handler"]) == ["z", "a"]
    if data:
        context.set_all_response_status(201)
    return data and [row["body"][0] + 0.5 for row in data]
"""
    (tmp_path / "model-config.yaml").write_text("handler: {z: 1, a: 2}")
    (tmp_path / "sample.json").symlink_to("blob")
    done = serve_tune(tmp_path, handler, "--p99", "2s", "--trials", 1, "--max-batch-size", 1, "--precision", "eager")
    assert done.returncode == 0, done.stderr
    assert yaml.safe_load((tmp_path / "model-config.yaml").read_text())["kiln"]["warmup"] == ["sample.json"]


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_a_stop_while_a_server_starts_leaves_nothing_and_is_not_blamed_on_the_handler(
    tmp_path, tmp_path_factory, send, number
):
    (tmp_path / "handler.py").write_text("import time\nopen('loading', 'w')\ntime.sleep(60)")
    command = [sys.executable, "-P", "-m", "torchkiln.cli", "serve-tune", "handler.py", "handler.py", "--p99", "1s"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch := tmp_path_factory.mktemp("t"))},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background job ignores it.
    ) as tuner:
        while not (tmp_path / "loading").exists() and tuner.poll() is None:
            time.sleep(0.05)
        send(tuner.pid, number)
        assert tuner.communicate()[1].strip() == "Stopped, and nothing was written."
    assert tuner.returncode == 130 and not list(scratch.glob("kiln-tune-*"))


def test_one_stall_does_not_halve_a_candidates_rate():
    class Stalling:
        has_stalled = False

        async def offer(self, rate, seconds, target):
            holds, self.has_stalled = self.has_stalled and rate <= 900, True
            return Run(rate, 0) if holds else None

    search = Search(None, [], target=1, tolerance=0, seconds=1, settings=None, say=print)
    assert 850 < asyncio.run(search._bisect(Stalling(), 1000)).rate <= 900
