// Asks the service again and again, and says in the status line whether it answers.

import { byId } from "./elements.js";
import { parse } from "./values.js";

const POLL_MILLISECONDS = 2000;
const LATE_MILLISECONDS = 4000;
const TIMEOUT_MILLISECONDS = 60_000; // A connection may hang for good, where a new one would be answered.
const LONGEST_PAUSE_MILLISECONDS = 60_000;
const REST = 10; // Times as long as a round takes, so that watching a large study does not slow its workers.

export class Refusal extends Error {
  constructor(message, kind) {
    super(message);
    this.kind = kind;
  }
}

export function useToken(token) {
  if (token === undefined) return;
  sessionStorage.setItem("token", token);
  document.dispatchEvent(new Event("token"));
}

// Resolves to the answer, and to a name that changes whenever the service is restarted.
export async function ask(operation, query = {}, timeout = TIMEOUT_MILLISECONDS) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  let response, answer;
  try {
    const signal = AbortSignal.timeout(timeout);
    response = await fetch(`api/${operation}?${new URLSearchParams(query)}`, { headers, signal });
    answer = parse(await response.text());
  } catch {
    throw new Refusal("The service does not answer; trying again.");
  }
  byId("login").hidden = response.status !== 401;
  if (response.ok) return { answer, run: response.headers.get("Kiln-Service-Run") };
  if (response.status === 401) throw new Refusal(`The token is ${token ? "wrong" : "missing"}.`);
  throw new Refusal(answer.message, answer.kind);
}

// As `ask`, for what the page shows as live.
export async function askPromptly(operation, query) {
  const late = setTimeout(showStatus, LATE_MILLISECONDS, "The service does not answer; still waiting.", "trouble");
  try {
    return await ask(operation, query);
  } finally {
    clearTimeout(late);
  }
}

// `report` is told of each round: its refusal, if any, and the pause until the next.
export async function keepDoing(round, report = showOutcome) {
  for (let before = 0; ; ) {
    let pause = POLL_MILLISECONDS;
    try {
      if (!document.hidden) {
        const start = performance.now();
        await round();
        const took = performance.now() - start;
        // The quicker of two rounds, since one hang says nothing of the study's size.
        pause = Math.round(Math.min(Math.max(pause, REST * Math.min(before, took)), LONGEST_PAUSE_MILLISECONDS));
        before = took;
        report(undefined, pause);
      }
    } catch (error) {
      if (!(error instanceof Refusal)) {
        showStatus(`The page has stopped: ${error.message}`, "trouble");
        throw error;
      }
      report(error, pause);
    }
    await new Promise((resume) => {
      setTimeout(resume, pause);
      for (const event of ["visibilitychange", "token"]) {
        document.addEventListener(event, resume, { once: true, signal: AbortSignal.timeout(pause) });
      }
    });
  }
}

function showOutcome(refusal, pause) {
  if (refusal) showStatus(refusal.message, "trouble");
  else showStatus(pause > 5 * POLL_MILLISECONDS ? `refreshed every ${Math.round(pause / 1000)} s` : "live");
}

function showStatus(text, className = "") {
  if (byId("status").textContent !== text) Object.assign(byId("status"), { textContent: text, className });
}
