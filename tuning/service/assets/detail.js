// All that is known of one trial.

import { byId, empty, html, moment } from "./elements.js";
import { seconds } from "./study.js";
import { traceback } from "./traceback.js";
import { format, formatAttribute, formatParameter } from "./values.js";

function group(title, facts, print) {
  const known = facts.filter(([, value]) => value !== undefined);
  const rows = known.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, print(value, 17))]);
  return rows.length ? [html("div", { id: title.toLowerCase() }, html("h3", {}, title), html("dl", {}, rows))] : [];
}

function constraints(study, trial) {
  return Object.entries(study.constraints).map(([name, [low, high]]) => {
    const bounds = [low === null ? [] : `at least ${+low}`, high === null ? [] : `at most ${+high}`].flat();
    const verdict = { true: "met", false: "not met", undefined: "not reported" }[study.meets(trial, name)];
    return [name, `${bounds.join(" and ") || "any"}: ${verdict}`];
  });
}

function describe({ study, best, selected }) {
  const trial = selected ?? best;
  if (!trial) return [empty("Click a trial to see it here.")];
  const which = study.spec.value === "best" ? ", best step" : trial.state === "completed" ? "" : ", last reported";
  const run = [
    ["steps", trial.curve.size || undefined],
    ["seconds", seconds(trial)],
    ["worker", trial.worker ?? undefined],
    ["started", moment(trial.started)],
    ["first attempt", trial.first_attempt === null ? undefined : `trial ${trial.first_attempt}`],
  ];
  const groups = [
    group("Result", study.objectives.map(({ name, of }) => [name + which, of(trial.value)]), format),
    group("Parameters", Object.entries(trial.params), formatParameter),
    group("Metrics", Object.entries(trial.metrics), format),
    group("Constraints", constraints(study, trial), format),
    group("Attributes", Object.entries(trial.attrs), formatAttribute),
    group("Run", run, format),
  ];
  return [
    html("h2", {}, `Trial ${trial.number} `, html("small", {}, selected ? trial.state : "the best; click any other")),
    ...(trial.note ? [traceback(trial.note)] : []),
    html("div", { class: "facts" }, groups.flat()),
  ];
}

export function drawDetail(view) {
  const [panel, parts] = [byId("detail"), describe(view)];
  // Left alone when it is the same, so that a traceback can be read and copied while trials come in.
  if (parts.map((part) => part.textContent).join("") === panel.textContent) return;
  panel.replaceChildren(...parts);
  const own = panel.querySelector(".own");
  if (own) own.parentElement.scrollTop = own.offsetTop - 40;
}
