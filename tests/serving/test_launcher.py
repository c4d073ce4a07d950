"""Instances inside a real wrapper."""

import os
import shutil
import subprocess

import pytest

from tests.serving.harness import archive, serving_store

pytestmark = pytest.mark.slow

CONFINE = "bwrap --ro-bind / / --dev-bind /dev /dev --die-with-parent --chdir {model_dir}"


@pytest.fixture(autouse=True)
def needs_bubblewrap():
    if not shutil.which("bwrap"):
        assert not os.environ.get("KILN_TEST_NEEDS_BUBBLEWRAP"), "bwrap is not installed"
        pytest.skip("bwrap is not installed.")
    trial = subprocess.run([*CONFINE.format(model_dir="/").split(), "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"This system does not let bwrap run: {trial.stderr}")


def test_a_confined_instance_serves_cannot_write_and_is_replaced(client, deploy, tmp_path):
    deploy(kiln={"launcher": f"{CONFINE} --unshare-pid --proc /proc"})
    first = client.pids()
    assert client.ask(who=1).json()["pid"] < 10
    assert client.ask(bytes=1 << 20).content == bytes(range(256)) * 4096
    assert client.ask(note=str(tmp_path / "note")).status_code == 503 and not (tmp_path / "note").exists()
    assert client.ask(crash=True).status_code == 500
    assert client.ask(who=2).json()["who"] == 2 and client.pids() != first


def test_the_servers_launcher_beats_a_models_own_in_a_cluster_too(tmp_path):
    with serving_store(tmp_path, "--servers", 1, "--set", f"instance_launcher={CONFINE}") as client:
        client.register(archive(tmp_path, "probe", kiln={"launcher": "env"})).raise_for_status()
        assert client.ask(who=1).status_code == 200
        assert client.ask(note=str(tmp_path / "note")).status_code == 503 and not (tmp_path / "note").exists()


@pytest.mark.parametrize(("launcher", "cause"), [("no-such-wrapper", "no-such-wrapper"), ("false", "status 1")])
def test_a_launcher_that_fails_is_named(deploy, launcher, cause):
    assert cause in deploy(kiln={"launcher": launcher}, expect=500).json()["message"]
