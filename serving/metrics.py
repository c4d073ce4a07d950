"""The server's metrics. Updates are dictionary writes, since prometheus_client's own take a lock and several µs."""

import bisect
import itertools
import logging
import re
import socket
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from .transport.wire import Labels, MetricUpdate

log = logging.getLogger("torchkiln.serve")

MAX_CUSTOM_SERIES = 10_000
BUCKETS = [step * 10.0**power for power in range(-4, 5) for step in (1, 2.5, 5)] + [float("inf")]
HOST = socket.gethostname()
HOST_LABELS: Labels = ("Level", "Host"), ("Hostname", HOST)
# A handler's metric must not take the name of one of ours, which it would hide or change.
_OWN_NAMES = re.compile(
    r"kiln_(request_seconds|batch_size|queue_length|workers?_.*|backups_.*)|Requests\dXX|QueueTime|WorkerLoadTime"
    r"|ts_inference_requests_total|ts_(inference|queue)_latency_microseconds"
)

Series = tuple[str, Labels]
Family = tuple[str, str, list[tuple[str, dict[str, str], float]]]  # Name, type and samples.


def model_labels(name: str, version: str) -> Labels:
    return ("model_name", name), ("model_version", version)


def percentiles(values: Collection[float], *ranks: float) -> tuple[float, ...]:
    ordered = sorted(values)
    return tuple(ordered[min(int(len(ordered) * rank / 100), len(ordered) - 1)] for rank in ranks) if ordered else ()


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


class MetricStore:
    def __init__(self) -> None:
        self.counters: defaultdict[Series, float] = defaultdict(float)
        self.gauges: dict[Series, float] = {}
        self.probes: list[Callable[[], Iterable[tuple[Series, float]]]] = []  # Gauges that are read when asked for.
        self._histograms: defaultdict[Series, list[float]] = defaultdict(lambda: [0.0] * (len(BUCKETS) + 1))
        self._custom: dict[tuple[str, str, Labels], Series] = {}
        self._is_full = False

    def observe(self, series: Series, value: float) -> None:
        counts = self._histograms[series]
        counts[bisect.bisect_left(BUCKETS, value)] += 1
        counts[-1] += value

    def apply(self, updates: Iterable[MetricUpdate]) -> None:
        """A handler's."""
        for kind, name, labels, value in updates:
            if not (series := self._custom.get((kind, name, labels)) or self._admit(kind, name, labels)):
                continue
            if kind == "gauge":
                self.gauges[series] = value
            elif kind == "counter":
                self.counters[series] += value
            else:
                self.observe(series, value)

    def _admit(self, kind: str, name: str, labels: Labels) -> Series | None:
        if len(self._custom) >= MAX_CUSTOM_SERIES:
            if not self._is_full:
                log.warning(
                    "Handlers have made %d metric series. New ones are dropped, from %s on.", len(self._custom), name
                )
            self._is_full = True
            return None
        series = _metric_name(name), _valid_labels(labels, kind)
        self._custom[kind, name, labels] = series
        return series

    def families(self) -> list[Family]:
        families: dict[str, Family] = {}

        def add(kind: str, name: str, suffix: str, labels: Labels, value: float) -> None:
            _, first_kind, samples = families.setdefault(name, (name, kind, []))
            if kind == first_kind:  # Prometheus would refuse the whole page over a name with two types.
                samples.append((name + suffix, dict(labels), value))

        for (name, labels), value in self.counters.items():
            add("unknown", name, "", labels, value)
        for (name, labels), value in itertools.chain(self.gauges.items(), *(probe() for probe in self.probes)):
            add("gauge", name, "", labels, value)
        for (name, labels), (*counts, total) in self._histograms.items():
            for bound, count in zip(BUCKETS, itertools.accumulate(counts)):
                add("histogram", name, "_bucket", (*labels, ("le", floatToGoString(round(bound, 8)))), count)
            add("histogram", name, "_count", labels, sum(counts))
            add("histogram", name, "_sum", labels, total)
        return list(families.values())

    def render(self, names: Sequence[str], of_servers: Mapping[str, list[Family]]) -> bytes:
        """With what other processes have collected, under the label `server`."""
        families: dict[str, Metric] = {}
        for server, theirs in {"": self.families(), **of_servers}.items():
            for name, kind, samples in theirs:
                family = families.setdefault(name, Metric(name, name, kind))
                for sample, labels, value in samples if family.type == kind else ():
                    if server:
                        labels = {"exported_server" if key == "server" else key: v for key, v in labels.items()}
                        labels["server"] = server
                    family.add_sample(sample, labels, value)
        histograms = [name for name, family in families.items() if family.type == "histogram"]
        for name in families.keys() & {name + end for name in histograms for end in ("_bucket", "_count", "_sum")}:
            family = families[name]  # It would be read as a line of the histogram.
            family.name = f"handler_{name}"
            family.samples = [each._replace(name=f"handler_{each.name}") for each in family.samples]
        for family in families.values() if names else ():
            family.samples = [sample for sample in family.samples if sample.name in names]
        page = generate_latest(_Collected([family for family in families.values() if family.samples]))
        # The library would add `_total` to a counter's name, and dashboards know TorchServe's without it.
        return re.sub(rb"(?m)^(# TYPE \S+) untyped$", rb"\1 counter", page)


def _identifier(name: str) -> str:
    return re.sub(r"^(?=\d|$)|\W", "_", name, flags=re.ASCII)


def _metric_name(name: str) -> str:
    name = _identifier(name)
    return f"handler_{name}" if _OWN_NAMES.fullmatch(name) else name


def _valid_labels(labels: Labels, kind: str) -> Labels:
    """Prometheus refuses a whole page over one bad label, and drops a series that looks like another."""
    valid: dict[str, str] = {}
    for key, value in sorted(labels):
        key = re.sub("^_+", "_", _identifier(key))  # Two underscores mark its own labels.
        while key in valid or (key == "le" and kind == "histogram"):
            key += "_"
        valid[key] = value
    return tuple(sorted(({"Hostname": HOST} | valid).items()))
