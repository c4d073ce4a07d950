"""ReportCallback, with the real Lightning and transformers."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

from tests.tuning.trainers import BATCHES, EPOCHS, StopSecond, fit_lightning, fit_transformers
from torchkiln.tuning import Discrete, Study, TrialsFailed, tune
from torchkiln.tuning.lightning import ReportCallback

pytestmark = pytest.mark.slow

FITS = pytest.mark.parametrize("fit", [fit_lightning, fit_transformers])
SEARCH = {"name": "s", "policy": "grid", "progress": False}


def tuned(fit, seen=None, **settings):
    return tune(x=Discrete(1, 2, 3))(lambda x: fit(x, [] if seen is None else seen, **settings))


def curve(x, epochs=EPOCHS):
    return pytest.approx({epoch: x + 1 / (epoch + 1) for epoch in range(epochs)})


def check_second_is_stopped(study):
    assert [(trial.state, trial.curve) for trial in study.trials[:2]] == [
        ("completed", curve(1)),
        ("stopped", curve(2, 2)),
    ], study.trials[0].note


@FITS
def test_each_validation_is_a_step_and_a_stop_trains_no_further(fit):
    study = tuned(fit, seen := []).optimize(2, stopping=StopSecond(), **SEARCH)
    check_second_is_stopped(study)
    assert seen == [1] * EPOCHS * BATCHES + [2] * 2 * BATCHES
    name, value = ("step", 7) if fit is fit_lightning else ("epoch", EPOCHS)
    assert study.best.metrics[name] == value and {"train_loss", "loss"} & set(study.best.metrics)


@pytest.mark.parametrize(
    ("fit", "settings"), [(fit_lightning, {}), (fit_lightning, {"val_check_interval": 2}), (fit_transformers, {})]
)
def test_a_paused_trial_goes_on_from_the_checkpoint_of_its_last_step(fit, settings):
    train = tuned(fit, seen := [], saves=True, **settings)
    assert [trial.state for trial in train.optimize(1, steps=1, **SEARCH).trials] == ["paused"]
    best = train.optimize(1, steps=10, **SEARCH).best
    assert best.curve == curve(1) and len(seen) == EPOCHS * BATCHES


@FITS
def test_outside_a_trial_the_function_runs_to_its_end(fit):
    assert tuned(fit)(x=2) == pytest.approx(2 + 1 / EPOCHS)
    assert tuned(fit, monitor="missing")(x=2) is None


@FITS
def test_a_missing_metric_is_named_beside_those_there_are(fit):
    with pytest.raises(TrialsFailed, match=r"monitors 'f1', which has not been logged. The metrics are: .*val_loss'"):
        tuned(fit, monitor="f1").optimize(1, **SEARCH)


def test_several_objectives_and_datasets():
    goal = {"a_loss": "minimize", "b_loss": "minimize"}
    [trial] = tuned(fit_transformers, datasets="ab").optimize(1, goal, **SEARCH).trials
    assert len(trial.curve) == EPOCHS and trial.value == pytest.approx(dict.fromkeys(goal, 1 + 1 / EPOCHS))
    with pytest.raises(TrialsFailed, match="a metric for each objective"):
        tuned(fit_lightning, monitor="val_loss").optimize(1, goal, **SEARCH | {"name": "other"})


def test_lightning_without_validation_reports_each_epoch():
    train = tuned(fit_lightning, monitor="train_loss", validates=False)
    assert train.optimize(1, **SEARCH).best.curve == curve(1)


def run_rank(rank, port):
    """With torchrun's variables. Real ranks would each take ten seconds to import the libraries."""
    own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "test"}
    os.environ.update({name: str(each) for name, each in own.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    for fit in fit_lightning, fit_transformers:
        tuned(fit, devices=2).optimize(2, stopping=StopSecond(), **SEARCH | {"name": fit.__name__})
    with pytest.raises(TrialsFailed, match="monitors 'f1'"):
        tuned(fit_lightning, devices=2, monitor="f1").optimize(1, **SEARCH)
    for fit in fit_lightning, fit_transformers:
        with pytest.raises(TrialsFailed, match="do not share this trial"):
            tuned(fit, devices=2).optimize(1, storage="sqlite://", ranks="independent", **SEARCH)


@pytest.fixture
def _on_loopback():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"):  # It also undoes Lightning's.
        yield


def fork_two_ranks_of_a_launcher():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(n, port)) for n in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(timeout=45)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    check_second_is_stopped(Study.load("fit_lightning"))
    check_second_is_stopped(Study.load("fit_transformers"))


def fork_ranks():
    fork_two_ranks_of_a_launcher()
    forked = {"devices": 2, "strategy": "ddp_fork"}
    train = tuned(fit_lightning, **forked)
    check_second_is_stopped(train.optimize(2, stopping=StopSecond(), **SEARCH | {"name": "forked"}))
    with pytest.raises(TrialsFailed, match="inside the tuned function"):
        tuned(fit_lightning, callback=ReportCallback(), **forked).optimize(1, **SEARCH | {"name": "early"})


@pytest.mark.usefixtures("_on_loopback")
def test_ranks_of_a_launcher_and_those_that_lightning_forks():
    """In a new process, since one that has run autograd cannot fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(fork_ranks).result(timeout=200)


@pytest.mark.usefixtures("_on_loopback")
def test_a_process_that_lightning_spawns():
    train = tuned(fit_lightning, callback=ReportCallback(), strategy="ddp_spawn")
    [trial] = train.optimize(1, steps=2, **SEARCH).trials
    assert (trial.state, trial.curve) == ("paused", curve(1, 2))
