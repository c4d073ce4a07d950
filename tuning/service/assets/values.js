// Reads the service's JSON, and prints and orders parameters as Python has them.

// A parameter's or an attribute's number that JavaScript would change: an integer over 2 ** 53, or a float such as 2.0.
class Exact {
  constructor(source) {
    this.source = source;
    this.isInteger = /^-?\d+$/.test(source);
  }

  valueOf() {
    return Number(this.source);
  }

  toJSON() {
    return JSON.rawJSON(this.source);
  }
}

export const isNumber = (value) => typeof value === "number" || value instanceof Exact;

export function parse(text) {
  const sources = new WeakMap(); // By the object that holds the number, and then by key.
  function restore(holder) {
    for (const [key, value] of Object.entries(holder)) {
      if (value instanceof Object && !(value instanceof Exact)) restore(value);
      else if (sources.get(holder)?.has(key)) holder[key] = new Exact(sources.get(holder).get(key));
    }
  }
  return JSON.parse(text, function (key, value, { source } = {}) {
    if (source && Number.isInteger(value) && (source !== String(value) || !Number.isSafeInteger(value))) {
      sources.set(this, (sources.get(this) ?? new Map()).set(key, source));
    }
    // Only a trial's row and a parameter's definition hold these. Elsewhere, a user may have chosen the name.
    const isExact = key === "values" ? "conditions" in this : (key === "params" || key === "attrs") && "number" in this;
    if (isExact && value instanceof Object) restore(value);
    return value;
  });
}

// For an axis, where room is short.
export function rounded(number, digits) {
  if (Number.isInteger(number) && Math.abs(number) < 1e7) return String(number);
  const near = Number(number.toPrecision(digits));
  return Math.abs(near) < 1e-3 || Math.abs(near) >= 1e7 ? near.toExponential() : String(near);
}

// A result, or text of the page's own.
export function format(value, digits = 5) {
  if (typeof value !== "number") return value ?? "";
  return Number.isSafeInteger(value) ? String(value) : rounded(value, digits);
}

export function repr(value, digits = 17) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value === "number") return format(value, digits);
  if (typeof value === "string") {
    return `'${JSON.stringify(value).slice(1, -1).replaceAll('\\"', '"').replaceAll("'", "\\'")}'`;
  }
  if (value instanceof Exact) {
    return value.isInteger ? value.source : rounded(+value, digits).replace(/^-?\d+$/, "$&.0");
  }
  if (!Array.isArray(value)) return JSON.stringify(value);
  return `(${value.map((each) => repr(each, digits)).join(", ")}${value.length === 1 ? "," : ""})`;
}

// A string needs its quotes only where it could be taken for another value, or a browser would drop its spaces.
const NEEDS_QUOTES = /^(None|True|False)$|^[('\s]|\s$|\s\s|[\t-\r]/;

export function formatParameter(value, digits = 5) {
  if (value === undefined) return "";
  const isPlain = typeof value === "string" && Number.isNaN(Number(value)) && !NEEDS_QUOTES.test(value);
  return isPlain ? value : repr(value, digits);
}

export function formatAttribute(value, digits = 5) {
  if (value === undefined || typeof value === "string") return value ?? "";
  return isNumber(value) ? repr(value, digits) : JSON.stringify(value);
}

const whole = (number) => (number.isInteger ? BigInt(number.source) : +number);

// Numbers come first, and tuples are compared item by item.
export function compare(a, b) {
  if (isNumber(a) && isNumber(b)) return (whole(a) > whole(b)) - (whole(a) < whole(b));
  if (Array.isArray(a) && Array.isArray(b)) {
    const order = a.slice(0, b.length).reduce((found, each, index) => found || compare(each, b[index]), 0);
    return order || a.length - b.length;
  }
  return isNumber(b) - isNumber(a) || formatParameter(a).localeCompare(formatParameter(b));
}
