"""Writes the manual's tables and the README's chart from the results stored in benchmarks/figures.

A page asks for a table with `<!-- measured: tuning.race --only growth -->`, which names a module of benchmarks/ and its
arguments. If that prints several tables, ` #2` after it asks for the second. `<!-- end -->` follows the table.
"""

import argparse
import itertools
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import chart

ROOT = Path(__file__).parent.parent
FIGURES = ROOT / "benchmarks/figures"
_PLACE = re.compile(r"(<!-- measured: (?P<command>[^#\n]+?)(?: #(?P<index>\d+))? -->\n).*?(<!-- end -->)", re.DOTALL)

Table = list[list[str]]  # The heading comes first.

# The chart's bars: a task, its peer, the command that races them, and the column of the ratio.
_FROZEN = "frozen.race --rounds 15 --against compiled inductor onnxruntime openvino"
HEADLINES = [
    ("Inference, 42 architectures", "Inductor", "libraries.architectures --peers inductor", "over inductor"),
    ("Inference, 10 models", "Inductor", "race --quick", "over inductor"),
    ("Training, 3 models", "Inductor", "race training --quick", "over inductor"),
    ("Exported, 10 models", "best of ONNX Runtime, OpenVINO, Inductor", _FROZEN, "loaded over the best peer"),
    ("int8, 5 models", "ONNX Runtime's int8", "quantized.race", "over int8"),
    ("14 models, TF32 off", "Inductor", "gpu --only models --rounds 10", "speed-up, default"),
    ("Reading a prompt", "llama.cpp", "generation.race", "prompt"),
    ("Generating tokens", "llama.cpp", "generation.race", "steps"),
]


def pages() -> list[Path]:
    return sorted((ROOT / "docs").rglob("*.md"))


def commands() -> list[str]:
    places = (place for page in pages() for place in _PLACE.finditer(page.read_text(encoding="utf-8")))
    return list(dict.fromkeys(place["command"] for place in places))


def measure(command: str) -> None:
    from .machine import describe_machine

    arguments = [sys.executable, "-m", *shlex.split(f"benchmarks.{command}")]
    output = subprocess.run(arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(output)
    result = {"command": command, "machine": describe_machine(), "tables": tables_in(output)}
    _file_of(command).write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")


def tables_in(output: str) -> list[Table]:
    runs = itertools.groupby(output.splitlines(), lambda line: line.startswith("|"))
    tables = ([line for line in lines if not line.startswith("|--")] for is_table, lines in runs if is_table)
    return [[[cell.strip() for cell in line.split("|")[1:-1]] for line in table] for table in tables]


def with_stored_tables(page: str) -> str:
    def fill(place: re.Match[str]) -> str:
        result = _stored(place["command"])
        heading, *rows = result["tables"][int(place["index"] or 1) - 1]
        lines = [_line(heading), "|---|" + "--:|" * (len(heading) - 1)]
        lines += [_line([name, *map(_rounded, cells)]) for name, *cells in rows]
        machine = "{CPU}, {ISA}, torch {torch}".format(**result["machine"])
        if place["command"].startswith("gpu"):
            machine = f"{result['machine']['GPU']} beside {machine}"
        return "\n".join([place[1], *lines, "", f"*`python -m benchmarks.{place['command']}` on {machine}.*", place[4]])

    return _PLACE.sub(fill, page)


def headline(task: str, peer: str, command: str, column: str) -> chart.Headline:
    """From the command's first table, which has a row with the geometric mean."""
    result = _stored(command)
    heading, *rows = result["tables"][0]
    ratios = [(row[0], float(row[heading.index(column)].removesuffix("x"))) for row in rows]
    [mean] = (ratio for name, ratio in ratios if name.endswith("geometric mean"))
    device = result["machine"]["GPU"] if command.startswith("gpu") else result["machine"]["ISA"].upper()
    return chart.Headline(task, peer, device, mean, min(ratio for _, ratio in ratios))


def _stored(command: str) -> Any:
    return json.loads(_file_of(command).read_text(encoding="utf-8"))


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _rounded(cell: str) -> str:
    """No figure repeats to more than three digits."""
    if not re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", cell):
        return cell
    return f"{float(cell):,.0f}" if abs(float(cell)) >= 100 else f"{float(cell):.3g}"


def _file_of(command: str) -> Path:
    return FIGURES / f"{re.sub(r'[^a-z0-9]+', '-', command.lower())}.json"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("--measure", metavar="PREFIX", help="first run the commands that begin so, such as `tuning`")
    prefix = parser.parse_args(arguments).measure
    if prefix is not None:
        if not (chosen := [command for command in commands() if command.startswith(prefix)]):
            parser.error(f"no page asks for {prefix!r}; they ask for: {'; '.join(commands())}")
        for command in chosen:
            measure(command)
    for page in pages():
        page.write_text(with_stored_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    chart.write([headline(*each) for each in HEADLINES], ROOT / "docs/benchmarks/speed.svg")


if __name__ == "__main__":
    main()
