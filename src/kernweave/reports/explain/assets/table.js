// The table of kernels. Only the rows in view have elements, so a long table stays fast.

const ROW_HEIGHT = 24;
const ROWS_IN_VIEW = 14;

// Returns a row for each kernel that passes the filters or, with `merges`, for each set of equal ones.
function tableRows(merges) {
  const families = new Map();
  for (const kernel of state.shown) {
    const key = merges ? kernel.first_alike : kernel.number;
    if (!families.has(key)) families.set(key, []);
    families.get(key).push(kernel);
  }
  return [...families.values()].map((kernels) => {
    const total = (name) => sum(kernels, (kernel) => kernel[name] ?? 0);
    const [time, flops, moved] = ["time", "flops", "bytes"].map(total);
    const roof = time && sum(kernels, (kernel) => (kernel.roofShare ?? 0) * kernel.time) / time;
    return { kernel: kernels[0], kernels, time, flops, moved, roof, weight: sum(kernels, weightOf) };
  });
}

// Each column has a `key` to sort rows by, and a function to `show` a row's cell.
// `heaviest()` returns the largest weight among the present rows.
function tableColumns(heaviest) {
  const total = sum(report.kernels, weightOf) || 1;
  const text = (title, width, key, show = key) => ({ title, width, key, show });
  const number = (title, width, key, format) => ({ title, width, key, show: (row) => format(key(row)), isNumber: true });
  const kind = ({ kernel, kernels }) => [dot(kernel.kind), kernel.kind, kernels.length > 1 && soft(` ×${kernels.length}`)];
  const source = ({ kernel }) =>
    element("span", { className: "source" }, element("span", null, firstSource(kernel)), soft(otherSources(kernel)));
  const share = (row) => {
    const style = { width: `${(30 * row.weight) / heaviest()}px`, background: colourOf(row.kernel.kind) };
    return [element("span", { className: "bar", style }), percent(row.weight / total)];
  };
  return [
    { ...number("#", "34px", (row) => row.kernel.number, String), ascends: true },
    text("Kernel", `${greatest([...report.kinds.keys()], (name) => name.length) * 6.5 + 46}px`, (row) => row.kernel.kind, kind),
    text("Source ops", "minmax(0, 1fr)", (row) => firstSource(row.kernel), source),
    hasSegments() && { ...number("Segment", "64px", (row) => row.kernel.segment, String), ascends: true },
    hasSegments() && number("Runs", "54px", (row) => row.kernel.runs, (runs) => (runs ? whole(runs) : soft("not run"))),
    isTimed() && (isPredicted() ? number("Predicted cycles", "112px", (row) => row.time, whole) : number("Time", "58px", (row) => row.time, seconds)),
    { ...number(isTimed() ? "Share" : "FLOP share", isTimed() ? "80px" : "92px", (row) => row.weight), show: share, sortsByDefault: true },
    number("Work", "80px", (row) => row.flops, (flops) => amount(flops, "FLOP")),
    number(isPredicted() ? "Exchanged" : "Bytes", isPredicted() ? "80px" : "60px", (row) => row.moved, bytes),
    isTimed() && number("Of roof", "54px", (row) => row.roof, percent),
    text("Schedule", "66px", (row) => row.kernel.schedule.origin.split(" ")[0]),
  ].filter(Boolean);
}

function showTable() {
  const [table, body] = [byId("table"), byId("rows")];
  let [rows, heaviest] = [[], 1];
  const columns = tableColumns(() => heaviest);
  let [sortColumn, ascends] = [columns.find((column) => column.sortsByDefault), false];
  const selectedPlace = () => rows.findIndex((row) => row.kernels.includes(state.selected));
  const cell = (column, role, ...children) =>
    element("span", { role, className: column.isNumber ? "number" : "" }, children);

  // Makes the elements for the rows in view.
  function paint() {
    const [first, selected] = [Math.max(Math.floor(table.scrollTop / ROW_HEIGHT) - 1, 0), selectedPlace()];
    const made = rows.slice(first, first + ROWS_IN_VIEW).map((row, offset) => {
      const place = first + offset;
      const properties = {
        className: "row",
        role: "row",
        ariaRowIndex: String(place + 2),
        ariaSelected: String(place === selected),
        onclick: () => select(row.kernel),
        style: { top: `${place * ROW_HEIGHT}px`, height: `${ROW_HEIGHT}px` },
      };
      return element("div", properties, columns.map((column) => cell(column, "gridcell", column.show(row))));
    });
    fill(body, rows.length ? made : [soft("No kernel matches.")]);
  }

  // Builds the rows again from the filters, and sorts them.
  function arrange() {
    rows = tableRows(byId("merge").checked);
    heaviest = greatest(rows, (row) => row.weight) || 1;
    for (const row of rows) row.key = sortColumn.key(row);
    rows.sort((a, b) => ((a.key > b.key) - (a.key < b.key)) * (ascends ? 1 : -1));
    for (const column of columns) {
      column.head.ariaSort = column === sortColumn ? (ascends ? "ascending" : "descending") : null;
    }
    table.ariaRowCount = String(rows.length + 1);
    body.style.height = `${Math.max(rows.length, 1) * ROW_HEIGHT}px`;
    table.scrollTop = 0;
    paint();
  }

  // Scrolls the selected row into view.
  function reveal() {
    const top = selectedPlace() * ROW_HEIGHT;
    const room = table.clientHeight - byId("heads").offsetHeight - ROW_HEIGHT;
    if (top >= 0) table.scrollTop = Math.min(Math.max(table.scrollTop, top - room), top);
    paint();
  }

  for (const column of columns) {
    const onclick = () => {
      ascends = column === sortColumn ? !ascends : (column.ascends ?? !column.isNumber);
      sortColumn = column;
      arrange();
    };
    column.head = cell(column, "columnheader", element("button", { type: "button", onclick }, column.title));
  }
  fill(byId("heads"), columns.map((column) => column.head));
  table.style.setProperty("--columns", columns.map((column) => column.width).join(" "));
  table.onscroll = paint;
  table.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity }[event.key];
    if (!step) return;
    event.preventDefault();
    select(rows[Math.min(Math.max(selectedPlace() + step, 0), rows.length - 1)]?.kernel);
  };
  byId("merge").onchange = arrange;
  on(["filter"], arrange);
  on(["selection"], reveal);
}
