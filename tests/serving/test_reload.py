"""`--reload` serves each edit that loads, and loses no request on the way."""

import os
import signal
import time

import pytest

from tests.serving.harness import OPEN, serving, torchkiln

pytestmark = pytest.mark.slow

HANDLER = """
import helper

def handle(data, context):
    words = [helper.WORD, context.model_yaml_config.get("word")]
    return data and [{"who": row["body"]["who"], "words": words} for row in data]
"""
WRITER = """
import subprocess, time
from pathlib import Path

def handle(data, context):
    Path("generated.py").write_text(f"at = {time.time()}")
    if not data:
        subprocess.run(["sh", "-c", f"echo at = {time.time()} > by_program.py"])
    return data and [WORD]
"""


def words(client):
    return client.ask("handler/1.0", who=0).raise_for_status().json()["words"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "handler.py").write_text(HANDLER)
    (tmp_path / "helper.py").write_text("WORD = 'first'")
    return tmp_path


def test_edits_are_served_and_those_that_fail_leave_the_last_good_one(folder):
    helper, config = folder / "helper.py", folder / "model-config.yaml"
    with serving(folder, "handler.py", "--reload", *OPEN) as client:
        client.management.put("/models/handler?min_worker=1&max_worker=2").raise_for_status()
        with client.under_load("handler", threads=2) as answers:
            helper.write_text("WORD = 'other'")
            client.wait_for(lambda: words(client) == ["other", None])
            helper.write_text("WORD = undefined")
            client.wait_for(lambda: "NameError: name 'undefined'" in client.server.log)
            config.write_text("batchSize: none")
            client.wait_for(lambda: "stays as it was. The settings of handler" in client.server.log)
            helper.write_text("import time; open('hangs', 'w'); time.sleep(600)")
            config.write_text("word: set\nbatchSize: 2")
            client.wait_for((folder / "hangs").exists)
            helper.write_text("WORD = 'third'")
            client.wait_for(lambda: words(client) == ["third", "set"])
        assert {tuple(each["words"]) for each in answers} == {("first", None), ("other", None), ("third", "set")}
        assert [client.describe("handler")[each] for each in ("modelVersion", "batchSize", "maxWorkers")] == [
            "1.0",
            2,
            2,
        ]
        client.wait_for(lambda: len(client.status()["servers"][0]["models"]) == 1)


def test_files_that_the_handler_writes_cause_no_loop(tmp_path):
    (handler := tmp_path / "handler.py").write_text(f"{WRITER}\nWORD = 'first'")
    with serving(tmp_path, "handler.py", "--reload", "--disable-token-auth") as client:
        client.wait_for(lambda: "by_program.py changes whenever the handler loads" in client.server.log)
        reloads, deadline = client.server.log.count("Reloading"), time.monotonic() + 1
        while time.monotonic() < deadline:
            assert client.ask("handler").text == "first"
            time.sleep(0.5)
        assert client.server.log.count("Reloading") == reloads and "generated.py" not in client.server.log
        handler.write_text(f"{WRITER}\nWORD = 'other'")
        client.wait_for(lambda: client.ask("handler").text == "other")


def test_a_cluster_reloads_also_under_its_next_master(folder):
    arguments = "handler.py", "--reload", "--servers", 1, *OPEN
    with serving(folder, *arguments) as client, client.under_load("handler", threads=1):
        (folder / "helper.py").write_text("WORD = 'other'")
        client.wait_for(lambda: words(client) == ["other", None])
        os.kill(client.status()["master"]["pid"], signal.SIGKILL)
        (folder / "helper.py").write_text("WORD = 'third'")
        client.wait_for(lambda: words(client) == ["third", None])


def test_it_needs_a_lone_handler(tmp_path):
    refused = torchkiln("serve", "--model-store", ".", "--reload", "--port", 0, folder=tmp_path)
    assert refused.returncode and "--reload goes with one handler's file" in refused.stderr
