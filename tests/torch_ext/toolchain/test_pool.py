import threading

from torchkiln.torch_ext.toolchain import pool


def test_a_build_that_is_needed_does_not_wait_behind_guesses(monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)
    builds, release, calls = pool.BuildPool(), threading.Event(), []
    slow = builds.submit("slow", release.wait, is_guess=True)
    builds.submit("needed", lambda: calls.append("guess"), is_guess=True)
    builds.submit("needed", lambda: calls.append("needed")).result(timeout=30)
    release.set()
    assert builds.submit("slow", lambda: calls.append("again")).result(timeout=30) is slow.result() is True
    assert calls == ["needed"]
