import os
import pty
import time

import torch

from torchkiln.torch_ext import progress

from .harness import Compiled


def test_a_long_compile_shows_its_stages_on_a_terminal_alone(monkeypatch, capfd):
    report = progress.report
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0.01)
    monkeypatch.setattr(progress, "report", lambda stage: (report(stage), time.sleep(0.1)))
    Compiled(torch.cos)(torch.ones(3))
    assert "compiling" not in capfd.readouterr().err
    reader, writer = pty.openpty()
    with open(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", terminal)
        Compiled(torch.sin)(torch.ones(3))
        terminal.write("end")
        terminal.flush()
        shown = b""
        while not shown.endswith(b"end"):
            shown += os.read(reader, 4096)
    os.close(reader)
    assert b"s: lowering" in shown and b"s: building kernels" in shown and shown.endswith(b"\r\033[Kend")
