// Describes axes to ECharts.

import { shorten } from "./elements.js";
import { compare, formatParameter, isNumber, repr, rounded } from "./values.js";

const UNUSED = "unused";

export function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return [low, high];
}

// `scale` is "linear", "log" or "auto". Every key is always set, since a refresh is merged into the last option.
export function numberAxis(name, values, scale = "linear") {
  const [low, high] = extent(values);
  const isLog = low > 0 && low < high && (scale === "log" || (scale === "auto" && high / low > 100));
  return {
    name: shorten(name, 34),
    type: isLog ? "log" : "value",
    scale: true,
    min: isLog ? low : null, // Or the axis would reach to the next powers of ten.
    max: isLog ? high : null,
    minInterval: !isLog && values.every(Number.isInteger) ? 1 : 0,
    axisLabel: { formatter: (value) => rounded(value, isLog ? 3 : 8) },
  };
}

// A pair of axes, with buttons that zoom into a box and back.
export function frame(across, up) {
  const titled = (axis, nameGap) => ({ ...axis, nameLocation: "middle", nameGap, axisLine: { onZero: false } });
  return {
    label: `${up.name} by ${across.name}`,
    grid: { left: 64, right: 24, top: 36, bottom: 44 },
    xAxis: { ...titled(across, 26), splitLine: { show: false } },
    yAxis: titled(up, 48),
    toolbox: { right: 0, top: 0, padding: 0, itemSize: 13, feature: { dataZoom: { filterMode: "none" } } },
  };
}

// For parallel coordinates. Its `place` gives a trial's position, which is at the foot if the parameter is inactive.
export function parameterAxis(parameter, trials) {
  const values = trials.map(parameter.of).filter((value) => value !== undefined);
  const isRange = ["Float", "Int"].includes(parameter.kind) && values.every(isNumber) && parameter.low < parameter.high;
  return (isRange ? rangeAxis : choiceAxis)(parameter, values, values.length < trials.length);
}

function rangeAxis({ name, of, low, high, log }, values, hasUnused) {
  const numbers = [low, high, ...values].map(Number);
  const [axis, [least, most]] = [numberAxis(name, numbers, log ? "log" : "linear"), extent(numbers)];
  const below = axis.type === "log" ? least / (most / least) ** 0.12 : least - (most - least) * 0.12;
  const formatter = (value, index) =>
    hasUnused && index === 0 ? UNUSED : index > 0 && value < least ? "" : rounded(value, 4);
  const place = (trial) => Number(of(trial) ?? below);
  return { ...axis, min: hasUnused ? below : least, max: most, axisLabel: { formatter }, place };
}

function choiceAxis({ name, of, kind, values: listed = [] }, values, hasUnused) {
  const choices = [...new Map([...listed, ...values].map((each) => [repr(each), each])).values()];
  if (kind !== "Choice" && choices.every(isNumber)) choices.sort(compare);
  const data = [...(hasUnused ? [UNUSED] : []), ...choices.map((each) => repr(each))];
  const labels = new Map(choices.map((each) => [repr(each), formatParameter(each)]));
  const positions = new Map(data.map((key, index) => [key, index]));
  const formatter = (key) => shorten(labels.get(key) ?? key, 13);
  const place = (trial) => (of(trial) === undefined ? 0 : positions.get(repr(of(trial))));
  return { name, type: "category", data, boundaryGap: false, axisLabel: { formatter }, place };
}
