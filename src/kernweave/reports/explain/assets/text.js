// Helpers that build elements and format numbers.
// Strings enter the page only as text nodes, so no name can become markup.

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const { style = {}, ...rest } = properties ?? {};
  const made = Object.assign(document.createElement(tag), rest);
  Object.assign(made.style, style);
  fill(made, children);
  return made;
}

// Replaces an element's children. They may be nested in arrays; false, null and "" are left out.
function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) parent.append(child);
  }
}

// Returns text in the page's muted colour.
const soft = (...children) => element("span", { className: "soft" }, children);

const definitions = (pairs) =>
  pairs.filter(Boolean).map(([term, value]) => [element("dt", null, term), element("dd", null, value)]);

// Decodes text that page.py has compressed with gzip and written in base64.
async function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const greatest = (items, value) => items.reduce((most, item) => Math.max(most, value(item)), 0);

const wholeFormat = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const shortFormat = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const whole = (number) => wholeFormat.format(number);
const short = (number) => shortFormat.format(number);
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

function percent(share) {
  if (share > 0 && share < 0.0005) return "<0.1%";
  return `${(share * 100).toFixed(share > 0 && share < 0.0995 ? 1 : 0)}%`;
}

function scaled(number, units) {
  let power = 0;
  while (number >= 999.5 * 1000 ** power && power < units.length - 1) power++;
  return `${short(number / 1000 ** power)} ${units[power]}`;
}

const amount = (number, unit) => scaled(number, ["", "k", "M", "G", "T", "P"].map((x) => x + unit));
const bytes = (number) => amount(number, "B");
const seconds = (number) => scaled(number * 1e9, ["ns", "µs", "ms", "s"]);
