"""Packing, unpacking and fetching archives."""

import functools
import http.server
import json
import tarfile
import threading
import zipfile

import pytest
from typer.testing import CliRunner

from tests.serving.harness import PROBE, archive, serving_store
from torchkiln.cli.main import app
from torchkiln.serving.archives.manifest import MANIFEST, loose_handler, open_folder
from torchkiln.serving.archives.unpacking import unpack
from torchkiln.serving.errors import InvalidModel


def run_archiver(*arguments):
    return CliRunner().invoke(app, ["archive", "--model-name", "probe", "--handler", str(PROBE), *map(str, arguments)])


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return path


@pytest.mark.parametrize("form, file", [("default", "probe.mar"), ("tgz", "probe.tar.gz"), ("no-archive", "probe")])
def test_each_format_is_served_and_replaced_only_by_force(shared_server, client, tmp_path, form, file):
    (tmp_path / "extra/sub").mkdir(parents=True)
    zipped(tmp_path / "extra/sub/weights.pt", {"data": "1"})
    arguments = (
        "--archive-format",
        form,
        "--export-path",
        shared_server[0] / "store",
        "--extra-files",
        f"{tmp_path}/extra, ",
    )
    assert run_archiver(*arguments).exit_code == 0
    assert "--force" in run_archiver(*arguments).output
    assert run_archiver(*arguments, "-v", "2", "-f").exit_code == 0
    assert client.register(file, initial_workers=1).status_code == 200
    assert client.ask(who=0).json()["version"] == "2"
    (worker,) = client.server.processes()[1:]
    assert zipfile.is_zipfile(f"{worker.cwd()}/sub/weights.pt")


def test_the_archiver_names_what_is_wrong_and_loses_nothing(tmp_path):
    (tmp_path / "probe").mkdir()
    (tmp_path / "probe/probe.py").write_text("mine")
    (tmp_path / "config.yaml").write_text("kiln: {warmup: sample.json}")
    (tmp_path / "outside.yaml").write_text("kiln: {warmup: ../sample.json}")
    for arguments, cause in [
        (["--extra-files", tmp_path / "*.json"], "does not exist"),
        (["--extra-files", tmp_path / "probe"], "would both be probe.py"),
        (["--serialized-file", tmp_path / "none.pt"], "no file"),
        (["-c", tmp_path / "config.yaml"], "sample.json is not in the archive"),
        (["-c", tmp_path / "outside.yaml"], "and call it sample.json in"),
        (["--model-name", "../up"], "name"),
        (["--archive-format", "no-archive", "-f"], "holds no model"),
    ]:
        result = run_archiver("--export-path", tmp_path, *arguments)
        assert result.exit_code == 1 and cause in result.output
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["config.yaml", "outside.yaml", "probe", "probe.py"]


def test_a_lone_handler_takes_the_model_beside_it(tmp_path):
    (handler := tmp_path / "handler.py").touch()
    for name in "model.kiln", "model.pt":  # The second wins.
        (tmp_path / name).touch()
        assert loose_handler(str(handler), {}).entry("serializedFile") == name


@pytest.mark.parametrize("name", ["../out", "a/../../out", "..\\out", "/out", "C:\\out"])
def test_members_cannot_leave_their_folder(tmp_path, name):
    with pytest.raises(InvalidModel, match="would leave"):
        unpack(zipped(tmp_path / "a.mar", {name: "x"}), tmp_path / "model", 100)
    assert [path.name for path in tmp_path.iterdir()] == ["a.mar"]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_links_and_devices_are_refused(tmp_path, kind):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as file:
        member = tarfile.TarInfo("link")
        member.type, member.linkname = kind, str(tmp_path)
        file.addfile(member)
    with pytest.raises(InvalidModel, match="link or a device"):
        unpack(tmp_path / "a.tar.gz", tmp_path / "model", 100)


def test_archives_that_are_too_large_or_damaged(tmp_path):
    path = zipped(tmp_path / "a.mar", {"small": "x", "zeros": bytes(1 << 20)})
    with pytest.raises(InvalidModel, match="max_unpacked_size"):
        unpack(path, tmp_path / "model", 1000)
    assert not (tmp_path / "model").exists()
    for content in path.read_bytes()[:500], b"", b"text":
        path.write_bytes(content)
        with pytest.raises(InvalidModel, match="damaged"):
            unpack(path, tmp_path / "model", 1 << 30)


def test_an_archive_from_windows(tmp_path):
    manifest = "\ufeff" + json.dumps({"model": {"modelName": "a ", "modelVersion": 1.0}}, indent=2).replace(
        "\n", "\r\n"
    )
    unpack(zipped(tmp_path / "a.mar", {"MAR-INF\\MANIFEST.json": manifest}), tmp_path / "model", 1000)
    assert open_folder(tmp_path / "model").manifest["model"] == {"modelName": "a", "modelVersion": "1.0"}


@pytest.mark.parametrize(
    "manifest, cause",
    [
        ("{", "cannot be read"),
        ("[]", "Missing Model"),
        ('{"model": {"configFile": "../a"}}', "outside"),
        (None, "has no"),
    ],
)
def test_bad_manifests_name_the_cause(tmp_path, manifest, cause):
    unpack(zipped(tmp_path / "a.mar", {MANIFEST if manifest else "other": manifest or ""}), tmp_path / "model", 1000)
    with pytest.raises(InvalidModel, match=cause):
        open_folder(tmp_path / "model")


class Files(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path != "/store/away":
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", "/private/probe.mar")
        self.end_headers()


@pytest.mark.slow
def test_only_allowed_urls_are_fetched_and_a_download_outlives_its_source(tmp_path, client):
    (remote := tmp_path / "remote").mkdir()
    archive(remote, "probe")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=remote)) as files:
        files.asked, base = [], f"http://127.0.0.1:{files.server_port}"
        threading.Thread(target=files.serve_forever, daemon=True).start()
        for url in f"{base}/store/probe.mar", (remote / "store/probe.mar").as_uri(), str(remote / "store/probe.mar"):
            assert client.register(url).status_code == 404
        allowed = "--set", f"allowed_urls={base}/store/.*"
        with serving_store(tmp_path, *allowed) as trusting:
            for path, status in {"../a": 404, "%2e%2e/a": 404, "away": 404, "none": 400, "probe.mar": 200}.items():
                assert trusting.register(f"{base}/store/{path}").status_code == status
        files.shutdown()
    assert files.asked == ["/store/away", "/store/none", "/store/probe.mar"]
    with serving_store(tmp_path, *allowed) as restarted:
        assert restarted.ask().status_code == restarted.management.delete("/models/probe").status_code == 200
    assert not list((tmp_path / "store/.downloads").iterdir())


@pytest.mark.slow
def test_a_models_requirements_are_installed_for_it_alone(tmp_path):
    files = {"METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n", "RECORD": ""}
    files["WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    members = {f"tiny-1.dist-info/{name}": text for name, text in files.items()} | {"kiln_tiny.py": "ANSWER = 42"}
    wheel = zipped(tmp_path / "tiny-1-py3-none-any.whl", members)
    (tmp_path / "requirements.txt").write_text(f"--no-index\n./{wheel.name}\n")
    (tmp_path / "needy.py").write_text("import kiln_tiny\ndef handle(data, context): return [kiln_tiny.ANSWER]")
    url = archive(
        tmp_path,
        "needy",
        tmp_path / "needy.py",
        extra=[wheel],
        files={"requirementsFile": tmp_path / "requirements.txt"},
    )
    with serving_store(tmp_path, "--models", url, "--set", "install_py_dep_per_model=true") as client:
        assert client.ask("needy").json() == 42
