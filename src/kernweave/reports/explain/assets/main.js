// Unpacks the report and starts the views.

function startTheme() {
  const [root, preference] = [document.documentElement, matchMedia("(prefers-color-scheme: dark)")];
  const use = (isDark) => {
    root.dataset.theme = isDark ? "dark" : "light";
    byId("theme").textContent = isDark ? "Light" : "Dark";
    announce("theme");
  };
  preference.onchange = () => use(preference.matches);
  byId("theme").onclick = () => use(root.dataset.theme !== "dark");
  use(preference.matches);
}

// The URL's fragment names the selected kernel, so that a link can point to it.
function startSelection() {
  const named = () => report.kernels[/^#(\d+)$/.exec(location.hash)?.[1]];
  const heaviest = greatest(report.kernels, weightOf);
  select(named() ?? report.kernels.find((kernel) => weightOf(kernel) === heaviest));
  on(["selection"], () => location.replace(`#${state.selected.number}`));
  addEventListener("hashchange", () => named() !== state.selected && select(named()));
}

try {
  startTheme();
  loadReport(JSON.parse(await unpacked(byId("packed-report").textContent)));
  byId("page").hidden = false;
  for (const show of [showSummary, showRoofline, showTable, showTimeline, showDetail]) show();
  applyFilters();
  startSelection();
} catch (error) {
  Object.assign(byId("failure"), { hidden: false, textContent: `This report cannot be shown: ${error}` });
  throw error;
}
