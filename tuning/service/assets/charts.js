// What each chart shows, as a function of the view: the study, its ranking by one objective, and the selected trial.

import { extent, frame, numberAxis, parameterAxis } from "./axes.js";
import { count, shorten } from "./elements.js";
import { colour } from "./panel.js";

const MAX_CURVES = 150;
const MAX_STEPS = 300;
const MAX_LINES = 400;
const MAX_BARS = 12;
const MANY = 1500; // Points that are drawn as one shape.
const NO_RESULT = "No trial has a result yet.";
const OUTSIDE = "outside constraints";

function spread(items, most) {
  if (items.length <= most) return items;
  return Array.from({ length: most }, (_, index) => items[Math.round((index * (items.length - 1)) / (most - 1))]);
}

// The best third of what fits, and an even sample of the rest.
function sample(ranked, most) {
  const top = Math.floor(most / 3);
  return [...ranked.slice(0, top), ...spread(ranked.slice(top), most - top)];
}

const inState = (trials, ...states) => trials.filter((trial) => states.includes(trial.state));
const sampled = (shown, all) => (shown < all ? `${count(shown)} of ${count(all)} trials` : "");
const present = (series) => series.filter(({ data }) => data.length);

function legend(series) {
  const data = [...new Set(series.map(({ name }) => name))].filter((name) => name && name !== "selected");
  return { data, left: 0, top: 0, padding: 2, icon: "circle", itemWidth: 9, itemHeight: 9, itemGap: 12 };
}

function plane(across, up, series) {
  return { ...frame(across, up), series: present(series), legend: legend(present(series)) };
}

function dots(name, style, trials, place, more = {}) {
  return {
    name,
    type: "scatter",
    data: trials.map((trial) => ({ value: place(trial), trial: trial.number })),
    itemStyle: { color: colour(style), opacity: 0.75 },
    symbolSize: trials.length > MANY ? 4 : 7,
    large: true,
    largeThreshold: MANY,
    progressive: 0,
    ...more,
  };
}

function ring(trials, place) {
  const itemStyle = { color: "transparent", borderColor: colour("ink"), borderWidth: 2, opacity: 1 };
  return dots("selected", "ink", trials, place, { itemStyle, symbolSize: 13, silent: true, z: 5 });
}

function stairs(name, data) {
  return { name, type: "line", step: "end", data, symbol: "none", silent: true, color: colour("best"), z: 3 };
}

export function history({ study, contenders, objective, scale, selected }) {
  const { results, trials } = study;
  if (!results.length) return NO_RESULT;
  const value = (trial) => objective.at(trial.value);
  const place = (trial) => [trial.number, value(trial)];
  const records = [];
  for (const trial of contenders) {
    if (!records.length || objective.sign * (value(trial) - records.at(-1)[1]) < 0) records.push(place(trial));
  }
  const allowed = results.filter((trial) => !study.isOutside(trial));
  const troubles = inState(trials, "infeasible", "failed");
  const across = { ...numberAxis("trial", [0]), min: 0, max: Math.max(trials.length - 1, 1) };
  const chart = plane(across, numberAxis(objective.name, results.map(value), scale), [
    dots(OUTSIDE, "faint", results.filter((trial) => study.isOutside(trial)), place, { symbol: "diamond" }),
    ...["stopped", "paused", "completed"].map((state) => dots(state, state, inState(allowed, state), place)),
    dots("no result", "failed", troubles, (trial) => [trial.number, 0], { symbol: "triangle", yAxisIndex: 1 }),
    stairs("best so far", [...records, ...records.slice(-1).map(([, best]) => [trials.length - 1, best])]),
    ring(results.filter((trial) => trial === selected), place),
  ]);
  // Trials without a result lie on the bottom edge, by an axis of their own.
  return { ...chart, yAxis: [chart.yAxis, { show: false, min: 0, max: 1 }] };
}

export function curves({ study, ranked, best, objective, scale, selected }) {
  const hasCurve = (trial) => trial?.curve.size > 0;
  const broken = spread(inState(study.trials, "infeasible", "failed", "silent").filter(hasCurve), MAX_CURVES / 10);
  const running = inState(study.trials, "running").slice(-MAX_CURVES);
  const results = sample(ranked.filter(hasCurve), MAX_CURVES);
  const shown = [...new Set([...results, ...broken, ...running, selected])].filter(hasCurve);
  if (!shown.length) return "No trial has yielded or reported a value yet.";
  const pointsOf = (trial) => spread([...trial.curve].sort((a, b) => a[0] - b[0]), MAX_STEPS);
  const coords = new Map(shown.map((trial) => [trial, pointsOf(trial).map(([x, y]) => [x, objective.at(y)])]));
  const [steps, values] = [0, 1].map((side) => [...coords.values()].flat().map((point) => point[side]));
  function lines(name, style, trials, width = 1) {
    const longer = trials.filter((trial) => trial.curve.size > 1);
    const data = longer.map((trial) => ({ coords: coords.get(trial), trial: trial.number }));
    const lineStyle = { color: colour(style), width, opacity: width > 1 ? 1 : 0.55 };
    const drawn = { type: "lines", coordinateSystem: "cartesian2d", polyline: true, progressive: 0, z: 2 + width };
    // A dot shows where each has got to, and a curve of one point at all.
    const ends = dots(name, style, trials, (trial) => coords.get(trial).at(-1), { symbolSize: 3 + width, z: drawn.z });
    return [ends, { ...drawn, name, data, lineStyle, emphasis: { lineStyle: { width: 3, opacity: 1 } } }];
  }
  const corners = [0, 1].map((end) => [extent(steps)[end], extent(values)[end]]);
  const states = ["stopped", "paused", "completed", "infeasible", "failed", "silent", "running"];
  const chart = plane(numberAxis("step", steps), numberAxis(objective.name, values, scale), [
    { type: "scatter", data: corners, symbolSize: 0, silent: true }, // Polylines do not stretch the axes.
    ...states.flatMap((state) => lines(state, state, inState(shown, state))),
    ...lines("best", "best", [best].filter(hasCurve), 2),
    ...lines("selected", "ink", [selected].filter(hasCurve), 2),
  ]);
  return { ...chart, note: sampled(shown.length, study.trials.filter(hasCurve).length) };
}

export function parallel({ study, ranked, contenders, best, objective, scale, selected }) {
  const chosen = ranked.filter((trial) => trial === selected);
  const shown = [...new Set([...sample(ranked, MAX_LINES), ...chosen])];
  if (!shown.length) return NO_RESULT;
  const axes = [
    ...study.parameters.map((parameter) => parameterAxis(parameter, shown)),
    ...study.objectives.map(({ name, at }) => {
      const place = (trial) => at(trial.value);
      return { ...numberAxis(name, shown.map(place), scale), place };
    }),
  ];
  const lines = (name, style, trials, width, opacity) => ({
    name,
    type: "parallel",
    data: trials.map((trial) => ({ value: axes.map(({ place }) => place(trial)), trial: trial.number })),
    lineStyle: { color: colour(style), width, opacity },
    emphasis: { lineStyle: { width: 3, opacity: 1 } },
    progressive: 0,
  });
  const good = new Set(ranked.slice(0, Math.min(Math.ceil(ranked.length / 5), contenders.length)));
  const series = present([
    lines("others", "faint", shown.filter((trial) => !good.has(trial)), 1, 0.35),
    lines("best fifth", "completed", shown.filter((trial) => good.has(trial)), 1, 0.55),
    lines("best", "best", best ? [best] : [], 2, 1),
    lines("selected", "ink", chosen, 2, 1),
  ]);
  const halo = { color: colour("ink"), textBorderColor: colour("panel"), textBorderWidth: 3 };
  return {
    label: `${objective.name} by every parameter`,
    note: ["drag along an axis to filter", sampled(shown.length, ranked.length)].filter(Boolean).join("; "),
    height: 360,
    minWidth: axes.length * 110,
    parallel: { left: 60, right: 80, top: 60, bottom: 16 },
    parallelAxis: axes.map(({ place, name, axisLabel, ...axis }, dim) => {
      return { ...axis, dim, name: shorten(name, 16), axisLabel: { ...axisLabel, ...halo } };
    }),
    legend: legend(series),
    series,
  };
}

export function pareto({ study, contenders, front, objective, against, scale, selected }) {
  const results = inState(study.results, "completed");
  if (!results.length) return "No trial has run to its end yet.";
  const axis = ({ name, at }) => numberAxis(name, results.map((trial) => at(trial.value)), scale);
  const place = (trial) => [against.at(trial.value), objective.at(trial.value)];
  const onFront = contenders.filter((trial) => front.has(trial.number));
  const line = onFront.map(place).sort((a, b) => against.sign * (a[0] - b[0]));
  return plane(axis(against), axis(objective), [
    dots(OUTSIDE, "faint", results.filter((trial) => study.isOutside(trial)), place, { symbol: "diamond" }),
    dots("dominated", "completed", contenders.filter((trial) => !front.has(trial.number)), place),
    dots("front", "best", onFront, place, { z: 4 }),
    stairs("front", study.objectives.length === 2 ? line : []), // With more, it is no curve.
    ring(results.filter((trial) => trial === selected), place),
  ]);
}

export function importances({ study, objective }) {
  if (!study.analysis) return "Computing…";
  const all = Object.entries(study.analysis.importances[objective.name]).sort((a, b) => b[1] - a[1]);
  if (!all[0]?.[1]) return "The results so far do not tell the parameters apart.";
  const shares = all.slice(0, MAX_BARS);
  const percent = (share) => `${Math.round(100 * share)}%`;
  const data = shares.map(([name, value]) => ({ value, text: `${name}: ${percent(value)}` }));
  const label = { show: true, position: "right", color: colour("dim"), formatter: ({ value }) => percent(value) };
  const axisLabel = { interval: 0, formatter: (name) => shorten(name, 20) };
  return {
    label: shares.map(([name, share]) => `${name} ${percent(share)}`).join(", "),
    note: all.length > MAX_BARS ? `the ${MAX_BARS} largest shares of ${count(all.length)}` : "each parameter's share",
    grid: { left: 64, right: 44, top: 8, bottom: 8 },
    xAxis: { show: false, max: "dataMax" },
    yAxis: { type: "category", inverse: true, data: shares.map(([name]) => name), axisLabel },
    series: [{ name: "share", type: "bar", data, label, barMaxWidth: 20, color: colour("completed") }],
  };
}
