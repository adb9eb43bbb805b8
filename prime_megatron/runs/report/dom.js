"use strict";
// Building blocks. Every string reaches the page through `el`, as a text node: nothing is parsed as markup.

const DATA = JSON.parse(document.getElementById("data").textContent);

// Controls, direction overrides, invisible format characters and lone surrogates. Joiners belong to real scripts.
const UNPRINTABLE = /(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\u2028\u2029\ufffe\uffff]/gu;

function printable(text) {
  return text.replace(UNPRINTABLE, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);
}

// el("p.note", "text", child, [more]); null and false are skipped.
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== false) node.append(child instanceof Node ? child : printable(String(child)));
  }
  return node;
}

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

function swatch(colour) {
  return styled(el("span.swatch"), { background: colour });
}

function table(headings, rows) {
  const row = (tag, cells) => el("tr", cells.map((cell) => el(tag, cell)));
  return el("div.card.scroll", el("table", row("th", headings), rows.map((cells) => row("td", cells))));
}

// After Back a browser would put its own values into the controls, and tell no script. `changeView` keeps them instead.
function control(tag, properties, ...children) {
  const node = Object.assign(el(tag, children), properties);
  node.setAttribute("autocomplete", "off");
  return node;
}

// Notes the reader's choices in the history's entry, from which the page is built again after Back or a reload.
function changeView(view, wanted = {}) {
  history.replaceState(Object.assign(view, wanted), "");
  hideTooltip();
}

function select(label, options, selected, onChange) {
  const input = control("select", { name: label }, options.map((option) => el("option", option)));
  input.selectedIndex = selected;
  input.addEventListener("change", () => onChange(input.selectedIndex));
  return el("label", `${label} `, input);
}

// Which run a line is about, where the page has several.
function runPrefix(run) {
  return run.alone ? null : [swatch(run.colour), `${run.label ?? run.name}: `];
}

function notes(runs, kind) {
  const byNote = new Map();
  for (const run of runs) for (const note of run.notes[kind]) byNote.set(note, [...(byNote.get(note) ?? []), run]);
  return [...byNote].map(([note, about]) =>
    el("p.note", about.length < runs.length && `${about.map((run) => run.name).join(", ")}: `, note));
}

function number(value, digits = 3) {
  if (value === null || value === undefined) return "not finite";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return Number(value.toPrecision(digits)).toExponential();
  if (size >= 10 ** digits) return Math.round(value).toLocaleString("en-US");
  return String(Number(value.toPrecision(digits)));
}

function signed(value) {
  return (value > 0 ? "+" : "") + number(value);
}

function percent(value) {
  return `${(100 * value).toFixed(1)}%`;
}

function count(amount, noun) {
  return `${amount.toLocaleString("en-US")} ${noun}${amount === 1 ? "" : "s"}`;
}

// What the tooltip is about: a node, its place in the window at that time, and how to clear its marks.
let inspected = null;

function hideTooltip() {
  inspected?.leave();
  inspected = null;
  document.getElementById("tooltip").hidden = true;
}

// The scroll that brought the node into view may be reported after the tooltip was shown, and must not hide it.
function hideTooltipIfMoved() {
  const box = inspected?.node.getBoundingClientRect();
  if (box && (box.x !== inspected.box.x || box.y !== inspected.box.y)) hideTooltip();
}
addEventListener("scroll", hideTooltipIfMoved, true);
addEventListener("resize", hideTooltip);
addEventListener("pagehide", hideTooltip);

// Shows the tooltip's lines about a node beside a point of the window.
function showTooltip(node, leave, lines, x, y) {
  const tooltip = document.getElementById("tooltip"), layer = node.closest("dialog") ?? document.body;
  if (inspected && inspected.node !== node) inspected.leave();
  inspected = { node, leave, box: node.getBoundingClientRect() };
  if (tooltip.parentNode !== layer) layer.append(tooltip);
  tooltip.hidden = false;
  tooltip.replaceChildren(...lines.filter(Boolean).map((line) => el("div", line)));
  const place = (at, size, room) => `${Math.max(4, at + 14 + size < room ? at + 14 : at - 14 - size)}px`;
  styled(tooltip, { left: 0, top: 0 });
  styled(tooltip, {
    left: place(x, tooltip.offsetWidth, document.documentElement.clientWidth),
    top: place(y, tooltip.offsetHeight, innerHeight),
  });
}

// Lets a mouse, a tap or the arrow keys pick one of a node's `size()` items, and shows what `describe(index)` says of it.
// `locate(event)` gives the index under a pointer, `box(index)` the item's place, and `leave()` clears any marks.
function inspectable(node, { size, locate, describe, box, leave = () => {} }) {
  let current = null;
  const hide = () => inspected?.node === node && hideTooltip();
  const point = (event) => {
    const index = locate(event) ?? null;
    if (index === null) return hide();
    showTooltip(node, leave, describe((current = index)), event.clientX, event.clientY);
  };
  node.tabIndex = 0;
  node.addEventListener("pointermove", point);
  node.addEventListener("click", point);
  node.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && hide());
  node.addEventListener("blur", hide);
  node.addEventListener("keydown", (event) => {
    if (event.key === "Escape") hide();
    const last = size() - 1;
    const next = { ArrowRight: (current ?? -1) + 1, ArrowLeft: (current ?? last + 1) - 1, Home: 0, End: last }[event.key];
    if (next === undefined || last < 0 || event.target !== node) return;
    event.preventDefault();
    const lines = describe((current = Math.max(0, Math.min(next, last))));
    const { right, bottom } = box(current);
    showTooltip(node, leave, lines, right, bottom);
  });
}

function button(label, onClick) {
  const node = el("button", label);
  node.addEventListener("click", onClick);
  return node;
}
