// Asks the service, and keeps the page up to date. The address says what to show: ?study=name&trial=number#token=...

import * as charts from "./charts.js";
import { byId, html } from "./elements.js";
import { Study } from "./study.js";
import { TrialTable, detail, studyList, summary } from "./tables.js";

const POLL_MILLISECONDS = 2000;
const REST = 10; // Times as long as the last round took, so that watching a large study does not slow its workers.
const address = new URLSearchParams(location.search);

class Refusal extends Error {}

async function ask(operation, query = {}) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  let response, answer;
  try {
    response = await fetch(`api/${operation}?${new URLSearchParams(query)}`, { headers });
    answer = await response.json();
  } catch {
    throw new Refusal("The service does not answer; trying again.");
  }
  byId("login").hidden = response.status !== 401;
  if (response.ok) return answer;
  throw new Refusal(response.status === 401 ? `The token is ${token ? "wrong" : "missing"}.` : answer.message);
}

async function keepDoing(round) {
  for (;;) {
    const start = performance.now();
    try {
      if (!document.hidden) await round();
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      showStatus(error.message, "trouble");
    }
    const pause = Math.min(Math.max(POLL_MILLISECONDS, REST * (performance.now() - start)), 60_000);
    await new Promise((resume) => {
      setTimeout(resume, pause);
      document.addEventListener("visibilitychange", resume, { once: true, signal: AbortSignal.timeout(Math.round(pause)) });
    });
  }
}

// A click is lost if its target is replaced between the press and the release.
async function released() {
  while (document.querySelector("svg:active, table:active")) await new Promise((resume) => setTimeout(resume, 100));
}

function showStatus(text, className = "") {
  if (byId("status").textContent !== text) Object.assign(byId("status"), { textContent: text, className });
}

function watchStudies() {
  let shown;
  keepDoing(async () => {
    const studies = await ask("studies");
    await released();
    if (shown !== JSON.stringify(studies)) byId("studies").replaceChildren(studyList(studies));
    shown = JSON.stringify(studies);
    byId("studies").hidden = false;
    showStatus("live");
  });
}

function watchStudy(name) {
  const [study, table] = [new Study(), new TrialTable()];
  byId("name").textContent = document.title = name;

  function select(number) {
    if (number === undefined) address.delete("trial");
    else address.set("trial", number);
    history.replaceState(null, "", `?${address}`);
    draw();
  }

  function draw() {
    const { objectives } = study;
    const [first, second] = [byId("objective"), byId("against")];
    if (second.selectedIndex === first.selectedIndex) second.selectedIndex = (first.selectedIndex + 1) % objectives.length;
    const [objective, against] = [first, second].map((choice) => objectives[choice.selectedIndex]);
    const selected = study.trials[Number.parseInt(address.get("trial"))];
    const view = { study, objective, against, selected, select, ranked: study.ranked(objective), kind: byId("scale").value };
    byId("summary").replaceChildren(...summary(view));
    const facts = detail(view);
    // Left alone when it is the same, so that a traceback can be selected and copied while trials come in.
    if (facts.map((each) => each.textContent).join("") !== byId("detail").textContent) byId("detail").replaceChildren(...facts);
    table.draw(view);
    for (const [id, chart] of Object.entries(charts)) {
      if (byId(id).offsetParent) byId(id).replaceChildren(chart(view, byId(id).clientWidth, byId(`${id}-note`)));
    }
  }

  function open() {
    for (const id of ["objective", "against"]) byId(id).append(...study.objectives.map(({ name }) => html("option", {}, name)));
    for (const id of ["objective", "against", "scale"]) byId(id).onchange = draw;
    byId("objective-label").hidden = byId("pareto-panel").hidden = study.objectives.length === 1;
    byId("study").hidden = false;
    window.onresize = draw;
    let analysed;
    keepDoing(async () => {
      const basis = JSON.stringify([study.results.length, study.spec]);
      if (basis === analysed) return;
      [study.analysis, analysed] = [await ask("analysis", { study: name }), basis];
      await released();
      draw();
    });
  }

  keepDoing(async () => {
    const isNew = study.apply(await ask("changes", { study: name, since: study.revision }));
    if (byId("study").hidden) open();
    await released();
    if (isNew) draw();
    showStatus("live");
  });
}

if (location.hash.startsWith("#token=")) {
  // A token may hold a % that starts no escape.
  sessionStorage.setItem("token", location.hash.slice("#token=".length).replace(/%[2-7][\da-f]/gi, decodeURIComponent));
  history.replaceState(null, "", location.pathname + location.search);
}
byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value);
  location.reload();
};
if (address.has("study")) watchStudy(address.get("study"));
else watchStudies();
