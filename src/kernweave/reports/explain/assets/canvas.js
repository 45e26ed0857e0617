// Shared by the plots: a canvas that redraws when its size or the theme changes, and the tooltip.

const FADED = 0.12; // the opacity of what the filters leave out

// Calls `draw(pen, width, height, colour)` whenever the picture may have changed.
// Returns a function that redraws at once.
function plot(canvas, draw) {
  const redraw = () => {
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width) return;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const [pen, style, colours] = [canvas.getContext("2d"), getComputedStyle(canvas), new Map()];
    const colour = (name) => {
      if (!colours.has(name)) colours.set(name, style.getPropertyValue(name));
      return colours.get(name);
    };
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${style.fontFamily}`;
    pen.textBaseline = "middle";
    draw(pen, width, height, colour);
  };
  new ResizeObserver(redraw).observe(canvas);
  on(["filter", "selection", "theme"], redraw);
  return redraw;
}

function line(pen, style, ...points) {
  pen.strokeStyle = style;
  pen.beginPath();
  for (const [x, y] of points) pen.lineTo(x, y);
  pen.stroke();
}

function label(pen, style, align, text, x, y) {
  [pen.fillStyle, pen.textAlign] = [style, align];
  pen.fillText(text, x, y);
}

// Returns round numbers between two bounds, spaced so that at most `count` steps span the range.
function ticks(low, high, count) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const found = [];
  for (let n = Math.ceil(low / step); n * step <= high; n++) found.push(Math.max(n * step, 0));
  return found;
}

// Shows a tooltip under the pointer, and selects a kernel on a click.
// `find(x, y)` returns the kernel at a point with some lines about it, or nothing.
function explore(canvas, find) {
  const tip = byId("tip");
  canvas.addEventListener("pointermove", (event) => {
    const found = find(event.offsetX, event.offsetY);
    tip.hidden = !found;
    canvas.style.cursor = found ? "pointer" : "";
    if (!found) return;
    const lines = [element("b", null, titleOf(found.kernel)), `${firstSource(found.kernel)} ${otherSources(found.kernel)}`, ...found.lines];
    fill(tip, lines.map((text) => element("div", null, text)));
    tip.style.left = "0"; // so that its width does not depend on where it last was
    const left = Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20);
    const fitsBelow = event.clientY + tip.offsetHeight + 20 < innerHeight;
    tip.style.left = `${Math.max(left, 0)}px`;
    tip.style.top = `${event.clientY + (fitsBelow ? 16 : -tip.offsetHeight - 10)}px`;
  });
  canvas.addEventListener("pointerleave", () => (tip.hidden = true));
  canvas.addEventListener("click", (event) => select(find(event.offsetX, event.offsetY)?.kernel));
}
