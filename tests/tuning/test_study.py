"""The contract of a study, on every kind of storage."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from torchkiln.tuning import Choice, Float, Int, Policy, SearchExhausted, Study, play

SPACE = {"x": Float(-5, 5)}


@pytest.fixture
def join(storage):
    def join(space=SPACE, name="s", **settings):
        return Study(name, space, storage=storage, **{"seed": 0, "policy": "random", **settings})

    return join


def test_a_trial_from_start_to_end_as_another_process_sees_it(join, storage):
    trial = join().suggest()
    assert (trial.number, trial.state, trial.value) == (0, "running", None)
    trial.report(3.0, 10)
    trial.report(2)
    trial.report(2.5, 10)
    assert not trial.should_stop()
    trial.complete()
    [seen] = Study.load("s", storage=storage).trials
    assert (seen.state, seen.value, seen.curve, seen.params) == ("completed", 2.5, {10: 2.5, 11: 2.0}, trial.params)
    with pytest.raises(RuntimeError, match="Trial 0 is already completed"):
        trial.complete(0.0)
    assert trial.value == 2.5


def test_the_best_follows_the_goal_and_ignores_trials_without_a_result(join):
    study = join(goal="maximize")
    with pytest.raises(ValueError, match="has a result yet"):
        _ = study.best
    for value in 1.0, 4.0, math.inf, math.nan, 2.0:
        study.suggest().complete(value)
    study.suggest().report(9.0)
    study.suggest().infeasible("too large")
    assert study.best.number == 1
    assert [trial.state for trial in study.trials[2:]] == [
        "infeasible",
        "infeasible",
        "completed",
        "running",
        "infeasible",
    ]
    assert study.trials[-1].note == "too large"


def test_several_objectives(join):
    study = join(goal={"loss": "minimize", "speed": "maximize"})
    for loss, speed in (1, 1), (2, 3), (3, 2), (1, 0):
        study.suggest().complete({"loss": loss, "speed": speed})
    assert [trial.value for trial in study.pareto] == [{"loss": 1, "speed": 1}, {"loss": 2, "speed": 3}]
    with pytest.raises(ValueError, match=r"study\.pareto"):
        _ = study.best
    with pytest.raises(TypeError, match="dictionary with 'loss', 'speed'"):
        study.suggest().complete(1.0)


def test_callers_with_one_handle_share_a_trial(join):
    first, second = join().suggest("a"), join().suggest("a")
    assert first.number == second.number != join().suggest("b").number
    first.complete(1.0)
    second.complete(2.0)
    assert second.value == 1.0
    assert join().suggest("a").number == 2


def test_queued_and_overridden_parameters(join):
    study = join({"kind": Choice("a", ("b", 1)), "n": Int(1, 9).when(kind="a")})
    study.enqueue(kind="a", n=3)
    with pytest.raises(ValueError, match="Parameter 'n': 10 is not a number from 1 to 9"):
        study.enqueue(kind="a", n=10)
    trial = study.suggest()
    assert trial.params == {"kind": "a", "n": 3}
    trial.override(kind=("b", 1))
    assert study.trials[0].params == {"kind": ("b", 1)}
    with pytest.raises(ValueError, match="no parameter 'm'"):
        trial.override(m=1)


def test_a_resumed_study_may_change_its_ranges_but_not_its_meaning(join):
    join({"x": Float(0, 1), "c": Choice("a")}).suggest().complete(1.0)
    study = join({"x": Float(5, 6), "c": Choice("a", "b")}, policy=None)
    assert 5 <= study.suggest().params["x"] <= 6
    assert study.best.params["x"] <= 1
    with pytest.raises(ValueError, match="Parameter 'x' was Float"):
        join({"x": Choice("a")})
    with pytest.raises(ValueError, match="has the goal 'minimize'"):
        join(goal="maximize")


def test_a_seed_repeats_the_search(join):
    first, second, other = (join(name=name, seed=seed) for name, seed in (("a", 1), ("b", 1), ("c", 2)))
    assert first.suggest().params == second.suggest().params != other.suggest().params


def test_workers_that_ask_at_once_get_different_trials(join):
    studies = [join({"n": Int(1, 40)}) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        trials = [t for some in pool.map(lambda study: [study.suggest() for _ in range(6)], studies) for t in some]
    assert sorted(trial.number for trial in trials) == list(range(24))
    assert len({trial.params["n"] for trial in trials}) == 24


def silent_trial(study):
    trial = study.suggest()
    study.heartbeat.discard(trial.number)
    time.sleep(study.heartbeat.lease * 1.5)
    return trial


@pytest.mark.slow
def test_a_silent_trial_is_lost_and_runs_again_in_its_folder_a_bounded_number_of_times(join):
    study = join(heartbeat=0.05)
    first, second, third = (silent_trial(study) for _ in range(3))
    fourth = study.suggest()
    assert first.params == second.params == third.params != fourth.params
    assert first.directory == third.directory != fourth.directory
    assert [trial.state for trial in study.trials] == ["lost", "lost", "failed", "running"]
    first.complete(7.0)
    assert study.best == first and first.value == 7.0


def test_a_late_result_counts_and_its_parameters_do_not_run_again(join):
    study = join()
    slow = study.suggest()
    slow.report(3.0)
    slow.abandon()
    slow.report(2.0)
    slow.complete()
    assert (slow.state, slow.value, slow.curve, slow.note) == ("completed", 2.0, {0: 3.0, 1: 2.0}, None)
    assert not study.mirror.queued and study.claim(limit=1) is None
    with pytest.raises(RuntimeError, match="already completed"):
        slow.report(1.0)


def test_a_lost_trial_that_was_told_to_stop_does_not_pass_for_a_whole_run(join):
    study = join()
    trial = study.suggest()
    trial.abandon()
    assert trial.should_stop()
    with pytest.warns(match="did not run to its end"):
        trial.complete(1.0)
    assert trial.state == "lost" and study.suggest().params == trial.params


def test_a_stopped_trial_is_neither_the_best_nor_on_the_front(join):
    study = join()
    stopped = study.suggest()
    stopped.request_stop()
    stopped.complete(1.0)
    with pytest.raises(ValueError, match="run to its end"):
        _ = study.best
    study.suggest().complete(2.0)
    assert study.pareto == [study.best] and study.best.value == 2.0


def test_lost_and_queued_parameters_run_only_if_the_new_space_has_them(join):
    before = join({"x": Float(0, 9)}, heartbeat=0.1)
    for x in 8, 7, 1, 9, 2:
        before.enqueue(x=x)
    interrupted = before.suggest()
    silent_trial(before)
    interrupted.abandon()
    narrowed = join({"x": Int(0, 3)})
    kept = [narrowed.suggest() for _ in range(2)]
    assert [repr(trial.params["x"]) for trial in kept] == ["1", "2"] and not narrowed.mirror.queued
    assert [trial.state for trial in narrowed.trials[:2]] == ["lost", "lost"]
    kept[0].abandon()
    assert join({"x": Int(0, 3), "y": Int(0, 3)}).suggest().params.keys() == {"x", "y"}


@pytest.mark.slow
def test_heartbeats_keep_a_slow_trial(join):
    trial = join(heartbeat=0.25).suggest()
    time.sleep(2)
    assert join().suggest().params != trial.params
    assert not trial.should_stop()


class Counting(Policy):
    def suggest(self, spec, trials, count, rng):
        return [{"x": len(trials)}] if len(trials) < 3 else []

    def stop(self, spec, trials):
        return [trial.number for trial in trials if trial.value == 13]


def test_a_users_policy_suggests_and_stops(join):
    study = join(policy=Counting())
    trials = [study.suggest() for _ in range(3)]
    assert [trial.params["x"] for trial in trials] == [0, 1, 2]
    trials[1].report(13)
    assert [trial.should_stop() for trial in trials] == [False, True, False]
    trials[1].complete()
    assert trials[1].state == "stopped"
    with pytest.raises(SearchExhausted):
        study.suggest()


def test_a_playground_with_no_time_left_returns(join):
    class NeverAsked(Policy):
        def stop(self, spec, trials):
            raise AssertionError

    play(join(), NeverAsked(), seconds=0)


def test_a_playground_steers_workers_that_know_nothing_of_it(join):
    worker, host, done = join(), join(), threading.Event()
    revision = worker.store.changes("s", 0).revision
    playground = threading.Thread(target=play, args=(host, Counting()), kwargs={"seconds": 60, "until": done})
    playground.start()
    while worker.store.changes("s", 0).revision == revision:
        time.sleep(0.01)
    trials = [worker.suggest() for _ in range(2)]
    trials[0].report(13)
    while playground.is_alive() and not trials[0].should_stop():
        time.sleep(0.01)
    done.set()
    playground.join()
    assert [trial.params["x"] for trial in trials] == [0, 1]
    assert trials[0].should_stop() and worker.suggest().params["x"] != 2


def test_any_note_can_be_stored(join):
    trial = join().suggest()
    trial.fail("é\0\udc80")
    assert trial.note == r"é\x00\udc80"
    trial = join().suggest()
    trial.infeasible(MemoryError("too large"))
    assert trial.note == "too large"


def test_names_stay_text(join, storage, tmp_path):
    name = "../é'; DROP TABLE kiln_trials; --%s?#"
    trial = join({name: Choice(name)}, name=name).suggest(worker=name)
    assert Study.load(name, storage).trials[0].params == {name: name}
    assert trial.directory.parent.parent == tmp_path / "kiln-trials"
    with pytest.raises(LookupError, match=r"no study named 'other'\. The storage has: "):
        Study.load("other", storage)
