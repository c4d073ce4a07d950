"""`context.metrics`. Updates travel to the server with the batch's results."""

import enum
import logging
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..transport.wire import MetricUpdate

log = logging.getLogger("torchkiln.serve")

_TAKING = threading.Lock()  # Not an attribute, since handlers copy and pickle their contexts.


def _text(value: Any) -> str:
    """A file's name, for one, may not be UTF-8."""
    return text if (text := str(value)).isascii() else text.encode(errors="backslashreplace").decode()


class MetricTypes(enum.Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


@dataclass
class Dimension:
    name: str
    value: Any

    def __str__(self) -> str:
        return f"{self.name}:{self.value}"

    def to_dict(self) -> dict[str, Any]:
        return {"Name": self.name, "Value": self.value}


@dataclass
class Metric:
    metric_name: str
    unit: str
    dimension_names: list[str]
    metric_type: MetricTypes
    _updates: list[MetricUpdate] = field(repr=False)

    def add_or_update(self, value: float, dimension_values: Sequence[Any] = (), request_id: str = "") -> None:
        # A faulty metric must not fail the request that it describes.
        try:
            value = float(value)
        except (TypeError, ValueError, OverflowError):
            return log.error("The metric %s takes a number, not a %s.", self.metric_name, type(value).__name__)
        if len(dimension_values) != len(self.dimension_names):
            log.error("The metric %s takes a value for each of %s.", self.metric_name, self.dimension_names)
        elif self.metric_type is not MetricTypes.GAUGE and not math.isfinite(value):  # Its total would never recover.
            log.error("The metric %s cannot add %s.", self.metric_name, value)
        elif self.metric_type is MetricTypes.COUNTER and value < 0:
            log.error("The counter %s cannot go down.", self.metric_name)
        else:
            labels = tuple(zip(map(_text, self.dimension_names), map(_text, dimension_values)))
            self._updates.append((self.metric_type.value, _text(self.metric_name), labels, value))

    def update(self, value: float, request_id: str = "", dimensions: Sequence[Dimension] = ()) -> None:
        self.dimension_names = [each.name for each in dimensions]
        self.add_or_update(value, [each.value for each in dimensions])


class Metrics:
    """The signatures are TorchServe's. `idx` and `unit` do not reach Prometheus."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.request_ids: dict[int, str] | None = None
        self._labels = ("ModelName", model_name), ("Level", "Model")
        self._declared: dict[tuple[str, MetricTypes], Metric] = {}
        self._plain_times: dict[str, str] = {}  # Their names, as given and as sent.
        self._updates: list[MetricUpdate] = []

    def take_updates(self) -> list[MetricUpdate]:
        with _TAKING:
            updates = self._updates[:]
            del self._updates[: len(updates)]  # Another thread may be adding more.
        return updates

    def add_metric_to_cache(
        self,
        metric_name: str,
        unit: str,
        dimension_names: Sequence[str] = (),
        metric_type: MetricTypes = MetricTypes.COUNTER,
    ) -> Metric:
        metric = Metric(metric_name, unit, list(dimension_names), metric_type, self._updates)
        self._declared[metric_name, metric_type] = metric
        return metric

    def get_metric(self, metric_name: str, metric_type: MetricTypes = MetricTypes.COUNTER) -> Metric:
        if (metric_name, metric_type) not in self._declared:
            raise KeyError(f"There is no {metric_type.value} {metric_name!r}. Declare it with add_metric_to_cache.")
        return self._declared[metric_name, metric_type]

    def add_metric(
        self,
        name: str,
        value: float,
        unit: str = "",
        idx: Any = None,
        dimensions: Sequence[Dimension] = (),
        metric_type: MetricTypes = MetricTypes.COUNTER,
    ) -> None:
        labels = dict(self._labels) | {each.name: each.value for each in dimensions or ()}
        if (name, metric_type) not in self._declared:
            self.add_metric_to_cache(name, unit, list(labels), metric_type)
        Metric(name, unit, list(labels), metric_type, self._updates).add_or_update(value, list(labels.values()))

    def add_counter(self, name: str, value: float, idx: Any = None, dimensions: Sequence[Dimension] = ()) -> None:
        self.add_metric(name, value, "count", idx, dimensions)

    def add_error(self, name: str, value: float, dimensions: Sequence[Dimension] = ()) -> None:
        self.add_metric(name, value, "", None, [Dimension("Level", "Error"), *dimensions])

    def add_time(
        self,
        name: str,
        value: float,
        idx: Any = None,
        unit: str = "ms",
        dimensions: Sequence[Dimension] = (),
        metric_type: MetricTypes = MetricTypes.GAUGE,
    ) -> None:
        is_plain = type(value) is float and metric_type is MetricTypes.GAUGE and not dimensions
        if is_plain and name in self._plain_times:  # Every batch reports one of these.
            return self._updates.append(("gauge", self._plain_times[name], self._labels, value))
        self.add_metric(name, value, unit, idx, dimensions, metric_type)
        if is_plain:
            self._plain_times[name] = _text(name)

    def add_size(
        self,
        name: str,
        value: float,
        idx: Any = None,
        unit: str = "MB",
        dimensions: Sequence[Dimension] = (),
        metric_type: MetricTypes = MetricTypes.GAUGE,
    ) -> None:
        self.add_metric(name, value, unit, idx, dimensions, metric_type)

    def add_percent(
        self,
        name: str,
        value: float,
        idx: Any = None,
        dimensions: Sequence[Dimension] = (),
        metric_type: MetricTypes = MetricTypes.GAUGE,
    ) -> None:
        self.add_metric(name, value, "percent", idx, dimensions, metric_type)
