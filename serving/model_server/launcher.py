"""An instance's command, inside the launcher that the settings name, and its environment."""

import os
import re
import sys
from pathlib import Path

from ..transport.records import Deployment
from ..transport.wire import Launch
from .hardware.gpus import read_gpus

_INSTANCE = f"{__name__.rsplit('.', 2)[0]}.instance"


def instance_command(deployment: Deployment, launch: Launch, socket_address: str) -> list[str]:
    kiln = deployment.settings.kiln
    fields = {
        "model_dir": launch.recipe.folder,
        "socket_dir": str(Path(socket_address).parent),
        "cpus": ",".join(map(str, launch.cpus)),
        "threads": str(launch.threads),
        "gpu": "" if launch.gpu is None else read_gpus()[launch.gpu].id,
    }
    # Word by word, so that a folder's name stays one argument. Other braces are the launcher's own.
    launcher = [re.sub(r"{(\w+)}", lambda match: fields.get(match[1], match[0]), word) for word in kiln.launcher]
    # -P keeps the model's files from shadowing our imports.
    return [*launcher, kiln.python or sys.executable, "-P", "-u", "-m", _INSTANCE, socket_address]


def instance_environment(deployment: Deployment) -> dict[str, str]:
    hidden = deployment.hidden_variables
    variables = {key: value for key, value in os.environ.items() if not (hidden and re.fullmatch(hidden, key))}
    if paths := variables.get("PYTHONPATH"):  # An instance starts in another folder.
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return variables
