// Text from the user's program is only ever assigned to textContent.
"use strict";

const all = (root, selector) => [...root.querySelectorAll(selector)];
const TOKENS =
  /(\b(?:for|if|else|return|const|static|auto|void|parallel|in lanes|starting)\b)|(\b\d[\w.]*(?:[+-]\d+f?)?)/g;

function mark(root, name, elements) {
  for (const element of all(root, `.${name}`)) element.classList.remove(name);
  for (const element of elements) element.classList.add(name);
}

function centre(node) {
  const canvas = node.closest(".canvas");
  const [inner, outer] = [node.getBoundingClientRect(), canvas.getBoundingClientRect()];
  canvas.scrollBy(
    inner.x + inner.width / 2 - outer.x - outer.width / 2,
    inner.y + inner.height / 2 - outer.y - outer.height / 2,
  );
}

// Selects a node in both drawings. The one that was clicked stays where it is.
function select(node, { move }) {
  const graphs = node.closest(".graphs");
  const { name, call, type, line } = node.dataset;
  const nodes = all(graphs, ".node");
  const twins = nodes.filter((other) => other.dataset.name === name);
  const edges = all(graphs, "path").filter(({ dataset }) => dataset.source === name || dataset.user === name);
  const { card, launch } = twins.at(-1).dataset;
  mark(graphs, "selected", [...twins, ...edges]);
  mark(graphs, "sibling", nodes.filter(({ dataset }) => card && dataset.card === card && dataset.launch === launch));
  twins.filter((twin) => move || twin !== node).forEach(centre);

  const owner = card ? `${document.getElementById(card).dataset.title}, call ${launch}` : "";
  for (const [field, text] of Object.entries({ call, type, line, owner })) {
    graphs.querySelector(`.inspector .${field}`).textContent = text;
  }
  graphs.querySelector(".owner").href = `#${card ?? ""}`;
}

function reveal(node) {
  node.closest(".graphs").scrollIntoView();
  select(node, { move: true });
}

function zoom(canvas, factor) {
  const svg = canvas.querySelector("svg");
  const middle = [canvas.scrollLeft + canvas.clientWidth / 2, canvas.scrollTop + canvas.clientHeight / 2];
  for (const side of ["width", "height"]) svg.setAttribute(side, svg.getAttribute(side) * factor);
  canvas.scrollTo(middle[0] * factor - canvas.clientWidth / 2, middle[1] * factor - canvas.clientHeight / 2);
}

function highlight(pre) {
  const pieces = pre.textContent.split(TOKENS).map((text, position) => {
    if (!text || position % 3 === 0) return text ?? "";
    const className = position % 3 === 1 ? "keyword" : "literal";
    return Object.assign(document.createElement("span"), { className, textContent: text });
  });
  pre.replaceChildren();
  for (const piece of pieces) pre.append(piece);
}

function setUpCanvas(canvas, scale) {
  zoom(canvas, scale);
  canvas.scrollTop = 0;
  canvas.addEventListener("click", ({ target }) => {
    if (target.closest(".node")) select(target.closest(".node"), { move: false });
  });
  canvas.addEventListener("mousemove", ({ buttons, movementX, movementY, target }) => {
    if (buttons === 1 && target !== canvas) canvas.scrollBy(-movementX, -movementY);
  });
}

function setUpSearch(graphs) {
  const [input, output] = [graphs.querySelector("input"), graphs.querySelector("output")];
  let [found, position] = [[], 0];
  const show = () => {
    output.textContent = found.length ? `${position + 1} of ${found.length}` : input.value && "none";
    if (found.length) select(found[position], { move: true });
  };
  input.addEventListener("input", () => {
    const query = input.value.trim().toLowerCase();
    const matches = ({ dataset: { call, type, line } }) => `${call} ${type} ${line}`.toLowerCase().includes(query);
    [found, position] = [query ? all(graphs, ".node").filter(matches) : [], 0];
    mark(graphs, "found", found);
    show();
  });
  input.addEventListener("keydown", ({ key, shiftKey }) => {
    if (key !== "Enter" || !found.length) return;
    position = (position + (shiftKey ? found.length - 1 : 1)) % found.length;
    show();
  });
}

function setUp(section) {
  const canvases = all(section, ".canvas");
  // Fitted to the panes, but never so small that it cannot be read.
  const fits = canvases.map((canvas) => canvas.clientWidth / canvas.querySelector("svg").getAttribute("width"));
  for (const canvas of canvases) setUpCanvas(canvas, Math.max(0.8, Math.min(1, ...fits)));
  setUpSearch(section.querySelector(".graphs"));
  for (const button of all(section, "[data-zoom]")) {
    button.addEventListener("click", () => canvases.forEach((canvas) => zoom(canvas, Number(button.dataset.zoom))));
  }
  for (const button of all(section, ".locate")) {
    const node = section.querySelector(`.node[data-card="${button.dataset.card}"]`);
    button.hidden = !node;
    button.addEventListener("click", () => reveal(node));
  }
  for (const card of all(section, ".card")) {
    card.addEventListener("toggle", () => all(card, "pre").forEach(highlight), { once: true });
  }
}

// The address names a graph, a kernel or a node, so each can be linked to.
const ready = new Set();
function route() {
  const target = document.getElementById(location.hash.slice(1));
  const section = target?.closest("section") ?? document.querySelector("section");
  if (!section) return;
  for (const other of all(document, "section")) other.hidden = other !== section;
  for (const link of all(document, "nav a")) link.ariaCurrent = link.hash === `#${section.id}` ? "page" : null;
  if (!ready.has(section)) setUp(section);
  ready.add(section);
  if (target?.matches(".node")) return reveal(target);
  if (target?.matches(".card")) target.open = true;
  target?.scrollIntoView();
}

addEventListener("hashchange", route);
addEventListener("load", route); // By then the browser has made its own jump to the address, which does not centre.
document.addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && route());
route();
