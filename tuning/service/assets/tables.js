// The list of studies, and a study's summary and trials.

import { address, go } from "./address.js";
import { byId, count, empty, html, moment, options } from "./elements.js";
import { seconds } from "./study.js";
import { compare, format, formatAttribute, formatParameter } from "./values.js";

const STATES = ["completed", "stopped", "paused", "running", "silent", "infeasible", "failed", "lost"];
const FRONT = "pareto";
const PAGE = 50;
const MAX_COLUMNS = 12; // Of metrics, and of attributes. A trial's panel shows them all.

const table = (heads, rows) => html("table", {}, html("thead", {}, html("tr", {}, heads)), html("tbody", {}, rows));

export function studyList(studies) {
  if (!studies.length) return empty("There are no studies yet. Give this address to optimize(storage=...).");
  const rows = [...studies].reverse().map(({ name, trials, spec: { goal, space }, created }) => {
    const link = html("a", { href: `?${new URLSearchParams({ study: name })}` }, name);
    const goals = typeof goal === "string" ? [goal] : Object.entries(goal).map(([key, way]) => `${way} ${key}`);
    const cells = [link, count(trials), goals.join(", "), Object.keys(space).join(", "), moment(created)];
    return html("tr", {}, cells.map((cell) => html("td", {}, cell)));
  });
  return table(["study", "trials", "goal", "parameters", "created"].map((name) => html("th", {}, name)), rows);
}

export function summary({ study, best, objective }) {
  const counts = STATES.map((state) => [state, study.trials.filter((trial) => trial.state === state).length]);
  const parts = counts.filter(([, number]) => number).map(([state, number]) => [state, `${count(number)} ${state}`]);
  const outside = study.results.filter((trial) => study.isOutside(trial)).length;
  if (outside) parts.push(["outside", `${count(outside)} outside constraints`]);
  if (best) parts.unshift(["best", `best ${format(objective.of(best.value))} in trial ${best.number}`]);
  return parts.map(([style, text]) => html("span", { class: style }, text));
}

// A key names its column in the address. It has a prefix, since a parameter may be called "state" or "trial".
function columns({ study, front }) {
  const mark = study.objectives.length > 1 ? "On the Pareto front" : "The best";
  const named = (field, names, more) => names.map((each) => ({ ...each, key: `${field}.${each.name}`, ...more(each) }));
  return [
    {
      key: "trial",
      of: (trial) => trial.number,
      badge: (trial) => (front.has(trial.number) ? [html("span", { class: "star", title: mark, role: "img" })] : []),
    },
    { key: "state", of: (trial) => trial.state, style: (trial) => `state ${trial.state}` },
    ...study.objectives.map(({ name, of }) => ({
      name,
      key: typeof study.spec.goal === "string" ? "value" : `value.${name}`,
      of: (trial) => of(trial.value),
      style: (trial) => (study.tier(trial) ? "unranked" : undefined),
      group: (trial) => study.tier(trial),
    })),
    ...named("params", study.parameters, () => ({ print: formatParameter })),
    ...named("metrics", study.named("metrics", Object.keys(study.constraints)).slice(0, MAX_COLUMNS), ({ name }) => ({
      style: (trial) => (study.meets(trial, name) === false ? "unmet" : undefined),
    })).filter(({ name }) => !study.objectives.some((each) => each.name === name && name !== "value")),
    ...named("attrs", study.named("attrs").slice(0, MAX_COLUMNS), () => ({ print: formatAttribute })),
    { key: "steps", of: (trial) => trial.curve.size || undefined },
    { key: "seconds", of: seconds },
    { key: "note", of: (trial) => trial.note?.trim().split("\n").at(-1) }, // A traceback ends with its message.
  ];
}

function sorted(trials, { of, group = () => 0 }, direction) {
  const keyed = trials.map((trial) => ({ trial, value: of(trial), group: of(trial) === undefined ? 9 : group(trial) }));
  keyed.sort((a, b) => a.group - b.group || direction * compare(a.value, b.value));
  return keyed.map(({ trial }) => trial);
}

function head({ key, name = key }, order) {
  const onclick = () => go({ sort: key, order: order === "ascending" ? "desc" : undefined, page: undefined });
  return html("th", { "aria-sort": order }, html("button", { id: `column-${key}`, title: key, onclick }, name));
}

function row(trial, shown, { selected, select }) {
  const cells = shown.map(({ of, style, badge, print = format }) => {
    return html("td", { class: style?.(trial) }, print(of(trial)), badge?.(trial) ?? []);
  });
  const onclick = () => {
    select(trial.number);
    byId("detail").scrollIntoView({ block: "nearest" });
  };
  const onkeydown = (event) => event.key === "Enter" && onclick();
  const style = trial === selected ? "selected" : undefined;
  return html("tr", { id: `trial-${trial.number}`, class: style, tabindex: 0, onclick, onkeydown }, cells);
}

export function prepareTrials() {
  const filter = byId("state");
  filter.append(...options(["any", ...STATES]), html("option", { value: FRONT }, "★ best or Pareto front"));
  filter.onchange = () => go({ state: filter.value === "any" ? undefined : filter.value, page: undefined });
}

export function drawTrials(view) {
  const [asked, shown] = [address(), columns(view)];
  const state = (byId("state").value = [...STATES, FRONT].includes(asked.state) ? asked.state : "any");
  const isWanted = (trial) => (state === FRONT ? view.front.has(trial.number) : [trial.state, "any"].includes(state));
  const wanted = view.study.trials.filter(isWanted);
  const named = shown.find(({ key }) => key === asked.sort);
  const [by, isDescending] = named ? [named, asked.order === "desc"] : [shown[0], true];
  const page = Math.max(Math.min(Number.parseInt(asked.page) || 1, Math.ceil(wanted.length / PAGE)), 1);
  const first = (page - 1) * PAGE;
  const trials = sorted(wanted, by, isDescending ? -1 : 1).slice(first, first + PAGE);
  const heads = shown.map((each) => head(each, each !== by ? undefined : isDescending ? "descending" : "ascending"));
  const focused = byId("trials").querySelector(":focus");
  byId("trials").replaceChildren(table(heads, trials.map((trial) => row(trial, shown, view))));
  if (focused) byId(focused.id)?.focus({ preventScroll: true }); // Or the keyboard loses its place at each refresh.
  const range = `${count(first + 1)} to ${count(first + trials.length)} of ${count(wanted.length)}`;
  byId("rows").textContent = trials.length ? range : "none";
  const turn = (to) => () => go({ page: to > 1 ? to : undefined });
  Object.assign(byId("previous"), { disabled: page === 1, onclick: turn(page - 1) });
  Object.assign(byId("next"), { disabled: first + PAGE >= wanted.length, onclick: turn(page + 1) });
}
