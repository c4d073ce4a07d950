import re
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from torchkiln.cli.main import app
from torchkiln.cli.messages import visible
from torchkiln.torch_ext import Engine

from ..torch_ext.generation.models import write_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("chat"), max_position_embeddings=30_000, eos_token_id=None)
    return folder


def test_a_conversation(folder):
    typed = f"Hi\r\n\n  Again \n{'x' * 30_000}\n/clear\nHi\n"
    result = CliRunner().invoke(app, ["chat", str(folder), "--max-new-tokens", "12"], input=typed)
    engine, messages = Engine.from_pretrained(folder, {"quantize": None}), [{"role": "user", "content": "Hi"}]
    first = engine.generate(messages, 12)
    second = engine.generate(
        [*messages, {"role": "assistant", "content": first}, {"role": "user", "content": "Again"}], 12
    )
    assert result.exit_code == 0
    assert result.stdout.replace("\t", "\\t") == "".join(f"{visible(each)}\n" for each in (first, second, first))
    assert len(re.findall(r"12 tokens, [\d.]+ tokens/s", result.stderr)) == 3
    assert "past the context of 30000. /clear" in result.stderr


def test_ctrl_c_ends_the_answer_and_not_the_chat(folder, tmp_path):
    Engine.from_pretrained(folder, {"quantize": None}).save(tmp_path / "model.kiln")
    command = [sys.executable, "-m", "torchkiln.cli", "chat", tmp_path / "model.kiln", "--max-new-tokens", "29000"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        process.stdin.write(b"Hi\n"), process.stdin.flush()
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(b"x" * 30_000 + b"\n", timeout=60)[1].decode()
    assert process.returncode == 0 and re.search(r"interrupted\]\n.*past the context", errors)


def test_a_mistake_gets_a_message(folder):
    for arguments, cause in (
        ([folder, "--quantize", "int3"], "Unknown kiln quantize"),
        ([folder / "config.json"], "damaged"),
    ):
        result = CliRunner().invoke(app, ["chat", *map(str, arguments)])
        assert result.exit_code == 1 and cause in result.stderr
