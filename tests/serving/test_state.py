"""What the management API has acknowledged holds after a restart, and what cannot be saved is refused."""

import asyncio
import functools
import http.server
import json
import shutil
import threading
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest

from tests.serving.harness import OPEN, PROBE, archive, serving, serving_store
from torchkiln.serving.archives.manifest import loose_handler
from torchkiln.serving.config.server import server_settings
from torchkiln.serving.errors import Conflict, ServingError
from torchkiln.serving.master.master import Master
from torchkiln.serving.master.startup import LoneHandler
from torchkiln.serving.transport.records import Entry


@pytest.fixture
def start(tmp_path):
    """Starts a master, without workers, on a store with three versions of one model."""
    for version in "123":
        archive(tmp_path, "m", version=version, file=f"{version}.mar")

    def start(handler=None, **flags):
        settings = server_settings(None, {"model_store": tmp_path / "store", "enable_model_api": True} | flags, {})
        scheduler = Mock(default_workers=lambda *_: 1, ready_workers=lambda key: 1, remove=AsyncMock())
        master = Master(settings, scheduler, tmp_path)
        asyncio.run(master.start(handler))
        return master

    return start


def register(master, url):
    asyncio.run(master.register(Entry(url=url), wait=False))


def versions(master):
    """The default, and all of them."""
    return master.registry.find("m").key[1], "".join(sorted(master.registry.versions["m"]))


@pytest.fixture
def rolled_over(start):
    master = start(load_models="m=1.mar")
    register(master, "2.mar")
    asyncio.run(master.set_default("m", "2"))
    asyncio.run(master.unregister("m", "1"))


@pytest.mark.parametrize(
    "flags, expected",
    [
        ({}, ("2", "2")),
        ({"load_models": "m=1.mar"}, ("2", "12")),
        ({"load_models": "1.mar,3.mar"}, ("2", "123")),
        ({"load_models": "all"}, ("2", "123")),
        ({"load_models": "m=3.mar"}, ("3", "23")),
        ({"load_models": "all", "models": '{"m": {"3": {"defaultVersion": true}}}'}, ("3", "123")),
    ],
)
def test_the_default_is_the_one_that_was_chosen_last(start, rolled_over, flags, expected):
    assert [versions(start(**flags)), versions(start(**flags)), versions(start())] == [expected] * 3


def test_a_new_version_under_the_old_file_name_becomes_the_default(start, rolled_over, tmp_path):
    shutil.copy(tmp_path / "store/3.mar", tmp_path / "store/1.mar")
    assert versions(start(load_models="m=1.mar")) == ("3", "23")


@pytest.mark.parametrize("named", ["typo.mar", "other=1.mar,m=typo.mar"])
def test_an_old_version_does_not_stand_in_for_one_that_is_missing(start, rolled_over, named):
    with pytest.raises(ServingError, match=r"not found at: typo\.mar"):
        start(load_models=named)


def test_a_default_whose_archive_comes_back_does_not_undo_a_later_choice(start, rolled_over, tmp_path):
    (tmp_path / "store/2.mar").rename(tmp_path / "away")
    master = start()
    for version in "13":
        register(master, f"{version}.mar")
    asyncio.run(master.set_default("m", "3"))
    (tmp_path / "away").rename(tmp_path / "store/2.mar")
    assert versions(start()) == ("3", "123")


def test_a_version_keeps_its_settings_when_its_archive_has_replaced_anothers(start, tmp_path):
    register(master := start(), "1.mar")
    shutil.copy(tmp_path / "store/2.mar", tmp_path / "store/1.mar")
    register(master, "1.mar")
    asyncio.run(master.scale("m", "2", 4, 4, wait=False))
    assert start().registry.find("m", "2").deployment.settings.min_workers == 4


def test_each_version_from_one_url_keeps_its_own_download(start, tmp_path):
    (remote := tmp_path / "remote").mkdir()
    pages = functools.partial(http.server.SimpleHTTPRequestHandler, directory=remote)
    with http.server.HTTPServer(("127.0.0.1", 0), pages) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{files.server_port}/latest.mar"
        master = start(allowed_urls=url)
        for version in "12":
            shutil.copy(tmp_path / f"store/{version}.mar", remote / "latest.mar")
            register(master, url)
        files.shutdown()
    assert versions(start(allowed_urls=url)) == ("1", "12")


def test_a_server_does_not_write_over_anothers_changes(start):
    first, second = start(load_models="1.mar"), start(load_models="1.mar")
    register(first, "2.mar")
    with pytest.raises(Conflict, match="its own state_file"):
        register(second, "3.mar")
    assert (versions(second), versions(start())) == (("1", "1"), ("1", "12"))


def test_models_that_are_registered_beside_a_lone_handler_are_saved(start):
    start(load_models="1.mar")
    lone = LoneHandler(loose_handler(str(PROBE), {}), None, None)
    register(start(lone), "2.mar")
    assert [model.key for model in start(lone).registry] == [("probe", "1.0"), ("m", "2")]
    assert sorted(model.key for model in start().registry) == [("m", "1"), ("m", "2")]


@pytest.mark.slow
@pytest.mark.parametrize("fleet", [[], ["--servers", 1]])
def test_a_change_that_cannot_be_saved_is_refused_and_not_made(tmp_path, fleet):
    urls = [archive(tmp_path, "probe", version=version, file=f"{version}.mar", minWorkers=0) for version in "123"]
    with serving_store(tmp_path, "--models", *urls[:2], "--set", "state_file=disk/state", *fleet) as client:
        api = client.management
        (tmp_path / "disk").mkdir(exist_ok=True)
        api.put("/models/probe/1/set-default").raise_for_status()
        (tmp_path / "disk").rename(tmp_path / "full")
        (tmp_path / "disk").touch()  # Unlike a mode, this stops root too.
        before = api.get("/models/probe/all").json()
        for answer in (
            client.register(urls[2]),
            api.put("/models/probe?min_worker=1"),
            api.put("/models/probe/2/set-default"),
            api.delete("/models/probe/2"),
        ):
            assert answer.status_code == 500 and "Set state_file" in answer.json()["message"]
        assert api.get("/models/probe/all").json() == before and client.describe()["modelVersion"] == "1"
    assert [each["version"] for each in json.loads(Path(tmp_path, "full/state").read_text())["models"]] == ["1", "2"]


def test_a_change_to_a_lone_handler_says_that_it_is_not_saved_and_a_misspelt_one_is_refused(tmp_path):
    with serving(tmp_path, PROBE, *OPEN) as client:
        assert "until a restart" in client.management.put("/models/probe?min_worker=0").json()["status"]
        for path, meant in {"/models/probe?min_workers=2": "min_worker", "/servers/a?drain=false": "drained"}.items():
            assert client.management.put(path).json()["message"].endswith(f"Did you mean {meant}?")
        assert client.describe()["minWorkers"] == 0
