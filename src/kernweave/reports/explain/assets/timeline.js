// The plots of the arena and of the workers' loads. They share a horizontal axis that can be zoomed.

const GUTTER = 64; // pixels on the left, for the labels
const AXIS_HEIGHT = 18;
const LEAST_DRAG = 5; // pixels; a shorter drag is a click

const kernelOf = (phase) => report.kernels[report.phases[phase].kernel];
const phaseNoun = () => (isMesh() ? "phase" : "step");

// Maps positions along the phases to pixels. `low` and `high` are the positions in view.
class PhaseAxis {
  // Gives each phase the same width, or one in proportion to its time.
  layOut(byTime) {
    this.byTime = byTime;
    this.edges = [0];
    this.stages = [];
    report.phases.forEach(({ stages }, phase) => {
      let end = this.edges[phase];
      for (const stage of stages) {
        const start = end;
        end += byTime ? stage.time : 1 / stages.length;
        this.stages.push({ ...stage, phase, start, end });
      }
      this.edges.push(byTime ? end : phase + 1);
    });
    this.showAll();
  }

  showAll() {
    [this.low, this.high, this.isZoomed] = [0, this.edges.at(-1) || 1, false];
  }

  x(position) {
    return GUTTER + ((position - this.low) / (this.high - this.low)) * (this.width - GUTTER);
  }

  at(x) {
    return this.low + ((x - GUTTER) / (this.width - GUTTER)) * (this.high - this.low);
  }

  // Returns the left edge and the width between two positions, in pixels, or null if out of view.
  span(start, end) {
    if (end < this.low || start > this.high) return null;
    const [left, right] = [Math.max(this.x(start), GUTTER), Math.min(this.x(end), this.width)];
    return [left, right - left > 4 ? right - left - 1 : Math.max(right - left, 0.5)];
  }

  selectedRange() {
    const isSelected = (phase) => phase.kernel === state.selected?.number;
    const [first, last] = [report.phases.findIndex(isSelected), report.phases.findLastIndex(isSelected)];
    return first < 0 ? null : [this.edges[first], this.edges[last + 1]];
  }

  // Keeps the zoom, and moves to the selected kernel if that is out of view.
  follow() {
    const range = this.selectedRange();
    if (!range || this.span(...range)) return;
    const length = this.high - this.low;
    this.low = Math.min(Math.max((range[0] + range[1] - length) / 2, 0), this.edges.at(-1) - length);
    this.high = this.low + length;
  }

  drawTicks(pen, colour, top) {
    const all = ticks(this.low, this.high, Math.max(2, this.width / 110));
    const isCount = !this.byTime || isPredicted();
    const name = this.byTime ? (isPredicted() ? "predicted cycles" : "time") : phaseNoun();
    label(pen, colour("--soft"), "left", name, 0, top + 11);
    for (const tick of isCount ? all.filter(Number.isInteger) : all) {
      const [x, text] = [this.x(tick), isCount || !tick ? whole(tick) : seconds(tick)];
      line(pen, colour("--line"), [x, top], [x, top + 4]);
      if (x - pen.measureText(text).width / 2 < pen.measureText(name).width + 6) continue;
      label(pen, colour("--soft"), x > this.width - 30 ? "right" : "center", text, x, top + 11);
    }
  }

  // Outlines the selected kernel, and shades the range that is being dragged over.
  drawMarks(pen, colour, height) {
    const range = this.selectedRange();
    const chosen = range && this.span(...range);
    Object.assign(pen, { globalAlpha: 1, lineWidth: 1, strokeStyle: colour("--ink") });
    if (chosen) pen.strokeRect(chosen[0] - 0.5, 0.5, chosen[1] + 1, height - 1);
    if (!this.drag) return;
    Object.assign(pen, { globalAlpha: 0.2, fillStyle: colour("--accent") });
    pen.fillRect(this.drag[0], 0, this.drag[1] - this.drag[0], height);
  }
}

function showArena(axis) {
  const { blocks, arena_bytes: size, lower_bound_bytes: bound } = report.memory;
  const where = isMesh() ? " on every tile" : "";
  byId("arena-note").textContent = blocks.length
    ? `${counted(blocks.length, "block")} in ${bytes(size)}${where}; at most ${bytes(bound)} are live at once`
    : "no tensor needs a place in it";
  const canvas = byId("arena");
  canvas.hidden = !blocks.length;
  const floor = () => canvas.clientHeight - AXIS_HEIGHT;
  const y = (offset) => floor() - (offset / (size || 1)) * (floor() - 6);
  const spanOf = (block) => axis.span(axis.edges[block.first], axis.edges[block.last + 1]);

  explore(canvas, (x, height) => {
    const block = blocks.find((block) => {
      const span = spanOf(block);
      const isLevel = height <= y(block.offset) + 0.5 && height >= y(block.offset + block.bytes) - 0.5;
      return span && isLevel && x >= span[0] - 0.5 && x <= span[0] + span[1] + 1;
    });
    if (!block) return null;
    const life = `live in ${phaseNoun()}s ${block.first} to ${block.last}`;
    const place = `${bytes(block.bytes)} at offset ${whole(block.offset)}, ${life}`;
    return { kernel: kernelOf(block.first), lines: [block.name, place] };
  });

  return plot(canvas, (pen, width, height, colour) => {
    axis.width = width;
    for (const offset of ticks(0, size || 1, 4)) {
      line(pen, colour("--wash"), [GUTTER, y(offset)], [width, y(offset)]);
      label(pen, colour("--soft"), "right", bytes(offset), GUTTER - 6, y(offset));
    }
    axis.drawTicks(pen, colour, floor());
    for (const block of blocks) {
      const [span, kernel] = [spanOf(block), kernelOf(block.first)];
      if (!span) continue;
      const blockHeight = y(block.offset) - y(block.offset + block.bytes);
      pen.globalAlpha = kernel === state.selected ? 1 : kernel.isShown ? 0.62 : FADED;
      pen.fillStyle = colour(report.colours.get(kernel.kind));
      pen.fillRect(span[0], y(block.offset) - blockHeight, span[1], blockHeight > 4 ? blockHeight - 1 : Math.max(blockHeight, 0.75));
    }
    axis.drawMarks(pen, colour, floor());
  });
}

// Turns a stage's loads into `count` horizontal bands, each shaded by the mean load of its workers.
// If there are many bands, neighbours of equal shade are joined.
function bandsOf(stage, count) {
  const loads = report.loads[stage.loads];
  const bands = [];
  for (let band = 0; band < count; band++) {
    const inBand = loads.slice(...[band, band + 1].map((edge) => Math.floor((edge * loads.length) / count)));
    const mean = sum(inBand, (load) => load) / inBand.length;
    const shade = Math.min(Math.ceil((32 * mean) / (stage.full_load || 1)) / 32, 1);
    if (count > 16 && bands.at(-1)?.shade === shade) bands.at(-1).count++;
    else bands.push({ first: band, count: 1, shade });
  }
  return bands;
}

function describeLoad(stage, worker) {
  const loads = report.loads[stage.loads];
  const [load, active] = [loads[worker], loads.filter(Boolean).length];
  const activity = stage.kind === "exchange" ? `${bytes(load)} in or out` : `busy for ${percent(load / (stage.full_load || 1))} of it`;
  return [
    `${phaseNoun()} ${stage.phase}, ${stage.label}: ${duration(stage.time)}`,
    `${report.worker} ${worker}: ${activity}`,
    `${whole(active)} of ${counted(report.workers, report.worker)} take part`,
  ];
}

function showPhases(axis) {
  const { worker, workers } = report;
  const canvas = byId("phases");
  byId("phases-title").textContent = isMesh() ? "Phases by tile" : `Steps by ${worker}`;
  byId("phases-note").textContent = {
    measured: "each kernel's median run; paler is idler",
    predicted: "predicted; grey is an exchange, and paler is idler",
    none: "not measured, so there is nothing to draw",
  }[report.timing.basis];
  canvas.hidden = !isTimed();
  const plotHeight = Math.min(workers * 20, 184);
  canvas.style.height = `${plotHeight + AXIS_HEIGHT}px`;
  const [bandCount, knownBands] = [Math.min(workers, plotHeight), new Map()];

  explore(canvas, (x, y) => {
    const position = axis.at(x);
    const stage = x >= GUTTER && y >= 0 && y < plotHeight && axis.stages.find((stage) => position < stage.end);
    return stage && { kernel: kernelOf(stage.phase), lines: describeLoad(stage, Math.floor((y / plotHeight) * workers)) };
  });

  return plot(canvas, (pen, width, height, colour) => {
    axis.width = width;
    for (const tick of ticks(0, workers, workers <= 9 ? workers : 4)) {
      const y = Math.max(((tick + 0.5) / workers) * plotHeight, 6);
      if (tick < workers) label(pen, colour("--soft"), "right", `${worker} ${tick}`, GUTTER - 6, y);
    }
    axis.drawTicks(pen, colour, plotHeight);
    const [bandHeight, gap] = [plotHeight / bandCount, bandCount > 16 ? 0 : 1];
    for (const stage of axis.stages) {
      const [span, kernel] = [axis.span(stage.start, stage.end), kernelOf(stage.phase)];
      if (!span) continue;
      const key = `${stage.loads} ${stage.full_load}`;
      if (!knownBands.has(key)) knownBands.set(key, bandsOf(stage, bandCount));
      pen.fillStyle = colour(stage.kind === "exchange" ? "--exchange" : report.colours.get(kernel.kind));
      for (const { first, count, shade } of knownBands.get(key)) {
        pen.globalAlpha = shade * (kernel.isShown ? 0.9 : FADED);
        pen.fillRect(span[0], first * bandHeight, span[1], count * bandHeight - gap);
      }
    }
    axis.drawMarks(pen, colour, plotHeight);
  });
}

function zoomByDragging(canvas, axis, redraw) {
  let [start, hasDragged] = [null, false];
  const place = (event) => Math.min(Math.max(event.offsetX, GUTTER), axis.width);
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    [start, hasDragged] = [place(event), false];
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (start === null) return;
    const isFar = Math.abs(place(event) - start) >= LEAST_DRAG;
    axis.drag = isFar && [start, place(event)].sort((a, b) => a - b);
    redraw();
  });
  canvas.addEventListener("pointerup", () => {
    hasDragged = Boolean(axis.drag);
    const [low, high] = hasDragged ? axis.drag.map((x) => axis.at(x)) : [0, 0];
    // Any closer, and the ticks would be lost in rounding.
    if (high - low > axis.edges.at(-1) * 1e-7) Object.assign(axis, { low, high, isZoomed: true });
  });
  canvas.addEventListener("lostpointercapture", () => {
    start = axis.drag = null;
    redraw();
  });
  // The click that ends a drag selects nothing.
  canvas.addEventListener("click", (event) => hasDragged && event.stopImmediatePropagation(), true);
}

function showTimeline() {
  const [axis, byTime] = [new PhaseAxis(), byId("by-time")];
  byTime.checked = isTimed();
  byId("by-time-label").hidden = !isTimed();
  axis.layOut(byTime.checked);
  on(["selection"], () => axis.follow());
  const plots = [showArena(axis), showPhases(axis)];
  const redraw = () => {
    [byId("unzoom").hidden, byId("zoom-hint").hidden] = [!axis.isZoomed, axis.isZoomed];
    for (const draw of plots) draw();
  };
  for (const id of ["arena", "phases"]) zoomByDragging(byId(id), axis, redraw);
  byTime.onchange = byId("unzoom").onclick = () => {
    axis.layOut(byTime.checked);
    redraw();
  };
}
