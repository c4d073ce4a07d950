"""The models by name and version."""

from collections.abc import Iterable, Iterator

from ..errors import Conflict, DefaultVersionInUse, ModelNotFound, VersionNotFound
from ..transport.records import Key, Model


class Registry:
    def __init__(self, models: Iterable[Model] = (), defaults: Iterable[Key] = ()) -> None:
        self.versions: dict[str, dict[str, Model]] = {}
        self.defaults: dict[str, Model] = {}
        for model in models:
            self.add(model)
        self.defaults |= {name: self.versions[name][version] for name, version in defaults}

    def __iter__(self) -> Iterator[Model]:
        return (model for versions in self.versions.values() for model in versions.values())

    def find(self, name: str, version: str | None = None) -> Model:
        if name not in self.defaults:
            raise ModelNotFound(f"Model not found: {name}")
        if not version:
            return self.defaults[name]
        if version not in self.versions[name]:
            raise VersionNotFound(f"Model version: {version} does not exist for model: {name}")
        return self.versions[name][version]

    def add(self, model: Model) -> None:
        name, version = model.key[0], model.version
        if version in self.versions.get(name, ()):
            raise Conflict(f"Model version {version} is already registered for model {name}")
        if (other := self.defaults.get(name)) and (workflow := other.workflow or model.workflow):
            raise Conflict(f"A node of the workflow {workflow} and another model cannot both be named {name}")
        self.versions.setdefault(name, {})[version] = model
        self.defaults.setdefault(name, model)

    def replace(self, old: Model, new: Model) -> None:
        """They have the same name and version."""
        name = old.key[0]
        self.versions[name][old.version] = new
        if self.defaults[name] is old:
            self.defaults[name] = new

    def check_removable(self, model: Model) -> None:
        name, _ = model.key
        if model.workflow:
            raise Conflict(f"Model {name} is a node of the workflow {model.workflow}. Unregister the workflow.")
        if self.defaults[name] is model and len(self.versions[name]) > 1:
            raise DefaultVersionInUse(f"Cannot remove default version for model {name}")

    def holds(self, model: Model) -> bool:
        name, version = model.key[0], model.version
        return self.versions.get(name, {}).get(version) is model

    def remove(self, model: Model) -> None:
        name, version = model.key[0], model.version
        del self.versions[name][version]
        if not self.versions[name]:
            del self.versions[name], self.defaults[name]
        elif self.defaults[name] is model:
            self.defaults[name] = next(iter(self.versions[name].values()))
