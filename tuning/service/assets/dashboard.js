// Keeps the page up to date with the service and with its address.

import { address, go, takeToken } from "./address.js";
import * as charts from "./charts.js";
import { drawDetail } from "./detail.js";
import { byId, options } from "./elements.js";
import { Panel } from "./panel.js";
import { ask, askPromptly, keepDoing, useToken } from "./service.js";
import { Study } from "./study.js";
import { drawTrials, prepareTrials, studyList, summary } from "./tables.js";
import { format } from "./values.js";

const ANALYSIS_MILLISECONDS = 600_000;
const SCALES = ["auto", "linear", "log"];

// A click or a drag is lost if its target is replaced between the press and the release.
async function released() {
  while (document.querySelector(".chart:active, table:active")) await new Promise((resume) => setTimeout(resume, 100));
}

function watchStudies() {
  let shown;
  keepDoing(async () => {
    const { answer: studies } = await askPromptly("studies");
    await released();
    if (shown !== JSON.stringify(studies)) byId("studies").replaceChildren(studyList(studies));
    shown = JSON.stringify(studies);
    byId("studies").hidden = false;
  });
}

// What the address asks for. Whatever the study lacks falls back to the default.
function viewOf(study) {
  const [asked, { objectives }] = [address(), study];
  const objective = objectives.find(({ name }) => name === asked.objective) ?? objectives[0];
  const others = objectives.filter((each) => each !== objective);
  const against = others.find(({ name }) => name === asked.against) ?? others[0];
  const contenders = study.results.filter((trial) => study.tier(trial) === 0);
  const ranked = study.ranked(objective);
  const best = contenders.length ? ranked[0] : undefined;
  // The service's front comes late, with the importances. With one objective there is no need to wait for it.
  const tied = () => contenders.filter((trial) => objective.of(trial.value) === objective.of(best.value));
  const front = new Set(against ? study.analysis?.pareto : tied().map((trial) => trial.number));
  function caption(number) {
    const { state, value } = study.trials[number];
    const values = value === null ? [] : objectives.map(({ name, of }) => `${name} ${format(of(value))}`);
    return [`Trial ${number}, ${state}`, ...values].join("\n");
  }
  const scale = SCALES.includes(asked.scale) ? asked.scale : "auto";
  const [selected, select] = [study.trials[Number.parseInt(asked.trial)], (trial) => go({ trial })];
  return { study, objective, against, scale, contenders, ranked, best, front, selected, select, caption };
}

function watchStudy(name) {
  const panels = Object.entries(charts).map(([id, describe]) => new Panel(id, describe));
  let study; // The one that is shown, if any.
  let charted; // What the charts last showed. Sorting and paging need not wait for them.
  let isAnalysing = false;
  byId("name").textContent = document.title = name;

  function draw(isNew = true) {
    if (!study) return;
    const view = viewOf(study);
    const chosen = { objective: view.objective.name, against: view.against?.name, scale: view.scale };
    for (const [id, value] of Object.entries(chosen)) byId(id).value = value;
    byId("summary").replaceChildren(...summary(view));
    drawDetail(view);
    drawTrials(view);
    const basis = JSON.stringify([chosen, view.selected?.number]);
    if (!isNew && basis === charted) return;
    charted = basis;
    for (const panel of panels) if (panel.id !== "pareto" || view.against) panel.draw(view);
  }

  function drawAfresh() {
    for (const panel of panels) panel.clear();
    draw();
  }

  // In place of the study that was shown, which may have been a namesake with other objectives.
  function show(fresh) {
    const [isAnother, isReplaced] = [study?.uid !== fresh?.uid, study && study.uid !== fresh?.uid];
    study = undefined;
    if (isReplaced) go({ trial: undefined, page: undefined }, "replaceState");
    byId("study").hidden = !fresh;
    study = fresh;
    if (!fresh || !isAnother) return draw();
    const names = fresh.objectives.map(({ name }) => name);
    for (const id of ["objective", "against"]) byId(id).replaceChildren(...options(names));
    byId("objective-label").hidden = byId("pareto-panel").hidden = names.length === 1;
    drawAfresh();
  }

  async function refresh() {
    if (study) {
      const { answer, run } = await askPromptly("changes", { study: name, since: study.revision });
      if (study.isContinuedBy(answer, run)) {
        await released();
        return study.apply(answer) && draw();
      }
    }
    const { answer, run } = await askPromptly("changes", { study: name, since: -1 });
    await released();
    show(new Study(answer, run));
    if (!isAnalysing) keepDoing(analyse, noteAnalysis);
    isAnalysing = true;
  }

  async function analyse() {
    const [asked, basis] = [study, study?.scores];
    if (!asked || basis === asked.analysed) return;
    const { answer, run } = await ask("analysis", { study: name }, ANALYSIS_MILLISECONDS);
    if (answer.uid !== asked.uid || run !== asked.run) return;
    [asked.analysis, asked.analysed] = [answer, basis];
    await released();
    draw();
  }

  const noteAnalysis = (refusal) => (byId("analysis-problem").textContent = refusal?.message ?? "");

  prepareTrials();
  byId("scale").append(...options(SCALES));
  for (const id of ["objective", "against", "scale"]) byId(id).onchange = () => go({ [id]: byId(id).value });
  addEventListener("popstate", () => draw(false));
  matchMedia("(prefers-color-scheme: dark)").onchange = drawAfresh;
  keepDoing(() =>
    refresh().catch((error) => {
      if (error.kind === "unknown_study") show(undefined);
      throw error;
    }),
  );
}

useToken(takeToken());
addEventListener("hashchange", () => useToken(takeToken())); // A link that differs only there loads no page.
byId("login").onsubmit = (event) => {
  event.preventDefault();
  useToken(byId("token").value);
  event.target.reset();
};
if (address().study === undefined) watchStudies();
else watchStudy(address().study);
