"""Workers whose storage is a service. The contract suite in test_study.py runs over it too."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.namespaces import captured, two_machines
from torchkiln.tuning import Float, Study, tune
from torchkiln.tuning.storage import Database, open_store
from torchkiln.tuning.storage.engine import StorageError
from torchkiln.tuning.storage.remote import Remote
from torchkiln.tuning.storage.store import StoreUnreachable

pytestmark = pytest.mark.slow

SPACE = {"x": Float(-5, 5)}
PLAYGROUND = """
import sys
from torchkiln.tuning import Policy, Study, play

class Counting(Policy):
    def suggest(self, spec, trials, count, rng):
        return [{"x": len(trials)}] if len(trials) < 3 else []

    def stop(self, spec, trials):
        return [trial.number for trial in trials if trial.value == 13]

play(Study.load("s", sys.argv[1], policy="random"), Counting(), seconds=120)
"""


class LosesAnswers:
    """Makes each write, and fails before it answers. Only the second try is answered, by a store that is new."""

    def __init__(self, url):
        self.url, self.store, self.has_failed = url, Database(url), False

    def __getattr__(self, name):
        def write(*arguments):
            answer = getattr(self.store, name)(*arguments)
            self.has_failed = not self.has_failed
            if self.has_failed:
                self.store = Database(self.url)
                raise StoreUnreachable("The answer was lost.")
            return answer

        return write if name in ("define", "claim", "update", "enqueue") else getattr(self.store, name)


def test_a_request_whose_answer_was_lost_takes_effect_once(serve, database):
    study = Study("s", SPACE, storage=serve(LosesAnswers(database)).url, policy="random", heartbeat=None)
    study.enqueue(x=1)
    first, second = study.suggest(), study.suggest()
    first.report(3)
    first.complete(2)
    second.abandon()
    assert [(trial.state, trial.curve) for trial in study.trials] == [("completed", {0: 3}), ("lost", {})]
    assert first.params == {"x": 1} != second.params
    assert study.mirror.queued == [second.params]


def test_a_worker_outlasts_a_restart_but_not_an_end(serve, sqlite):
    service = serve(sqlite)
    study = Study("s", SPACE, storage=service.url, policy="random", heartbeat=None)
    trial = study.suggest()
    with socket.socket() as placeholder, ThreadPoolExecutor() as pool:
        service.close()
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", service.port))  # So that the port goes to nobody else meanwhile.
        completing = pool.submit(trial.complete, 1.0)
        with pytest.raises(StoreUnreachable, match=f"{service.url} does not answer"):
            Remote(service.url, patience=0.2).studies()
        serve(sqlite, port=service.port)
        completing.result()
    assert study.best.value == 1


def test_worker_processes_with_a_token(serve, sqlite, monkeypatch):
    address = serve(sqlite, token="sesame").url
    train = tune(**SPACE)(lambda x: x**2)
    with pytest.raises(StorageError, match="KILN_STUDIES_TOKEN"):
        train.optimize(8, storage=address)
    monkeypatch.setenv("KILN_STUDIES_TOKEN", "sesame")
    train.optimize(8, name="s", workers=2, storage=address, policy="random", progress=False)
    trials = Study.load("s", sqlite).trials
    assert [trial.state for trial in trials] == ["completed"] * 8
    assert len({trial.params["x"] for trial in trials}) == 8


def test_a_playground_in_another_process(http):
    worker = Study("s", SPACE, storage=http, policy="random")
    revision = worker.store.changes("s", 0).revision
    with subprocess.Popen([sys.executable, "-c", PLAYGROUND, http]) as playground:
        while playground.poll() is None and worker.store.changes("s", 0).revision == revision:
            time.sleep(0.05)
        trials = [worker.suggest() for _ in range(3)]
        trials[1].report(13)
        while playground.poll() is None and not trials[1].should_stop():
            time.sleep(0.05)
        assert worker.suggest().params["x"] != 3  # The playground has run out, and leaves.
    assert playground.returncode == 0
    assert [(trial.params["x"], trial.should_stop()) for trial in trials] == [(0, False), (1, True), (2, False)]


def test_names_that_a_url_would_change(http):
    names = ["..", ".", "a/b", "a%2Fb", "a+b", "a b", "a&since=9#", "/"]
    for name in names:
        Study(name, SPACE, storage=http, policy="random")
    assert [row.name for row in open_store(http).studies()] == names


def test_a_wrong_address_is_named(http):
    for address in "http://", http.replace("//", "//user:secret@"), f"{http}/?study=s":
        with pytest.raises(ValueError, match="like http://host:port"):
            open_store(address)
    with pytest.raises(StorageError, match="Not Found"):
        open_store(f"{http}/elsewhere").studies()


def test_a_worker_leaves_alone_a_namesake_that_the_service_has_restarted_on(serve, sqlite):
    service = serve(sqlite)
    trial = Study("s", SPACE, storage=service.url, policy="random", heartbeat=None).suggest()
    namesake = Study("s", SPACE, storage="sqlite:///other.db", policy="random")
    namesake.suggest()
    service.close()
    serve("sqlite:///other.db", port=service.port)
    for act in lambda: trial.complete(1.0), trial.study.suggest, trial.should_stop:
        with pytest.raises(LookupError, match="another study named 's'"):
            act()
    assert [each.state for each in namesake.trials] == ["running"]


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_beyond_loopback_the_token_and_the_trials_cross_only_under_tls(serve, sqlite, monkeypatch, scheme):
    monkeypatch.setenv("KILN_STUDIES_TOKEN", "open-sesame-if-you-please")
    with two_machines() as (here, there), captured(here.interface) as traffic:
        service = serve(sqlite, host="0.0.0.0", token="open-sesame-if-you-please")
        assert Remote(f"{scheme}://127.0.0.1:{service.port}").studies() == []
        with there.entered():
            url = f"{scheme}://{here.address}:{service.port}"
            Study("private", SPACE, storage=url, policy="random", heartbeat=None).suggest().complete(1)
            plain = serve(sqlite, host=there.address, token="open-sesame-if-you-please", plain_http=True)
            monkeypatch.setenv("KILN_STUDIES_TOKEN", "another")
            with pytest.raises(StoreUnreachable, match="certificate is neither that of KILN_STUDIES_TOKEN"):
                Remote(url, patience=0).studies()
        with pytest.raises(StoreUnreachable, match="does not speak TLS"):
            Remote(plain.url, patience=0).studies()
    assert Study.load("private", sqlite).best.value == 1
    assert len(traffic) > 1000 and not [each for each in (b"sesame", b"another", b"private") if each in traffic]


def test_beyond_loopback_a_short_token_is_refused(serve, sqlite):
    with pytest.raises(ValueError, match="at least 16 characters"):
        serve(sqlite, host="0.0.0.0", token="short")
