"""Closed-loop load from wrk, with the body that `mlp_handler.py` takes."""

import json
import math
import subprocess
import tempfile
from typing import NamedTuple

BODY = json.dumps([round(math.sin(index), 4) for index in range(16)])
_SCRIPT = f"""
wrk.method, wrk.body, wrk.headers["Content-Type"] = "POST", "{BODY}", "application/json"
function done(summary, latency)
  local e = summary.errors
  print(summary.requests, summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
        latency:percentile(99) / 1e3, e.connect + e.read + e.write + e.status + e.timeout)
end
"""


class Load(NamedTuple):
    requests: float
    rate: float
    median_ms: float
    p99_ms: float


def load(url: str, connections: int, seconds: int, *headers: str) -> Load:
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        print(_SCRIPT, file=script, flush=True)
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", script.name, url]
        command += [f"-H{each}" for each in headers]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    *figures, failures = map(float, output.splitlines()[-1].split())
    if failures:
        raise RuntimeError(f"Requests failed:\n{output}")
    return Load(*figures)
