// The page's copy of a study. Each refresh fetches only what has changed.

const own = (object, name) => (Object.hasOwn(object, name) ? object[name] : undefined);

export class Study {
  revision = -1;
  trials = []; // By number.
  results = []; // The trials that ended with a value.
  analysis = null;

  // Returns whether there is anything new to draw: most revisions are only heartbeats.
  apply(changes) {
    const spec = JSON.stringify(changes.spec);
    let isNew = spec !== JSON.stringify(this.spec) || changes.measurements.length > 0;
    [this.spec, this.revision] = [changes.spec, changes.revision];
    for (const row of changes.trials) {
      const { curve = new Map(), ...before } = this.trials[row.number] ?? {};
      isNew ||= JSON.stringify(before) !== JSON.stringify(row);
      this.trials[row.number] = { ...row, curve };
    }
    for (const point of changes.measurements) this.trials[point.number].curve.set(point.step, point.value);
    this.results = this.trials.filter((trial) => ["completed", "stopped"].includes(trial.state) && trial.value !== null);
    return isNew;
  }

  // Each has a name, a sign that makes less better, and a way to read it from a value.
  get objectives() {
    const goal = this.spec.goal;
    const goals = typeof goal === "string" ? [["value", goal]] : Object.entries(goal);
    return goals.map(([name, way]) => ({
      name,
      sign: way === "minimize" ? 1 : -1,
      of: (value) => (value === null ? undefined : typeof value === "number" ? value : value[name]),
    }));
  }

  // Those of the space, and then those that only earlier spaces had.
  get parameters() {
    const names = new Set(Object.keys(this.spec.space));
    for (const trial of this.trials) for (const name of Object.keys(trial.params)) names.add(name);
    return [...names].map((name) => ({ ...own(this.spec.space, name), name, of: (trial) => own(trial.params, name) }));
  }

  ranked(objective) {
    return [...this.results].sort((a, b) => objective.sign * (objective.of(a.value) - objective.of(b.value)));
  }
}
