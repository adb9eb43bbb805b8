// Draws a chart at any size. The page is one file that opens offline, and a chart library would be many times its size.
//
// A chart has: title, metric (its key), xName, yName, share (values are shown in percent), end (of the x axis), doubling
// (the x axis is logarithmic), named(x) for the tooltip, lines, marks [{kind, at}] and baselines [{name, value}].
// A line has: name, colour, x and y; and optionally label (for the legend), low and high with band (what they are),
// smoothing, breaks (places that no stroke crosses), gaps (places of non-finite values), and seeds (the count at each
// point) with seedCount (that of its arm).

const COLOURS = ["#2f6fe4", "#e8791a", "#16a085", "#c8459b", "#8a63e0", "#a39510", "#d9453d", "#2aa5cf"];
const INTERVAL = "95% interval";
const CARD_FRAME = { width: 300, height: 156, left: 46, right: 292, top: 10, bottom: 134 };

function svg(tag, attributes, text) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = printable(text);
  return node;
}

// Round values, `about` of them, that enclose low and high.
function ticks(low, high, about, smallest = 0) {
  if (high - low <= Math.abs(high) * 1e-4 + 1e-300) {
    [low, high] = Math.abs(high) < 1e-290 ? [0, 1] : [Math.min(0, 1.2 * low), Math.max(0, 1.2 * high)];
  }
  const rough = Math.max((high - low) / about, smallest);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const stride = unit * ([1, 2, 5].find((multiple) => multiple * unit >= rough) ?? 10);
  const first = Math.floor(low / stride + 1e-9);
  return Array.from({ length: Math.ceil(high / stride - 1e-9) - first + 1 }, (_, index) => (first + index) * stride);
}

// An exponential average, corrected so that it does not start from zero.
function smooth(values, weight = 0) {
  let total = 0, mass = 0;
  return values.map((value) => (total = total * weight + value) / (mass = mass * weight + 1));
}

// The index of the nearest of some places; the earlier on a tie.
function nearest(places, at) {
  return places.reduce((best, place, index) => (Math.abs(place - at) < Math.abs(places[best] - at) ? index : best), 0);
}

function axisNumber(value) {
  const size = Math.abs(value);
  if (size < 1e3 || size >= 1e9) return number(value, 5);
  return size < 1e6 ? `${number(value / 1e3, 5)}k` : `${number(value / 1e6, 5)}M`;
}

function lacksSeeds(line, index) {
  return line.seeds !== undefined && line.seeds[index] < line.seedCount;
}

// The heights of a line's band as drawn. The t interval of a few seeds can reach far beyond what a share can be.
function bandOf(chart, line) {
  const drawn = (values) => (line.band === INTERVAL ? smooth(values, line.smoothing) : values);
  const within = (value, index) => (chart.share && line.y[index] >= 0 && line.y[index] <= 1 ? Math.max(0, Math.min(value, 1)) : value);
  return line.low ? [drawn(line.low.map(within)), drawn(line.high.map(within))] : [];
}

// Cuts a line into strokes: none crosses a break, and those that lack some of the arm's seeds are dashed.
function strokesOf(line) {
  const period = (index) => (line.breaks ?? []).filter((start) => start <= line.x[index]).length;
  const strokes = [];
  line.x.forEach((_, index) => {
    const joined = index > 0 && period(index) === period(index - 1);
    const dashed = lacksSeeds(line, index) || (joined && lacksSeeds(line, index - 1));
    if (joined && strokes.at(-1).dashed === dashed) strokes.at(-1).indexes.push(index);
    else strokes.push({ dashed, indexes: joined ? [index - 1, index] : [index] });
  });
  return strokes;
}

function drawPlot(chart, frame) {
  const { lines, share, end } = chart;
  const values = [...lines.flatMap((line) => [line.y, ...bandOf(chart, line)].flat()), ...chart.baselines.map(({ value }) => value)];
  const extreme = (choose) => values.reduce((best, value) => choose(best, value));
  const levels = values.length ? ticks(extreme(Math.min), extreme(Math.max), frame.bottom > 300 ? 8 : 5) : [0, 1];
  const scaled = chart.doubling ? Math.log2 : (at) => at;
  const x = (at) => +(frame.left + (scaled(at) / scaled(end)) * (frame.right - frame.left)).toFixed(1);
  const y = (value) =>
    +(frame.bottom - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (frame.bottom - frame.top)).toFixed(1);
  const points = (places, heights) => places.map((at, index) => `${x(at)},${y(heights[index])}`);
  const upright = (kind, at) => svg("line", { class: kind, x1: x(at), x2: x(at), y1: frame.top, y2: frame.bottom });
  const flat = (kind, value) => svg("line", { class: kind, x1: frame.left, x2: frame.right, y1: y(value), y2: y(value) });
  const places = [...new Set(lines.flatMap((line) => line.x))].sort((first, second) => first - second);

  const plot = svg("svg", { class: "plot", viewBox: `0 0 ${frame.width} ${frame.height}`, role: "img", "aria-label": printable(chart.title) });
  for (const level of levels) {
    const label = share ? `${number(100 * level, 5)}%` : axisNumber(level);
    plot.append(flat("grid", level), svg("text", { x: frame.left - 6, y: y(level) + 3.5, "text-anchor": "end" }, label));
  }
  for (const at of chart.doubling ? places : ticks(0, end, frame.width > 600 ? 10 : 5, 1).filter((tick) => tick <= end)) {
    plot.append(svg("text", { x: x(at), y: frame.bottom + 16, "text-anchor": "middle" }, axisNumber(at)));
  }
  plot.append(...chart.marks.map(({ kind, at }) => upright(kind, at)));
  for (const { name, value } of chart.baselines) {
    plot.append(flat("baseline", value), svg("text", { x: frame.right, y: y(value) - 4, "text-anchor": "end" }, `${name} ${percent(value)}`));
  }
  for (const [order, line] of lines.entries()) {
    const stroke = line.colour, [low, high] = bandOf(chart, line);
    if (low && (chart.doubling || line.x.length === 1)) {  // error bars, side by side
      const across = (at) => x(at) + 1.6 * (order - (lines.length - 1) / 2);
      plot.append(...line.x.map((at, index) => svg("line", { class: "bar", x1: across(at), x2: across(at), y1: y(low[index]), y2: y(high[index]), stroke })));
    } else if (low) {
      const outline = [...points(line.x, high), ...points(line.x, low).reverse()];
      plot.append(svg("polygon", { class: "band", points: outline.join(" "), fill: stroke, stroke }));
    } else if (line.smoothing) {
      plot.append(svg("polyline", { class: "raw", points: points(line.x, line.y).join(" "), stroke }));
    }
  }
  for (const line of lines) {  // above all the bands
    const stroke = line.colour, smoothed = points(line.x, smooth(line.y, line.smoothing));
    for (const { dashed, indexes } of strokesOf(line)) {
      plot.append(svg("polyline", { class: dashed ? "curve partial" : "curve", points: indexes.map((index) => smoothed[index]).join(" "), stroke }));
    }
    if (line.x.length <= 15) {
      plot.append(...line.x.map((at, index) => svg("circle", { cx: x(at), cy: y(line.y[index]), r: 2.4, fill: stroke })));
    }
    plot.append(...(line.gaps ?? []).map((at) => svg("path", { class: "gap", d: `M${x(at)} ${frame.top}l-4 -7h8z` })));
  }

  const cursor = upright("cursor", end);
  inspectable(plot, {
    size: () => places.length,
    box: () => cursor.getBoundingClientRect(),
    leave: () => cursor.remove(),
    locate(event) {
      const across = new DOMPoint(event.clientX, event.clientY).matrixTransform(plot.getScreenCTM().inverse()).x;
      return places.length ? nearest(places.map(x), across) : null;
    },
    describe(place) {
      for (const side of ["x1", "x2"]) cursor.setAttribute(side, x(places[place]));
      plot.append(cursor);
      return valuesAt(chart, places[place]);
    },
  });
  return plot;
}

// The tooltip's lines: each line's point that is nearest to a place.
function valuesAt(chart, at) {
  const format = chart.share ? percent : number;
  const hits = chart.lines.filter((line) => line.x.length).map((line) => [line, nearest(line.x, at)]);
  return [el("span.muted", chart.named(at)), ...hits.map(([line, index]) => [
    runPrefix(line),
    el("b", format(line.y[index])),
    line.low?.[index] < line.high?.[index] && ` (${format(line.low[index])} to ${format(line.high[index])})`,
    line.x[index] !== at && ` at ${chart.named(line.x[index])}`,
    lacksSeeds(line, index) && `, from ${line.seeds[index]} of the seeds`,
  ])];
}

// A small chart among others. `value` stands beside its title, and `remarks` under it.
function chartCard(chart, value = null, remarks = null) {
  const plot = drawPlot(chart, CARD_FRAME);
  const open = button("Enlarge or save", () => enlarge(chart));
  open.ariaLabel = printable(`Enlarge or save ${chart.title}`);
  plot.addEventListener("dblclick", () => enlarge(chart));
  plot.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();  // or the same key would press the dialog's first button
    enlarge(chart);
  });
  return el("figure.card.chart",
    el("figcaption", el("span", chart.title), value !== null && el("span", value)),
    el("div.under", el("span.metric", chart.title !== chart.metric && chart.metric), open),
    plot, remarks);
}
