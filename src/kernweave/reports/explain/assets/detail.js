// The side panel about the selected kernel, and the dialog that shows its code.

const heading = (title, note) => element("h3", null, title, note && element("small", null, note));
const tableRow = (tag, ...cells) => element("tr", null, cells.map((cell) => element(tag, null, cell)));

function kernelLink(kernel) {
  return element("button", { type: "button", className: "link", onclick: () => select(kernel) }, titleOf(kernel));
}

function costs(kernel) {
  const { time, flops, idle } = kernel;
  const speed = (number, unit) => [amount(number, unit), time ? soft(` ${rate(number / time, unit)}`) : null];
  const alike = report.kernels.filter((other) => other.first_alike === kernel.first_alike).length;
  const isKernelsPhase = (phase) => phase.kernel === kernel.number;
  const phases = new Set([report.phases.findIndex(isKernelsPhase), report.phases.findLastIndex(isKernelsPhase)]);
  const roof = kernel.roofShare > 1 && kernel.bound === "memory" ? "memory, which caches outrun" : kernel.bound;
  const pairs = [
    hasSegments() && ["Segment", [String(kernel.segment), soft(` ${placeOf(kernel.place)}`)]],
    hasSegments() && ["Runs", runsOf(kernel)],
    time !== null && kernel.runs > 0 && ["Time", [duration(time), soft(` ${percent(time / (report.timing.total || 1))} of the call`)]],
    ["Work", speed(flops, "FLOP")],
    [isPredicted() ? "Exchanged" : "Bytes", speed(kernel.bytes, "B")],
    time && ["Of its roof", [percent(kernel.roofShare), soft(` set by ${roof}`)]],
    [isMesh() ? "Tiles" : "Tasks", [whole(kernel.tasks), time ? soft(` ${percent(idle / time)} of the time ${isPredicted() ? "exchanging or idle" : "idle"}`) : null]],
    isPredicted() && [phases.size > 1 ? "Phases" : "Phase", [...phases].join(" to ")],
    alike > 1 && ["Equal kernels", whole(alike)],
  ];
  return element("dl", null, definitions(pairs));
}

function fusedOps({ sources, views, ops }) {
  const rows = ops.map((op) => {
    const role = [op.role !== "member" && op.role, op.stored && "stored"].filter(Boolean).join(", ");
    const row = tableRow("td", op.op, element("code", null, op.result), soft(role));
    return Object.assign(row, { title: op.sources.join("\n") });
  });
  const folded = (title, open, content) => element("details", { open }, element("summary", null, title), content);
  const holdsMatch = state.words.some((word) => views.some((name) => name.toLowerCase().includes(word)));
  return [
    heading("Fused", counted(sources.length, "source op")),
    nameList(sources),
    views.length > 0 && folded(`${counted(views.length, "view")} folded into addresses`, holdsMatch, nameList(views)),
    folded(`Lowered to ${counted(ops.length, "primitive op")}`, false, element("table", null, rows)),
  ];
}

function boundaryCard(boundary) {
  const refusals = [
    ["Not joined", reasonOf(boundary)],
    boundary.uniting && ["Not united", report.stops[boundary.uniting]],
    boundary.inlining && ["Not inlined", report.stops[boundary.inlining]],
  ];
  return element(
    "div",
    { className: "boundary" },
    [element("code", null, boundary.tensor), ` to ${boundary.reader_op} in `, kernelLink(report.kernels[boundary.reader])],
    nameList(boundary.reader_sources.slice(0, 1)),
    element("dl", null, definitions(refusals)),
  );
}

function whyItEnds(kernel) {
  const { boundaries } = kernel.fusion;
  const ending = kernel.fusion.is_partial
    ? ["It is one part of an op that takes several kernels, and is followed by ", kernelLink(report.kernels[kernel.number + 1])]
    : `No other kernel ${hasSegments() ? "in its segment " : ""}reads its results.`;
  const producers = [...kernel.readsFrom].map(kernelLink);
  return [
    heading("Why fusion stopped"),
    boundaries.length ? boundaries.map(boundaryCard) : element("p", null, ending),
    producers.length > 0 && element("p", { className: "links" }, soft("Reads from"), producers),
  ];
}

function schedule({ origin, settings, notes }) {
  const hasDefaults = settings.some((setting) => setting.default !== null);
  const rows = settings.map(({ name, value, default: usual, options }) => {
    const shown = element("span", { className: hasDefaults && value !== usual ? "changed" : "" }, String(value));
    const range = options.length > 5 ? `${options[0]} to ${options.at(-1)}` : options.join(", ");
    return tableRow("td", name, shown, ...(hasDefaults ? [soft(String(usual)), soft(range)] : []));
  });
  const head = hasDefaults && tableRow("th", "", "value", "default", "legal");
  return [
    heading("Schedule", origin),
    rows.length ? element("table", null, head, rows) : soft("It has nothing to set."),
    notes.map((note) => element("p", { className: "soft" }, note)),
  ];
}

function openCode(kernel) {
  const dialog = byId("code");
  const [choice, listing] = [dialog.querySelector("select"), dialog.querySelector("pre")];
  const packed = byId("packed-listings").textContent.split(" ");
  fill(choice, kernel.code.map((place) => element("option", { value: place }, report.listings[place])));
  choice.hidden = kernel.code.length < 2;
  choice.onchange = async () => {
    const place = choice.value;
    const text = await unpacked(packed[place]);
    if (choice.value !== place) return;
    listing.textContent = text;
    listing.scrollTop = 0;
  };
  listing.textContent = "";
  dialog.querySelector("h2").textContent = `${titleOf(kernel)} on ${report.target}`;
  dialog.showModal();
  choice.onchange();
}

function showDetail() {
  const panel = byId("detail");
  on(["selection"], () => (panel.scrollTop = 0));
  on(["selection", "filter"], () => {
    const kernel = state.selected;
    if (!kernel) return fill(panel, [soft("This model has no kernels.")]);
    const code = kernel.code.length > 0 && element("button", { type: "button", onclick: () => openCode(kernel) }, "Show code");
    const title = element("h2", null, element("span", null, dot(kernel.kind), titleOf(kernel)), code);
    fill(panel, [title, costs(kernel), fusedOps(kernel.fusion), whyItEnds(kernel), schedule(kernel.schedule)]);
  });
}
