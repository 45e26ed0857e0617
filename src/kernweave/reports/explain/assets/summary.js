// The figures at the top, the filters, and the lists at the foot.

const MOST_NAMES = 300;

function showFigures() {
  const { timing, memory, kernels } = report;
  const perCore = isMesh() ? " on a tile" : "";
  const figures = [
    isTimed() && (isPredicted() ? ["Predicted cycles", whole(timing.total)] : ["Time", seconds(timing.total)]),
    ["Source ops", whole(report.source_ops.length)],
    ["Kernels", [whole(kernels.length), soft(` ${whole(new Set(kernels.map((x) => x.first_alike)).size)} distinct`)]],
    isMesh() && ["Phases", whole(report.phases.length)],
    ["Work", amount(sum(kernels, (kernel) => kernel.flops), "FLOP")],
    [`Arena${perCore}`, bytes(memory.arena_bytes)],
    [`Constants${perCore}`, bytes(memory.constant_bytes)],
    isMesh() && ["Fullest tile", [bytes(memory.arena_bytes + memory.constant_bytes), soft(` of ${bytes(memory.limit_bytes)}`)]],
    ["Target", [report.target, soft(` ${counted(report.workers, report.worker)}`)]],
    ["Precision", report.precision],
    report.is_general && ["Build", ["general", soft(" sizes of 1 broadcast")]],
  ];
  const sizes = Object.entries(report.sizes).filter(([name]) => !name.endsWith("_room"));
  if (sizes.length) figures.push(["Sizes", sizes.map(([name, size]) => element("span", { className: "size" }, soft(`${name} `), size))]);
  fill(byId("figures"), definitions(figures).map((pair) => element("div", null, pair)));
  byId("model").textContent = report.model;
  document.title = `${report.model} - Kernweave`;
  byId("basis").textContent = timing.note;
  byId("basis").classList.toggle("caution", timing.basis !== "measured");
}

function filterButton(isPressed, toggle, ...children) {
  const onclick = () => {
    toggle();
    applyFilters();
  };
  const button = element("button", { type: "button", onclick }, children);
  on(["filter"], () => (button.ariaPressed = String(isPressed())));
  return button;
}

function showKinds() {
  const total = sum(report.kernels, weightOf) || 1;
  const buttons = [...report.kinds].map(([kind, weight]) => {
    const toggle = () => state.kinds.delete(kind) || state.kinds.add(kind);
    const share = element("small", null, percent(weight / total));
    const button = filterButton(() => state.kinds.has(kind), toggle, dot(kind), kind, share);
    return Object.assign(button, { title: `Share of the ${{ measured: "time", predicted: "predicted cycles", none: "FLOPs" }[report.timing.basis]}` });
  });
  fill(byId("kinds"), buttons);
}

// Lists the reasons why fusion stopped, the commonest first. Each is a filter.
function showStops() {
  const counts = new Map();
  for (const boundary of report.kernels.flatMap((kernel) => kernel.fusion.boundaries)) {
    counts.set(reasonOf(boundary), (counts.get(reasonOf(boundary)) ?? 0) + 1);
  }
  const ranked = [...counts].sort((a, b) => b[1] - a[1]);
  const buttons = ranked.map(([reason, count]) =>
    filterButton(
      () => state.stop === reason,
      () => (state.stop = state.stop === reason ? null : reason),
      element("b", null, whole(count)),
      element("span", null, reason),
      element("span", { className: "bar", style: { width: `${(100 * count) / ranked[0][1]}%` } }),
    ),
  );
  fill(byId("stops"), buttons.length ? buttons : [soft("No tensor passes from one group of ops to another.")]);
}

// Lists the segments of a model with control flow or sizes from data. Each leads to its first kernel.
function showSegments() {
  byId("segments-card").hidden = !hasSegments();
  const rows = report.segments.map((segment) => {
    const kernels = report.kernels.filter((kernel) => kernel.place === segment);
    const sizes = Object.entries(segment.sizes).map(([name, span]) => `${name} = ${[...new Set(span)].join(" to ")}`);
    const link = element("button", { type: "button", className: "link", onclick: () => select(kernels[0]) }, `segment ${segment.number}`);
    const time = isTimed() && segment.runs ? duration(sum(kernels, weightOf)) : "";
    return tableRow("td", link, counted(segment.steps, "kernel"), runsOf(segment), time, placeOf(segment), soft(sizes.join(", ")));
  });
  fill(byId("segments"), rows);
}

function startSearch() {
  const search = byId("search");
  search.oninput = () => {
    state.words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    applyFilters();
  };
  byId("clear").onclick = () => {
    Object.assign(state, { kinds: new Set(), stop: null });
    search.value = "";
    search.oninput();
  };
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === search) return;
    event.preventDefault();
    search.select();
  });
  on(["filter"], () => {
    const isFiltered = Boolean(state.words.length || state.kinds.size || state.stop);
    const time = isTimed() && `, ${duration(sum(state.shown, weightOf))}`;
    const count = `${whole(state.shown.length)} of ${counted(report.kernels.length, "kernel")}`;
    fill(byId("matches"), isFiltered ? [count, time] : []);
    byId("clear").hidden = !isFiltered;
  });
}

function showList(id, title, names) {
  const list = byId(id);
  list.hidden = !names.length;
  on(["filter"], () => {
    const found = names.filter((name) => matchesSearch(name.toLowerCase()));
    const count = state.words.length ? `${whole(found.length)} of ${whole(names.length)}` : whole(names.length);
    const rest = found.length > MOST_NAMES && soft(`and ${whole(found.length - MOST_NAMES)} more; search to narrow them`);
    fill(list.querySelector("summary"), [title, " ", soft(count)]);
    fill(list.querySelector("ul"), [found.slice(0, MOST_NAMES).map((name) => nameItem(name)), rest]);
  });
}

function showSummary() {
  showFigures();
  showKinds();
  showStops();
  showSegments();
  startSearch();
  const placed = new Set(report.kernels.flatMap(({ fusion }) => [...fusion.sources, ...fusion.views]));
  const unplaced = report.source_ops.filter((name) => !placed.has(name));
  showList("unfused", "Source ops in no kernel: constants, shape arithmetic, or absorbed by a rewrite", unplaced);
  showList("inputs", "Inputs", Object.entries(report.inputs).map(([name, type]) => `${name}: ${type}`));
  showList("table-notes", "What the tuning table gave", report.table_notes);
}
