// The report, the figures derived from it, and the selection and filters that all views share.

const KIND_COLOURS = 8;
const AFTER_FUSION = "The reader was added after fusion";

let report;
const state = { selected: null, words: [], kinds: new Set(), stop: null, shown: [] };
const listeners = { filter: [], selection: [], theme: [] };
const on = (events, listener) => events.forEach((event) => listeners[event].push(listener));
const announce = (event) => listeners[event].forEach((listener) => listener());

const isMesh = () => report.worker === "tile"; // the page calls a mesh's core a tile
const isTimed = () => report.timing.basis !== "none";
const isPredicted = () => report.timing.basis === "predicted";
const duration = (time) => (isPredicted() ? `${whole(time)} predicted cycles` : seconds(time));
const timeUnit = () => (isPredicted() ? "predicted cycle" : "second");
const rate = (number, unit) => `${amount(number, unit)}/${isPredicted() ? timeUnit() : "s"}`;
const reasonOf = (boundary) => report.stops[boundary.joining] ?? AFTER_FUSION;
const hasSegments = () => report.segments.some(({ number, within }) => number || within.length);
const runsOf = ({ runs }) => (runs ? counted(runs, "time") : "did not run");
const placeOf = ({ within }) => within.map((part) => `in ${part}`).reverse().join(", ");
// A kernel's weight is its time or, in a report without times, its FLOPs.
const weightOf = (kernel) => kernel.time ?? kernel.flops;

// Sets `report`, and adds each kernel's search text, producers and share of its roof, and each
// kind's colour.
function loadReport(data) {
  report = data;
  const { peak_flops: peakFlops, peak_bytes: peakBytes } = report.timing;
  const kinds = new Map();
  const segments = new Map(report.segments.map((segment) => [segment.number, segment]));
  report.kernels.forEach((kernel, number) => {
    const { sources, views, ops } = kernel.fusion;
    const words = [kernel.kind, kernel.schedule.origin, ...sources, ...views];
    words.push(...ops.map((op) => `${op.op} ${op.result}`));
    if (hasSegments()) words.push(...segments.get(kernel.segment).within);
    Object.assign(kernel, { place: segments.get(kernel.segment), number, readsFrom: new Set(), text: words.join("\n").toLowerCase() });
    if (kernel.time) {
      const [computing, moving] = [kernel.flops / peakFlops, kernel.bytes / peakBytes];
      kernel.roofShare = Math.max(computing, moving) / kernel.time;
      kernel.bound = computing > moving ? "compute" : isPredicted() ? "exchange" : "memory";
    }
    kinds.set(kernel.kind, (kinds.get(kernel.kind) ?? 0) + weightOf(kernel));
  });
  for (const kernel of report.kernels) {
    for (const { reader } of kernel.fusion.boundaries) report.kernels[reader].readsFrom.add(kernel);
  }
  report.kinds = new Map([...kinds].sort((a, b) => b[1] - a[1]));
  report.colours = new Map(
    [...report.kinds.keys()].map((kind, rank) => [kind, `--kind-${Math.min(rank, KIND_COLOURS - 1)}`]),
  );
}

const matchesSearch = (lowerCase) => state.words.every((word) => lowerCase.includes(word));

function applyFilters() {
  for (const kernel of report.kernels) {
    kernel.isShown =
      matchesSearch(kernel.text) &&
      (!state.kinds.size || state.kinds.has(kernel.kind)) &&
      (!state.stop || kernel.fusion.boundaries.some((boundary) => reasonOf(boundary) === state.stop));
  }
  state.shown = report.kernels.filter((kernel) => kernel.isShown);
  announce("filter");
}

function select(kernel) {
  if (!kernel) return;
  state.selected = kernel;
  announce("selection");
}

const colourOf = (kind) => `var(${report.colours.get(kind)})`;
const dot = (kind) => element("span", { className: "dot", style: { background: colourOf(kind) } });
const titleOf = (kernel) => `#${kernel.number} ${kernel.kind}`;
