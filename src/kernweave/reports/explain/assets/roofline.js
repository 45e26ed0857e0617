// The roofline plot: each kernel's speed against its arithmetic intensity (FLOPs per byte), under
// a roof made of the machine's peak FLOP rate and peak bandwidth.
// A report without times has no roof, and plots each kernel's FLOPs in place of its speed.

// Returns a function that maps values to pixels between `start` and `end`.
function logScale(values, start, end) {
  const logs = values.map(Math.log10);
  const low = logs.reduce((a, b) => Math.min(a, b)) - 0.35;
  const high = logs.reduce((a, b) => Math.max(a, b)) + 0.35;
  const scale = (value) => start + ((Math.log10(value) - low) / (high - low)) * (end - start);
  const decades = [];
  for (let n = Math.ceil(low); n <= high; n += Math.ceil((high - low) / 7)) decades.push(10 ** n);
  return Object.assign(scale, { decades, least: 10 ** low, most: 10 ** high });
}

function drawRoof(pen, colour, x, y) {
  const { peak_flops: flops, peak_bytes: bandwidth } = report.timing;
  const [ridge, foot] = [flops / bandwidth, Math.max(x.least, y.least / bandwidth)];
  const points = [[x(foot), y(foot * bandwidth)], [x(ridge), y(flops)], [x(x.most), y(flops)]];
  pen.lineWidth = 1.5;
  line(pen, colour("--soft"), ...points);
  // Kernels gather along the roof, so its figures stand in the corner above it.
  label(pen, colour("--soft"), "left", `roof: ${amount(flops, "FLOP")} and ${amount(bandwidth, "B")} per ${timeUnit()}`, x(x.least) + 6, 6);
}

function rooflineNote(kernels) {
  const absent = report.kernels.length - kernels.length;
  const notes = [{ measured: "area is time", predicted: "area is predicted cycles", none: "no times, so no roof" }[report.timing.basis]];
  if (absent) notes.push(`${counted(absent, "kernel")} without arithmetic left out`);
  const withoutBytes = kernels.filter((kernel) => !kernel.bytes).length;
  if (withoutBytes) notes.push(`${whole(withoutBytes)} with no bytes moved at the far right`);
  return notes.join("; ");
}

// Returns a point for each kernel, the largest first so that it hides no other.
function rooflinePoints(kernels, ridge) {
  // A kernel that moves nothing has no intensity, and stands to the right of all others.
  const beyond = 3 * Math.max(ridge, greatest(kernels, (x) => (x.bytes ? x.flops / x.bytes : 0)));
  const heaviest = greatest(kernels, weightOf);
  const points = kernels.map((kernel) => ({
    kernel,
    intensity: kernel.bytes ? kernel.flops / kernel.bytes : beyond,
    height: kernel.flops / (kernel.time ?? 1),
    radius: isTimed() ? Math.max(2.5, 10 * Math.sqrt(kernel.time / heaviest)) : 4,
  }));
  return points.sort((a, b) => b.radius - a.radius);
}

// Draws the points, and stores each one's position in it for the tooltip to find.
function drawPoints(pen, colour, points, x, y) {
  const trace = (point, margin) => {
    pen.beginPath();
    pen.arc(point.x, point.y, point.radius + margin, 0, 2 * Math.PI);
  };
  for (const point of points) {
    [point.x, point.y] = [x(point.intensity), y(point.height)];
    pen.globalAlpha = point.kernel.isShown ? 0.6 : FADED / 2;
    pen.fillStyle = colour(report.colours.get(point.kernel.kind));
    trace(point, 0);
    pen.fill();
  }
  const chosen = points.find((point) => point.kernel === state.selected);
  if (!chosen) return;
  Object.assign(pen, { globalAlpha: 1, lineWidth: 2, strokeStyle: colour("--ink") });
  trace(chosen, 2);
  pen.stroke();
}

function showRoofline() {
  const { peak_flops: peakFlops, peak_bytes: peakBytes } = report.timing;
  const kernels = report.kernels.filter((kernel) => kernel.flops > 0 && kernel.time !== 0);
  byId("roofline-note").textContent = rooflineNote(kernels);
  byId("roofline").hidden = !kernels.length;
  if (!kernels.length) return;

  const ridge = isTimed() ? peakFlops / peakBytes : 1; // the intensity at which the two peaks meet
  const points = rooflinePoints(kernels, ridge);
  const speed = (value) => (isTimed() ? rate(value, "FLOP") : amount(value, "FLOP"));
  const perByte = `FLOP per byte${isPredicted() ? " exchanged" : ""}`;

  plot(byId("roofline"), (pen, width, height, colour) => {
    const [left, top, bottom] = [58, 16, height - 32];
    const x = logScale([ridge, ...points.map((point) => point.intensity)], left, width - 16);
    const y = logScale([...points.map((point) => point.height), ...(isTimed() ? [peakFlops] : [])], bottom, top);
    for (const value of x.decades) {
      line(pen, colour("--wash"), [x(value), top], [x(value), bottom]);
      label(pen, colour("--soft"), "center", short(value), x(value), bottom + 10);
    }
    for (const value of y.decades) {
      line(pen, colour("--wash"), [left, y(value)], [width, y(value)]);
      label(pen, colour("--soft"), "right", amount(value, ""), left - 6, y(value));
    }
    line(pen, colour("--line"), [left, top], [left, bottom], [width, bottom]);
    label(pen, colour("--soft"), "center", perByte, (left + width) / 2, height - 7);
    pen.save();
    pen.rotate(-Math.PI / 2);
    label(pen, colour("--soft"), "center", isTimed() ? `FLOP per ${timeUnit()}` : "FLOP", -(top + bottom) / 2, 7);
    pen.restore();
    if (isTimed()) drawRoof(pen, colour, x, y);
    drawPoints(pen, colour, points, x, y);
  });

  explore(byId("roofline"), (x, y) => {
    const distance = (point) => Math.hypot(point.x - x, point.y - y);
    const near = points.filter((point) => point.kernel.isShown && distance(point) <= point.radius + 4);
    const [point] = near.sort((a, b) => distance(a) - distance(b));
    if (!point) return null;
    const { kernel } = point;
    const place = kernel.bytes ? `at ${short(point.intensity)} ${perByte}` : "with no bytes moved";
    return { kernel, lines: [`${speed(point.height)} ${place}`, isTimed() && duration(kernel.time)] };
  });
}
