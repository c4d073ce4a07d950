// The only way to make an element. Strings become text nodes, so nothing that a user wrote is read as markup.

export function html(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat());
  return element;
}

export const byId = (id) => document.getElementById(id);
export const empty = (why) => html("p", { class: "empty" }, why);
export const options = (names) => names.map((name) => html("option", { value: name }, name));
export const shorten = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
export const count = (number) => number.toLocaleString("en");
export const moment = (seconds) => new Date(seconds * 1000).toLocaleString();
