// The page's copy of a study. Each refresh fetches only what has changed.

import { moment } from "./elements.js";

const MAX_DRAWN = 1e100; // The largest float is a common penalty, and an axis that reaches it overflows.

const own = (object, name) => (Object.hasOwn(object, name) ? object[name] : undefined);
const hasResult = (trial) => ["completed", "stopped", "paused"].includes(trial.state) && trial.value !== null;

// That it has run, without its pauses. Not every worker counts them.
export function seconds(trial) {
  const spent = trial.seconds || (trial.ended === null ? undefined : trial.ended - trial.started);
  return spent && Number(spent.toFixed(2));
}

export class Study {
  trials = []; // By number.
  results = []; // The trials with a value that have ended, early or not, or are paused.
  scores = 0; // Rises whenever the analysis may have changed.
  analysis = null;

  // `run` names the run of the service that sent the changes.
  constructor(changes, run) {
    [this.uid, this.run] = [changes.uid, run];
    this.apply(changes);
  }

  // A restarted service may have a copy of the database, with the same uid and other trials.
  isContinuedBy(changes, run) {
    return run === this.run && changes.uid === this.uid && changes.revision >= this.revision;
  }

  // Returns whether there is anything new to draw: most revisions are only heartbeats.
  apply(changes) {
    const spec = JSON.stringify(changes.spec);
    const isRedefined = spec !== JSON.stringify(this.spec);
    let isNew = isRedefined || changes.measurements.length > 0;
    this.scores += isRedefined;
    [this.spec, this.revision] = [changes.spec, changes.revision];
    for (const { touched, ...row } of changes.trials) {
      const { curve = new Map(), touched: _, ...before } = this.trials[row.number] ?? {};
      const isChanged = JSON.stringify(before) !== JSON.stringify(row);
      isNew ||= isChanged;
      this.scores += isChanged && (hasResult(before) || hasResult(row));
      this.trials[row.number] = { ...row, touched, curve };
    }
    for (const point of changes.measurements) this.trials[point.number].curve.set(point.step, point.value);
    // The database learns that a lease has run out only when another worker asks for a trial.
    for (const trial of this.trials) {
      if (trial.state !== "running" || trial.lease === null || changes.now - trial.touched <= trial.lease) continue;
      trial.state = "silent";
      trial.note = `Its worker has given no sign of life since ${moment(trial.touched)}.`;
      isNew = true;
    }
    this.results = this.trials.filter(hasResult);
    return isNew;
  }

  // Each has a name, a sign that makes less better, and ways to read it from a value: `of`, and `at` for a chart.
  get objectives() {
    const goal = this.spec.goal;
    const goals = typeof goal === "string" ? [["value", goal]] : Object.entries(goal);
    return goals.map(([name, way]) => {
      const of = (value) => (value === null ? undefined : typeof value === "number" ? value : value[name]);
      const at = (value) => Math.min(Math.max(of(value), -MAX_DRAWN), MAX_DRAWN);
      return { name, sign: way === "minimize" ? 1 : -1, of, at };
    });
  }

  get constraints() {
    return this.spec.constraints ?? {};
  }

  // Each name that a trial has in `field`, after those that come `first`, with a way to read it from a trial.
  named(field, first = []) {
    const names = new Set(first);
    for (const trial of this.trials) for (const name of Object.keys(trial[field])) names.add(name);
    return [...names].map((name) => ({ name, of: (trial) => own(trial[field], name) }));
  }

  // Those of the space, and then those that only earlier spaces had.
  get parameters() {
    const { space } = this.spec;
    return this.named("params", Object.keys(space)).map((each) => ({ ...own(space, each.name), ...each }));
  }

  // Undefined if there is no such constraint, or the trial has not reported what it bounds.
  meets(trial, name) {
    const found = (trial.value instanceof Object ? own(trial.value, name) : undefined) ?? own(trial.metrics, name);
    const bounds = own(this.constraints, name);
    if (found === undefined || !bounds) return undefined;
    return (bounds[0] ?? -Infinity) <= found && found <= (bounds[1] ?? Infinity);
  }

  // A metric that is missing counts against a trial only once it is too late to report it.
  isOutside(trial) {
    return Object.keys(this.constraints).some((name) => !(this.meets(trial, name) ?? trial.state !== "completed"));
  }

  // Values compare only within a tier. Tier 0 can be the best, as in StudySpec.contenders; 1 has other results.
  tier(trial) {
    if (!hasResult(trial)) return 2;
    const isScored = trial.state === "completed" || this.spec.value === "best";
    return isScored && Object.keys(this.constraints).every((name) => this.meets(trial, name)) ? 0 : 1;
  }

  ranked(objective) {
    const order = [objective, ...this.objectives]; // The others break ties.
    const byValue = (a, b) => order.reduce((found, { sign, of }) => found || sign * (of(a.value) - of(b.value)), 0);
    const tiers = [0, 1].map((tier) => this.results.filter((trial) => this.tier(trial) === tier));
    return tiers.flatMap((trials) => trials.sort(byValue));
  }
}
