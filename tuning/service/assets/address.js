// The address holds the whole view, so that a reload, the back button and a shared link all keep it.

const KEYS = ["study", "trial", "objective", "against", "scale", "state", "sort", "order", "page"];
const TOKEN = "#token=";

export const address = () => Object.fromEntries(new URLSearchParams(location.search));

// An undefined value removes its key. `record` is "pushState", or "replaceState" for what the user did not ask for.
export function go(changes, record = "pushState") {
  const next = { ...address(), ...changes };
  const query = `?${new URLSearchParams(KEYS.filter((key) => next[key] !== undefined).map((key) => [key, next[key]]))}`;
  if (query !== location.search) history[record](null, "", query);
  dispatchEvent(new PopStateEvent("popstate"));
}

// Takes the token out of the address, and out of the tab's history, where it would be shared with the link.
export function takeToken() {
  if (!location.hash.startsWith(TOKEN)) return undefined;
  // A token may hold a % that starts no escape.
  const token = location.hash.slice(TOKEN.length).replace(/%[2-7][\da-f]/gi, decodeURIComponent);
  history.replaceState(null, "", location.pathname + location.search);
  return token;
}
