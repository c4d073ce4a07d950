"""Lets a checkout run as if it were installed, beside the packages that a GPU's machine already has."""

import importlib.util
import os
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def stand_in_for_install(folder: Path) -> None:
    """Fills `folder` with the package's names and entry points, for this process and its children."""
    if importlib.util.find_spec("torchkiln"):
        return
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    for package, source in settings["tool"]["setuptools"]["package-dir"].items():
        link = folder.joinpath(*package.split("."))
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(ROOT / source)
    metadata = folder / f"{project['name']}-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    with open(metadata / "entry_points.txt", "w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {target}" for name, target in points.items()), sep="\n", file=file)
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
