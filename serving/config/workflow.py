"""A workflow's specification: its nodes, their settings, and which feeds which."""

import graphlib
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from ..errors import ServingError, summarize
from .model import Workers
from .spelling import did_you_mean, meant

MAX_NODES = 64  # Each is a process at the least.
_MAX_RETRIES = 100


class InvalidWorkflow(ServingError):
    status, type_name = 400, "InvalidWorkflowException"


class WorkflowNotFound(ServingError):
    status, type_name = 404, "WorkflowNotFoundException"


class NodeSettings(BaseModel):
    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), frozen=True)

    min_workers: Workers = 1
    max_workers: Workers | None = None
    batch_size: Annotated[int, Field(ge=1, le=65536)] = 1
    max_batch_delay: Annotated[NonNegativeInt, Field(le=10**9)] = 50
    retry_attempts: Annotated[NonNegativeInt, Field(le=_MAX_RETRIES)] | None = None  # None: one, if it is idempotent.
    timeout_ms: Annotated[int, Field(ge=1, le=2**31)] = 10_000

    def for_model(self) -> dict[str, int]:
        """As in model-config.yaml. TorchServe goes by max-workers alone, so that wins where the two disagree."""
        max_workers = max(self.min_workers, 1) if self.max_workers is None else self.max_workers
        return {
            "minWorkers": min(self.min_workers, max_workers),
            "maxWorkers": max_workers,
            "batchSize": self.batch_size,
            "maxBatchDelay": self.max_batch_delay,
        }


_KEYS = [str(field.alias) for field in NodeSettings.model_fields.values()]
_OF_FUNCTIONS = {"min_workers": 1, "max_workers": 1, "batch_size": 1, "max_batch_delay": 0}


class Node(BaseModel):
    url: str | None  # None for a function of the workflow's handler.
    settings: NodeSettings
    parents: list[str]


class Specification(BaseModel):
    defaults: NodeSettings
    dag: dict[str, list[str]]  # The children of each node, as they are written.
    nodes: dict[str, Node]

    @property
    def leaves(self) -> list[str]:
        return [name for name in self.nodes if not self.dag.get(name)]

    def stages(self) -> list[tuple[str, ...]]:
        """Each node comes in a later one than its parents."""
        sorter, stages = graphlib.TopologicalSorter({name: node.parents for name, node in self.nodes.items()}), []
        sorter.prepare()
        while stage := sorter.get_ready():
            stages.append(stage)
            sorter.done(*stage)
        return stages


def node_model_name(workflow: str, node: str) -> str:
    return f"{workflow}__{node}"


def specification(content: Mapping[str, Any]) -> Specification:
    """A model that the dag does not use is left out."""
    if not isinstance(section := content.get("models") or {}, dict):
        raise InvalidWorkflow("`models` must hold settings, and the models by name.")
    shared = {key: value for key, value in section.items() if key in _KEYS}
    models = {name: value for name, value in section.items() if name not in _KEYS}
    for name, model in models.items():
        if not isinstance(model, dict) and (guess := meant(name, _KEYS)):
            raise InvalidWorkflow(did_you_mean(f"models.{name}", guess))
        if not (isinstance(model, dict) and isinstance(model.get("url"), str) and model["url"].strip()):
            raise InvalidWorkflow(f"models.{name} is no setting, so it must be a model with a `url`.")
    defaults, dag, nodes = _settings(shared, "models"), _dag(content.get("dag")), {}
    names = dict.fromkeys([*dag, *(child for children in dag.values() for child in children)])
    if len(names) > MAX_NODES:
        raise InvalidWorkflow(f"The dag has {len(names):,} nodes, and a workflow may have {MAX_NODES}.")
    for name in names:
        parents = [parent for parent, children in dag.items() if name in children]
        if model := models.get(name):
            settings = _settings(shared | model, f"models.{name}")
            nodes[name] = Node(url=model["url"].strip(), settings=settings, parents=parents)
        else:
            nodes[name] = Node(url=None, settings=defaults.model_copy(update=_OF_FUNCTIONS), parents=parents)
    spec = Specification(defaults=defaults, dag=dag, nodes=nodes)
    try:
        spec.stages()
    except graphlib.CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise InvalidWorkflow(f"The dag has a cycle: {cycle}.", type_name="InvalidDAGException") from None
    return spec


def _settings(given: Mapping[Any, Any], place: str) -> NodeSettings:
    """Other keys are ignored, as in TorchServe, unless they are near misses."""
    for key in given:
        if key not in _KEYS and (guess := meant(key, _KEYS)):
            raise InvalidWorkflow(did_you_mean(f"{place}.{key}", guess))
    try:
        return NodeSettings.model_validate({key: given[key] for key in _KEYS if given.get(key) is not None})
    except ValidationError as error:
        raise InvalidWorkflow(f"{place}: {summarize(error.errors())}") from None


def _dag(given: Any) -> dict[str, list[str]]:
    if not (isinstance(given, dict) and given):
        raise InvalidWorkflow("The specification needs a `dag`, with lines such as `first: [second, third]`.")
    dag = {}
    for parent, children in given.items():
        if not isinstance(children, list | None):
            raise InvalidWorkflow(f"dag.{parent} must be a list of nodes, such as [second, third].")
        named = [child for child in children or () if child is not None and str(child).strip()]
        if not all(isinstance(name, str) for name in (parent, *named)):
            raise InvalidWorkflow(f"dag.{parent} has a name that YAML does not read as text. Put it in quotes.")
        dag[parent] = list(dict.fromkeys(named))
    return dag
