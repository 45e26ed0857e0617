// The model's own names for its ops, shortened for reading and marked where a search finds them.

function partsOf(source) {
  const [type, name] = Object.hasOwn(report.origins, source) ? report.origins[source] : ["", source];
  return { type, name };
}

// A kernel that only moves data may have no source op but the views that it reads through.
const namesOf = ({ fusion: { sources, views } }) => (sources.length ? sources : views);

function firstSource(kernel) {
  const { type, name } = partsOf(namesOf(kernel)[0] ?? "");
  return `${type} ${name}`.trim();
}

const otherSources = (kernel) => (namesOf(kernel).length > 1 ? `+${namesOf(kernel).length - 1} more` : "");

function marked(text) {
  const lowerCase = text.toLowerCase();
  const word = lowerCase.length === text.length && state.words.find((x) => lowerCase.includes(x));
  if (!word) return text;
  const [start, end] = [lowerCase.indexOf(word), lowerCase.indexOf(word) + word.length];
  return [text.slice(0, start), element("mark", null, text.slice(start, end)), text.slice(end)];
}

function nameItem(source, module = "") {
  const { type, name } = partsOf(source);
  const rest = element("bdi", null, module && "…", marked(name.slice(module.length)));
  return element("li", { title: source }, type && element("b", null, marked(type)), rest);
}

// The path that all the names start with, if it is long enough to be worth giving once.
function sharedModule(sources) {
  const all = sources.map((source) => partsOf(source).name).sort();
  let length = 0;
  while (all.length > 2 && length < all[0].length && all[0][length] === all.at(-1)[length]) length++;
  return /^.{8,}(?=[./])/s.exec(all[0]?.slice(0, length) ?? "")?.[0] ?? "";
}

function nameList(sources) {
  const module = sharedModule(sources);
  const within = module && element("li", { className: "within" }, "in ", element("bdi", null, marked(module)));
  return element("ul", { className: "names" }, within, sources.map((source) => nameItem(source, module)));
}
