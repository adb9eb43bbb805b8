// A chart that stands on its own, with its legend and axis names: enlarged in a dialog, or saved as a picture or as numbers.

const SAVED_SIZE = { width: 760, height: 440 };
const SAVED_STYLES = ["fill", "fill-opacity", "stroke", "stroke-width", "stroke-opacity", "stroke-dasharray", "stroke-linejoin", "opacity", "font-size", "font-weight"];
const MARK_MEANINGS = { alarm: "Upright dashes mark warnings.", change: "Upright dots mark changed settings." };
// What a spreadsheet would run as a formula, or turn into a number or a date. spreadsheet.py has the same rule.
const NOT_TEXT = /^[ "]*([-=+@＝＋－＠]|[.$]?[0-9][-+0-9.,:/%eE ]*$)/;

function explanations(chart) {
  const { lines, marks } = chart;
  const smoothing = lines.find((line) => line.smoothing)?.smoothing;
  return [...new Set([
    ...lines.map((line) => line.low && `${chart.doubling ? "Bars" : "Band"}: ${line.band}.`),
    lines.some((line) => line.x.some((_, index) => lacksSeeds(line, index))) && "A dashed curve lacks some of its seeds.",
    smoothing && `Smoothed with a weight of ${number(smoothing)}.`,
    ...marks.map(({ kind }) => MARK_MEANINGS[kind]),
    lines.some((line) => line.gaps?.length) && "Triangles mark values that are not finite.",
  ])].filter(Boolean);
}

// Draws the chart at a size, with its title above, and with its legend in as many further rows as that needs.
function fullChart(chart, { width, height }) {
  const frame = { width, height, left: 70, right: width - 16, top: 38, bottom: height - 44 };
  const plot = drawPlot(chart, frame);
  const ruler = document.createElement("canvas").getContext("2d");
  const shortened = (text, room, font = "12px") => {
    ruler.font = `${font} ${getComputedStyle(document.body).fontFamily}`;
    const letters = [...printable(text)].slice(-400);
    let shown = letters.join("");
    while (letters.length > 1 && ruler.measureText(shown).width > room) {
      letters.splice(letters.length >> 1, 1);
      shown = letters.toSpliced(letters.length >> 1, 0, "…").join("");
    }
    return [shown, ruler.measureText(shown).width];
  };
  const centred = { class: "name", "text-anchor": "middle" };
  plot.classList.add("full");
  plot.append(
    svg("text", { class: "title", x: 12, y: 20 }, shortened(chart.title, width - 24, "600 14px")[0]),
    svg("text", { ...centred, x: (frame.left + frame.right) / 2, y: height - 8 }, chart.xName),
    svg("text", { ...centred, transform: `translate(16 ${(frame.top + frame.bottom) / 2}) rotate(-90)` }, shortened(chart.yName, height - 50)[0]));

  let [left, baseline] = [12, height + 16];
  const entries = [...chart.lines.map((line) => [line.label ?? line.name, line.colour]), ...explanations(chart).map((text) => [text])];
  entries.forEach(([label, stroke], index) => {
    const indent = stroke ? 24 : 0, [text, length] = shortened(label, width - 24 - indent);
    if (left > 12 && (left + indent + length > width - 12 || index === chart.lines.length)) [left, baseline] = [12, baseline + 19];
    if (stroke) plot.append(svg("line", { class: "key", x1: left, x2: left + 18, y1: baseline - 4, y2: baseline - 4, stroke }));
    plot.append(svg("text", { class: stroke ? "name" : "remark", x: left + indent, y: baseline }, text));
    left += indent + length + (stroke ? 20 : 8);
  });
  plot.setAttribute("viewBox", `0 0 ${width} ${baseline + 10}`);
  return plot;
}

// The file needs no style sheet, and is dark on white whatever the page's colour scheme is.
function asSvg(chart) {
  const plot = fullChart(chart, SAVED_SIZE), { width, height } = plot.viewBox.baseVal;
  const holder = el("div.saving", plot);
  document.body.append(holder);
  for (const node of plot.children) {
    const style = getComputedStyle(node);
    for (const name of SAVED_STYLES) node.setAttribute(name, style.getPropertyValue(name));
  }
  plot.prepend(svg("rect", { width, height, fill: "#fff" }));
  for (const [name, value] of Object.entries({ width, height, "font-family": getComputedStyle(plot).fontFamily })) plot.setAttribute(name, value);
  holder.remove();
  return new Blob([new XMLSerializer().serializeToString(plot)], { type: "image/svg+xml" });
}

async function asPng(chart) {
  const image = Object.assign(new Image(), { src: URL.createObjectURL(asSvg(chart)) });
  await image.decode();
  const canvas = new OffscreenCanvas(3 * image.width, 3 * image.height);
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  URL.revokeObjectURL(image.src);
  return canvas.convertToBlob();
}

function csvCell(value) {
  if (typeof value !== "string") return value === undefined ? "" : Number(value.toPrecision(10));
  const escaped = printable(value).replaceAll("\n", "\\n").replaceAll("\t", "\\t");
  const text = escaped.split(";").map((part) => (NOT_TEXT.test(part) ? `'${part}` : part)).join(";");
  return /[",]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

// The chart's points, without smoothing. Excel reads UTF-8 only after a byte order mark.
function asCsv(chart) {
  const rows = chart.lines.flatMap((line) => line.x.map((at, index) => {
    const band = line.low && line.seeds?.[index] !== 1 ? [line.low[index], line.high[index], line.band] : Array(3).fill(undefined);
    return [line.name, chart.metric, at, line.seeds?.[index], line.y[index], ...band];
  }));
  const headings = ["name", "metric", chart.xName.toLowerCase(), "seeds", "mean", "low", "high", "band"];
  const text = [headings, ...rows].map((row) => `${row.map(csvCell).join()}\r\n`).join("");
  return new Blob([/[^\0-\x7f]/.test(text) ? "\ufeff" : "", text], { type: "text/csv" });
}

async function save(chart, extension, encode) {
  const name = chart.metric.replace(/[^\p{L}\p{N}_]+/gu, "-").slice(0, 60);
  const href = URL.createObjectURL(await encode(chart));
  Object.assign(el("a"), { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function enlarge(chart) {
  const dialog = document.querySelector("dialog"), holder = document.getElementById("enlarged");
  const buttons = Object.entries({ svg: asSvg, png: asPng, csv: asCsv })
    .map(([extension, encode]) => button(`Save ${extension.toUpperCase()}`, () => save(chart, extension, encode)));
  hideTooltip();
  holder.replaceChildren(el("div.row", buttons, el("span.push", button("Close", () => dialog.close()))));
  dialog.onclick = (event) => event.target === dialog && dialog.close();  // on the backdrop
  dialog.onclose = hideTooltip;
  dialog.showModal();
  const width = holder.firstChild.clientWidth;
  const plot = fullChart(chart, { width, height: Math.round(Math.max(240, Math.min(0.75 * width, innerHeight - 220))) });
  holder.append(plot);
  plot.focus({ preventScroll: true });
}
