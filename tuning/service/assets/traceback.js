// A trial's note. In a traceback, the frames that are not the user's are folded away.

import { html } from "./elements.js";

const FRAME = /^([ |]*)File "(.*)", line \d+/; // An exception group draws bars in front.
const OURS = /\/torchkiln\/(tuning|torch_ext|data|serving|cli)\/|\/tuning\/(workers\/\w+|trial|annotations)\.py$/;
const LIBRARY = /\/(site|dist)-packages\/|\/lib(64)?\/python3[\d.]*t?\/|\/Lib\/|^<frozen /;

// Each has its text and, if it is a frame, its file.
function split(note) {
  const pieces = [];
  for (const line of note.split(/(?<=\n)/)) {
    const [last, [, margin, file] = []] = [pieces.at(-1), line.match(FRAME) ?? undefined];
    if (file !== undefined) pieces.push({ text: line, margin, file: file.replaceAll("\\", "/") });
    else if (last && (last.file === undefined || line.startsWith(`${last.margin}  `))) last.text += line;
    else pieces.push({ text: line });
  }
  return pieces;
}

function folded(frames) {
  const summary = html("summary", {}, `${frames.length} library frame${frames.length > 1 ? "s" : ""}`);
  return html("details", {}, summary, frames.map(({ text }) => text).join(""));
}

// The user's last frame has the class "own": the error came from there, or from what was called there.
export function traceback(note) {
  const pieces = split(note);
  const theirs = pieces.filter(({ file }) => file !== undefined && !OURS.test(file));
  const outside = theirs.filter(({ file }) => !LIBRARY.test(file));
  const users = new Set(outside.length ? outside : theirs); // Their own code may be an installed package.
  const own = [...users].at(-1);
  const parts = [];
  for (const piece of pieces) {
    if (!own || piece.file === undefined || users.has(piece)) parts.push(piece);
    else if (Array.isArray(parts.at(-1))) parts.at(-1).push(piece);
    else parts.push([piece]);
  }
  const shown = (part) => (part === own ? html("div", { class: "own" }, part.text) : part.text);
  return html("div", { class: "note" }, parts.map((part) => (Array.isArray(part) ? folded(part) : shown(part))));
}
