"""`calibrate`: runs real batches through a model's graphs with observers in them, and guards the accuracy."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from .capture.breaks import Breaks
from .capture.tracing import Capture
from .driver import compile_dynamo_graph, weights_among
from .graph.decompositions import DECOMPOSITIONS
from .graph.frozen import mark_frozen
from .graph.pipeline import optimize
from .inference import choosing_passes
from .options import Options
from .targets import cpu_target
from .torch_compat import (
    disable_current_modes,
    is_plain_tensor,
    private_compilation,
    tensors_in,
    unset_fake_temporarily,
)
from .weights.quantization.choosing import Chooser
from .weights.quantization.feedback import FeedbackObserver
from .weights.quantization.observers import METHODS, Observer
from .weights.quantization.passes import Choice, computed
from .weights.quantization.profiles import AFTER, Profile, fingerprint
from .weights.quantization.recipes import UNCHANGED, Recipe, relative_error
from .weights.quantization.sites import Site, fingerprints_of, names_of, sites_of

_CALIBRATED = ("int8", "int4")
_Seen = Observer | FeedbackObserver | Recipe  # Some recipes need no data.
_GUARD_BATCHES = 4
_NOISE = 1e-4  # More than the order of a sum explains.
_WORST_HARM = 1e6  # Stands for an infinite error, which could not be added or subtracted.
_TOO_SENSITIVE = "the output is too sensitive to it for the tolerance"
_NOTHING_FOUND = (
    "calibrate found nothing to quantize. It looks for linear layers and convolutions on the CPU, and large "
    "embedding tables, whose weights are a module's parameters or buffers."
)
_FLOAT, _WEIGHTS = Recipe(UNCHANGED, reason=_TOO_SENSITIVE), Recipe("int8-weights", reason=_TOO_SENSITIVE)


@torch.no_grad()
def calibrate(
    model: Callable[..., Any],
    batches: Iterable[Any],
    method: str = "minmax",
    tolerance: float | None = None,
    quantize: str = "int8",
) -> Profile:
    """A batch is a tensor, a tuple of arguments or a mapping of keyword arguments.

    With a `tolerance`, the most sensitive layers stay in float until the output's relative error is within it.
    """
    method = {"least-error": "mse"}.get(method, method)
    if method not in METHODS:
        raise ValueError(f"Unknown calibration method {method!r}. Known: {', '.join(map(repr, METHODS))}.")
    if quantize not in _CALIBRATED:
        raise ValueError(f"calibrate takes quantize='int8' or 'int4', not {quantize!r}. The others need no data.")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"The tolerance is a relative error, from 0 up, not {tolerance!r}.")
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("calibrate takes an iterable of batches. For one batch, pass [batch].")
    simulation, kept = _Simulation(quantize), list[Any]()
    with (
        simulation.breaks.from_dynamo(),
        private_compilation(model, simulation.backend, adapts_to_shapes=True) as simulated,
    ):
        for batch in batches:
            if len(kept) < _GUARD_BATCHES:
                kept.append(batch if tolerance is None else _copied(batch))
            _call(simulated, batch)
        if not kept:
            raise ValueError("calibrate needs at least one batch.")
        if not simulation.seen:
            breaks = (f"Left to eager: {each}" for each in simulation.breaks)
            warnings.warn("\n".join([_NOTHING_FOUND, *breaks]), RuntimeWarning, 3)
        recipes = simulation.finish(method)
        tensors = itertools.chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
        known = frozenset(map(fingerprint, filter(is_plain_tensor, tensors))) | simulation.weights
        profile = Profile(recipes, known, quantize=quantize)
        if tolerance is None:
            return profile
        guard = _Guard(simulation, simulated, kept, recipes)
    return guard.within(tolerance, model, profile)


def _copied(batch: Any) -> Any:
    """A loader may fill the same tensors again, and a model may write to its input."""
    if isinstance(batch, Mapping):
        return {key: _copied_tensor(each) for key, each in batch.items()}
    return tuple(map(_copied_tensor, batch)) if isinstance(batch, tuple | list) else _copied_tensor(batch)


def _copied_tensor(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and is_plain_tensor(value) else value


def _call(model: Callable[..., Any], batch: Any) -> list[Tensor]:
    """Its floating-point results."""
    if not isinstance(batch, Mapping | tuple | list):
        result = model(batch)
    else:
        try:
            result = model(**batch) if isinstance(batch, Mapping) else model(*batch)
        except TypeError as error:
            error.add_note("Each item of a batch is an argument. Leave labels out, as in (x for x, y in loader).")
            raise
    return [each for each in tensors_in(result) if each.is_floating_point()]


class _Simulation:
    """A backend that runs the optimized graphs in ATen, where a layer can be watched or swapped without a build."""

    def __init__(self, option: str) -> None:
        self.option, self.target = option, cpu_target(torch.get_num_threads())
        self.seen: dict[str, _Seen] = {}
        self.weights: frozenset[str] = frozenset()
        self.breaks = Breaks()
        self.recipes: Mapping[str, Recipe] | None = None  # Those in force. With None, it observes.

    def backend(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if any(map(_updates_statistics, module.graph.nodes)):
            return _refuse_training

        def prepare(role: str, graph: GraphModule) -> Callable[[list[Any]], Any]:
            placeholders, weights = (
                graph.graph.find_nodes(op="placeholder"),
                weights_among(graph, module, inputs, required=True),
            )
            mark_frozen(graph.graph, weights)
            optimize(graph, later=choosing_passes(weights))
            sites = sites_of(graph.graph)
            with unset_fake_temporarily(), disable_current_modes():
                real = {placeholders[position]: each for position, each in weights.items()}
                prints, chooser = (
                    fingerprints_of(sites, real),
                    Chooser(self.option, graph.graph, sites, real, self.target),
                )
            names, self.weights = names_of(sites, prints), self.weights.union(prints.values())
            hooks = {site.node: functools.partial(self.run, chooser, site, name) for site, name in zip(sites, names)}
            return lambda values: _Hooked(graph, hooks).boxed_run(values)

        return Capture(module, DECOMPOSITIONS, prepare, _no_gradients, _no_gradients).run(inputs, self.breaks.note)

    def run(self, chooser: Chooser, site: Site, name: str, values: Mapping[Any, Any]) -> Tensor:
        if self.recipes is None:
            if name not in self.seen:
                self.seen[name] = self.observer(chooser, site, name, values[site.weight])
            if site.layer and not isinstance(observer := self.seen[name], Recipe):
                observer.observe(values[site.layer.x])
        recipe = (self.recipes or {}).get(name, _FLOAT)
        return computed(site, Choice(name, recipe, self.target, chooser.equalizes(site, recipe)), values.__getitem__)

    def observer(self, chooser: Chooser, site: Site, name: str, weight: Tensor) -> _Seen:
        recipe, layer = chooser.recipe(site), site.layer
        if layer is None or layer.ends or chooser.routes(layer):
            return recipe
        if recipe.kind == "int4":
            # The uses of one weight share its rounding, or each would store a copy.
            own = name.partition(AFTER)[0]
            uses = (each for other, each in self.seen.items() if other.partition(AFTER)[0] == own)
            same = (each for each in uses if isinstance(each, FeedbackObserver) and torch.equal(each.rows, weight.t()))
            return next(same, None) or FeedbackObserver(layer, weight)
        # Smoothing by what calibration sees tames the outliers after a layer norm, but not those after an RMS norm.
        keeps_groups = recipe.kind == "int8-groups" and (chooser.has_rms_norm or self.option == "int4")
        return recipe if keeps_groups or recipe.kind == "int6" else Observer(layer, weight, self.target)

    def finish(self, method: str) -> dict[str, Recipe]:
        """Each observer is dropped once it has given its recipe, since some are large."""
        for each in self.seen.values():
            if not isinstance(each, Recipe):
                uses = [other for other, observer in self.seen.items() if observer is each]
                self.seen.update(dict.fromkeys(uses, each.recipe(method)))
        return {name: each for name, each in self.seen.items() if isinstance(each, Recipe)}


class _Hooked(torch.fx.Interpreter):
    """A hook sees the values so far, and may give its node's."""

    def __init__(self, module: GraphModule, hooks: Mapping[Any, Callable[..., Tensor | None]]) -> None:
        super().__init__(module)
        self.hooks, self.extra_traceback = hooks, False

    def run_node(self, node: Any) -> Any:
        result = self.hooks[node](self.env) if node in self.hooks else None
        return super().run_node(node) if result is None else result


def _updates_statistics(node: Node) -> bool:
    """Of a norm in training mode. In both functions, the flag is the sixth argument."""
    if node.target not in (F.batch_norm, F.instance_norm):
        return False
    given = dict(zip(("input", "running_mean", "running_var", "weight", "bias", "training"), node.args), **node.kwargs)
    is_training = given.get("training", given.get("use_input_stats", node.target is F.instance_norm))
    return bool(is_training) and given.get("running_mean") is not None


def _refuse_training(*args: Any) -> None:
    raise ValueError("A norm is in training mode, and calibration would change its statistics. Call model.eval().")


def _no_gradients(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("A model that switches gradients on in its forward pass cannot be quantized.")


class _Guard:
    """Measures what each layer alone does to the output. Errors of different layers add up as squares."""

    def __init__(
        self, simulation: _Simulation, simulated: Callable[..., Any], batches: list[Any], recipes: Mapping[str, Recipe]
    ) -> None:
        self.batches, simulation.recipes = batches, {}
        self.expected = [[each.clone() for each in _call(simulated, _copied(batch))] for batch in batches]
        if not any(self.expected):
            raise ValueError("A tolerance needs floating-point results: tensors, or tuples, lists or dicts of them.")
        first = next((n for n, results in enumerate(self.expected) if any(map(torch.numel, results))), 0)
        self.batches, self.expected = batches[first:], self.expected[first:]  # An empty batch would show no harm.
        if self.error(simulated, 1) > _NOISE:
            raise ValueError("A tolerance needs equal results for equal batches. For dropout, call model.eval().")

        def harm(name: str, recipe: Recipe) -> float:
            simulation.recipes = {name: recipe}
            return min(self.error(simulated, 1), _WORST_HARM) ** 2

        # Each step takes one layer to a wider kind, and has the harm that this is expected to remove.
        self.steps: list[tuple[float, str, Recipe]] = []
        for name, recipe in recipes.items():
            if recipe.kind != UNCHANGED:
                whole = harm(name, recipe)
                rest = whole if recipe.kind == "int8-weights" else min(harm(name, _WEIGHTS), whole)
                self.steps += (
                    [(whole - rest, name, _WEIGHTS), (rest, name, _FLOAT)]
                    if whole > 2 * rest
                    else [(whole, name, _FLOAT)]
                )
        self.steps.sort(key=lambda step: step[0])

    def error(self, model: Callable[..., Any], count: int = _GUARD_BATCHES) -> float:
        """The worst result's: the norm of its difference over its own, on the first batches."""
        pairs = []
        for batch, wanted in zip(self.batches[:count], self.expected):
            found = _call(model, _copied(batch))
            if [each.shape for each in found] != [each.shape for each in wanted]:  # They may depend on the values.
                return math.inf
            pairs.append(list(zip(found, wanted)))
        errors = [0.0]
        for alike in itertools.zip_longest(*pairs):
            actual, expected = (torch.cat([each.flatten() for each in side]) for side in zip(*filter(None, alike)))
            errors.append(relative_error(actual[expected.isfinite()], expected[expected.isfinite()]))
        return math.inf if any(map(math.isnan, errors)) else max(errors)

    def within(self, tolerance: float, model: Callable[..., Any], profile: Profile) -> Profile:
        """The verdict is always that of the real kernels."""
        while True:
            backend = functools.partial(compile_dynamo_graph, options=Options(freeze=True, quantize=profile))
            with private_compilation(model, backend, adapts_to_shapes=True) as compiled:
                error = self.error(compiled)
            if error <= tolerance or not self.steps:
                return replace(profile, error=error)
            recipes, left = dict(profile.recipes), sum(step[0] for step in self.steps)
            goal = 0.9 * left * (tolerance / error) ** 2
            while self.steps and left >= goal:
                removed, name, wider = self.steps.pop()
                recipes[name], left = wider, left - removed
            profile = replace(profile, recipes=recipes)
