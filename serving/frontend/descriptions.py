"""What the management API says of a model, of a workflow, and of the whole service."""

from typing import Any

from ..config.server import host_and_port
from ..metrics import MetricStore
from ..routing.backups import backup_counters
from ..routing.router import Router
from ..transport.messages import GetStatuses
from ..transport.records import Key, Model, ModelView, PoolStatus, ServerView, Verdict, WorkerStatus, Workflow

Fields = dict[str, Any]
_UNLISTED = {"kiln", "device_type", "device_ids", "job_queue_size", "sequence_batching", "async_communication"}


async def describe_model(router: Router, model: Model) -> Fields:
    key, settings, answers = model.key, model.deployment.settings, await router.ask_servers(GetStatuses(model.key))
    statuses = {server: each.models[key] for server, each in answers.items() if key in each.models}
    workers = [_worker(server, each) for server, status in statuses.items() for each in status.workers]
    held = router.replica_sets[key].held if key in router.replica_sets else ()
    waiting = len(held) + sum(each.waiting for each in statuses.values())
    reasons = [each.not_compiled for each in statuses.values() if each.not_compiled]
    has_gpus = any(len(server.devices) > 1 for server in router.view.servers.values())
    return {
        "modelName": key[0],
        "modelVersion": model.version,
        "modelUrl": model.entry.shown_url,
        "runtime": "python",
        **settings.model_dump(by_alias=True, exclude=_UNLISTED),
        "stateful": settings.sequence_batching,
        "deviceType": "gpu" if has_gpus and settings.device_type != "cpu" else "cpu",
        "loadedAtStartup": model.is_from_start,
        "workers": workers,
        "jobQueueStatus": {
            "remainingCapacity": max(settings.job_queue_size * max(len(statuses), 1) - waiting, 0),
            "pendingRequests": waiting,
        },
        **_troubles(router.view.models.get(key)),
        **({"notCompiled": reasons[0]} if reasons else {}),
    }


def describe_workflow(workflow: Workflow) -> Fields:
    """TorchServe prints the dag as Java prints a map."""
    edges = ", ".join(f"{parent}=[{', '.join(children)}]" for parent, children in workflow.spec.dag.items())
    return {
        "workflowName": workflow.name,
        "workflowUrl": workflow.entry.shown_url,
        **workflow.spec.defaults.for_model(),
        "workflowDag": f"{{{edges}}}",
    }


async def describe_cluster(router: Router) -> Fields:
    statuses = {name: each.models for name, each in (await router.ask_servers(GetStatuses(None))).items()}
    view = router.view
    return {
        "master": {"pid": view.master_pid, "isUp": router.master.is_up.is_set()},
        "servers": [_server(name, each, statuses.get(name)) for name, each in view.servers.items()],
        "models": [_placement(key, each, router.metrics) for key, each in sorted(view.models.items())],
    }


def _server(name: str, server: ServerView, statuses: dict[Key, PoolStatus] | None) -> Fields:
    return {
        "name": name,
        "state": "silent" if statuses is None else server.state,
        "machine": server.machine,
        "address": host_and_port(*server.address) if server.address[1] else None,
        "pid": server.pid,
        "cores": server.cores,
        "memory": server.memory,
        "devices": [{"name": each.name, "kind": each.kind, "fault": each.fault} for each in server.devices],
        "models": [
            {
                "modelName": key[0],
                "modelVersion": key[1],
                "workers": [_worker(name, each) for each in status.workers],
                "pendingRequests": status.waiting,
                "executions": status.executions,
                **{label: seconds * 1000 for label, seconds in zip(("p50Ms", "p99Ms"), status.latencies)},
            }
            for key, status in sorted((statuses or {}).items())
        ],
    }


def _placement(key: Key, model: ModelView, metrics: MetricStore) -> Fields:
    return {
        "modelName": key[0],
        "modelVersion": key[1],
        "wantedWorkers": model.wanted,
        "readyWorkers": sum(model.ready.values()),
        "backups": {event: int(metrics.counters.get(series, 0)) for event, series in backup_counters(key).items()},
        "validation": [_validation(kind, verdict) for kind, verdict in model.verdicts],
        **_troubles(model),
    }


def _validation(kind: str, verdict: Verdict) -> Fields:
    fields: Fields = {"kind": kind, "objection": verdict.objection}
    if measured := verdict.measurement:
        latency = measured.seconds and measured.seconds * 1000
        fields |= {"memory": measured.memory, "gpuMemory": measured.gpu_memory, "cores": measured.cores}
        fields |= {"latencyMs": latency}
    return fields


def _troubles(model: ModelView | None) -> Fields:
    found = {"loadError": model.load_error, "placementError": model.unplaced} if model else {}
    return {name: text for name, text in found.items() if text}


def _worker(server: str, worker: WorkerStatus) -> Fields:
    return {
        "id": str(worker.number),
        "startTime": worker.started.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "status": worker.state,
        "memoryUsage": worker.resident_bytes,
        "pid": worker.pid,
        "gpu": worker.gpu is not None,
        "gpuUsage": "N/A",
        "cpus": worker.share.cpus,
        "threads": worker.share.threads,
        "numaNode": worker.share.node,
        "server": server,
    }
