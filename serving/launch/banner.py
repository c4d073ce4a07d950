"""What the server prints once it is ready."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..config.samples import read_sample
from ..frontend.tokens import Tokens
from ..transport.records import Model


def banner(models: list[Model], addresses: Mapping[str, str], tokens: Tokens | None) -> str:
    lines = [f"  {api:17}{address}" for api, address in addresses.items()]
    if tokens and tokens.path:
        lines.append(f"  {'keys':17}{tokens.path}")
    elif not tokens:
        lines.append(f"  {'keys':17}off: whoever reaches these addresses may use them")
    if tokens and tokens.lasting:
        counts = ", ".join(f"{len(keys)} for {role}" for role, keys in tokens.lasting.items())
        lines.append(f"  {'lasting keys':17}{counts}")
    names = ", ".join(" ".join(model.key) for model in models) or "no model yet"
    hints = _hints(models[0] if models else None, addresses["inference"], tokens)
    return "\n".join([f"Serving {names}", *lines, "", *hints])


def _hints(model: Model | None, address: str, tokens: Tokens | None) -> Iterator[str]:
    curl = "curl"
    if address.startswith("unix:"):
        curl, address = f"curl --unix-socket {shlex.quote(address.removeprefix('unix:'))}", "http://localhost"
    address = address.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    if tokens and not tokens.path and "inference" in tokens.lasting:
        curl += ' -H "Authorization: Bearer $KEY"'
    elif tokens:  # Output ends up in logs, so the line reads the key and does not hold it.
        file = shlex.quote(str(tokens.path or "key_file.json"))
        curl += f""" -H "Authorization: Bearer $(grep -A1 '"inference"' {file} | grep -oE '[0-9a-f]{{32}}')\""""
    if model and "alias" in model.deployment.recipe.manifest["model"]:
        yield f"For OpenAI's clients, the base URL is {address}/v1. Try it:\n  {curl} {address}/v1/models"
        return
    paths = [Path(model.deployment.recipe.folder, each) for each in model.deployment.recipe.warmup] if model else []
    samples = [path for path in paths if path.is_file()]  # A model without workers has not yet looked for them.
    if not samples:
        yield f"Try it:\n  {curl} {address}/ping"
    if model and samples:
        path = samples[0]
        sample = read_sample(path)
        data = f"-H 'Content-Type: {sample.media_type}' --data-binary {shlex.quote(f'@{path}')}"
        yield f"Try it:\n  {curl} {data} {address}{sample.route(model.key[0])}"
    elif model:
        data = "-H 'Content-Type: application/json' --data '[1.0, 2.0, 3.0]'"
        yield f"Predict, with your model's input as the data:\n  {curl} {data} {address}/predictions/{model.key[0]}"
