// The page: an overview of the runs, then one section for each kind of record.

const HELD_OUT = {
  "val/acc": "Held-out accuracy",
  "val/score": "Held-out score",
  "val/step_accuracy": "Held-out step accuracy",
  "val/first_error_accuracy": "Held-out first-error accuracy",
  "val/f1": "Held-out first-error F1",
};

const PRM_METRICS = ["val/step_accuracy", "val/first_error_accuracy", "val/f1"];

// A change is green or red only if it is one in the digits that are shown.
function colouredChange(text, unit = "") {
  return el(+text === 0 ? "span" : text.startsWith("-") ? "span.bad" : "span.good", `${text.startsWith("-") ? "" : "+"}${text}${unit}`);
}

function points(change) {
  return colouredChange((100 * change).toFixed(1), " points");
}

function heldOut(run, metric) {
  if (!run.held_out[metric]) return null;
  const [[firstStep, first], [lastStep, last]] = run.held_out[metric];
  const show = metric === "val/score" ? number : percent;
  // A PRM starts from an untrained head, which is no baseline. Its steps' commoner label is one.
  if (firstStep === lastStep || PRM_METRICS.includes(metric)) {
    const note = metric === "val/step_accuracy" && run.majority !== null
      && el("div.note.majority", points(last - run.majority), ` against the majority label's ${percent(run.majority)}`);
    return { value: show(last), note, detail: [`at step ${number(lastStep)}`, note] };
  }
  const change = metric === "val/score" ? colouredChange(number(last - first)) : points(last - first);
  const [peakStep, top] = run.peaks[metric];
  const peak = top > last && peakStep !== firstStep && el("div.note.peak", `peak ${show(top)} at step ${number(peakStep)}`);
  return { value: `${show(first)} → ${show(last)}`, note: peak, detail: [change, `, step ${number(firstStep)} to ${number(lastStep)}`, peak] };
}

// Whether the last model has collapsed, and where a better one is.
function remarks(run) {
  const lines = [...run.collapsed, ...run.remarks];
  if (!lines.length) return null;
  return el(run.collapsed.length ? "div.warning.verdict" : "p.muted.verdict", runPrefix(run), lines.join(" "));
}

// `sft` and `train-prm` have configs of the same shape, whose algorithm they do not use.
function method(run) {
  if (run.curves["sft/loss"]) return "SFT";
  return run.curves["prm/loss"] ? "PRM training" : (run.settings["algorithm.name"] ?? "").split(":").at(-1).toUpperCase();
}

function singleOverview(run) {
  const figure = (label, value, detail) => el("div.card", el("div.note", label), el("div.figure", value), el("div.note", detail));
  const latest = (metric, label, format) => {
    const curve = run.curves[metric];
    return curve?.count ? figure(label, format(curve.last), `at step ${number(curve.x.at(-1))}`) : null;
  };
  const model = method(run) !== "PRM training" && run.settings["model.path"];
  return [
    el("h1", run.name),
    el("p.muted.status", [method(run), model, run.status].filter(Boolean).join(" · ")),
    el("div.figures",
      Object.entries(HELD_OUT).map(([metric, label]) => {
        const result = heldOut(run, metric);
        return result && figure(label, result.value, result.detail);
      }),
      latest("val/loss", "Held-out loss", number),
      run.curves["reward/acc"]?.x.at(-1) >= (run.curves["reward/score"]?.x.at(-1) ?? 0)
        ? latest("reward/acc", "Training accuracy", percent)
        : latest("reward/score", "Training score", number),
      latest("rollout/response_length", "Response length", (tokens) => `${number(tokens)} tokens`),
      figure("Steps", number(run.step), `in ${run.duration}`)),
    remarks(run),
  ];
}

// The table of arms covers all runs, whichever of them the charts show.
function armsTable({ title, table: [headings, ...rows], differences, notes }) {
  const colour = (arm) => DATA.runs.find((run) => run.arm === arm).colour;
  return el("div.arms",
    el("p.muted", title),
    table(headings, rows.map(([arm, ...cells]) => [[swatch(colour(arm)), el("b", arm)], ...cells])),
    differences.map((line) => el("p.difference", line)),
    notes.map((line) => el("p.note", line)));
}

function comparisonOverview(runs, view, redraw) {
  const metrics = Object.keys(HELD_OUT).filter((metric) => runs.some((run) => run.held_out[metric]));
  const boxes = runs.map((run) => control("input", { type: "checkbox", checked: !view.hidden.includes(run.name) }));
  const show = (wanted) => {
    runs.forEach((run, index) => (boxes[index].checked = wanted(run, index)));
    changeView(view, { hidden: runs.filter((_, index) => !boxes[index].checked).map((run) => run.name) });
    redraw();
  };
  const rows = runs.map((run, index) => {
    boxes[index].addEventListener("change", () => show((_, at) => boxes[at].checked));
    return [
      el("label", boxes[index], " ", swatch(run.colour), el("b", run.name)), button("only", () => show((other) => other === run)),
      method(run) || "–", number(run.step), run.duration,
      ...metrics.map((metric) => heldOut(run, metric)).map((result) => (result ? [result.value, result.note] : "–")),
      el("span.muted.status", run.status),
    ];
  });
  const all = button("all", () => show(() => true));
  const headings = ["Run", all, "Method", "Steps", "Time", ...metrics.map((metric) => HELD_OUT[metric]), "Status"];
  const armCount = new Set(runs.map((run) => run.arm)).size;
  return [
    el("h1", `${runs.length} runs`, armCount < runs.length && ` in ${count(armCount, "arm")}`),
    DATA.validations_differ
      && el("div.warning.verdict", "These runs were evaluated on different validation sets, so their held-out figures cannot be compared."),
    DATA.comparisons.map(armsTable),
    el("div.runs", table(headings, rows)),
    runs.filter((run) => run.collapsed.length).map(remarks),
  ];
}

// The first saved samples from the step at which a warning's cause began.
function samplesOf(run, warning) {
  return run.samples.find((sample) => sample.step >= (warning.since ?? warning.step)) ?? run.samples.at(-1);
}

function warningsSection(runs, view) {
  const lines = runs.flatMap((run) => run.warnings.map((warning) => {
    const sample = samplesOf(run, warning);
    const link = sample && Object.assign(el("a", `Samples of step ${number(sample.step)}`), { href: "#samples" });
    link?.addEventListener("click", () => {
      changeView(view, { sample: { run: run.name, step: sample.step, group: 0 } });
      document.querySelector("#samples > div").dispatchEvent(new Event("redraw"));
    });
    return el("div.warning-row", el("div.warning", runPrefix(run), el("b", `Step ${number(warning.step)}. `), warning.message), link ?? null);
  }));
  return lines.length ? [el("div.warnings", lines), notes(runs, "warnings")] : [];
}

// A column for each arm. A key that a config lacks says so, and folders.py quotes text that white space could hide in.
function differingKeys(allRuns) {
  const runs = allRuns.filter((run) => Object.keys(run.settings).length);
  const value = (run, key) => (Object.hasOwn(run.settings, key) ? run.settings[key] : undefined);
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))]
    .filter((key) => key !== "run.dir" && runs.some((run) => value(run, key) !== value(runs[0], key)));
  const arms = seriesOf(runs, { eachSeed: false });
  const cell = (members, key) => [...new Set(members.map((run) => value(run, key)))]
    .map((text, index) => [index > 0 && ", ", text ?? el("i.muted", "not set")]);
  const rows = keys.map((key) => [el("code", key), ...arms.map(({ members }) => cell(members, key))]);
  const unread = allRuns.filter((run) => !runs.includes(run)).map((run) => run.name);
  return [
    keys.length > 0 && table(["Keys that differ", ...arms.map((arm) => [swatch(arm.colour), arm.name])], rows),
    allRuns.length > 1 && unread.length > 0 && el("p.note", `Not compared, since the config is too large or cannot be read: ${unread.join(", ")}.`),
  ];
}

function configSection(allRuns) {
  const runs = allRuns.filter((run) => run.config);
  return [
    ...runs.flatMap((run) => run.changes.map((change) =>
      el("p.changed", runPrefix(run), el("b", `Changed after step ${number(change.step)}: `), change.message))),
    ...differingKeys(runs),
    ...runs.map((run) => el("details.card", el("summary", runPrefix(run), "config.yaml"), el("pre", run.config))),
  ].filter(Boolean);
}

// The reader's choices: those from before Back or a reload, or else the defaults.
function firstView(runs) {
  // A run that collapsed opens where that began.
  const [collapsed, warning] = runs.map((run) => [run, run.warnings.find((each) => "since" in each)]).find(([, found]) => found) ?? [];
  const sample = { run: collapsed?.name, step: (warning && samplesOf(collapsed, warning)?.step) ?? Infinity, group: 0 };
  const smoothing = runs.some((run) => run.step > 60) ? 0.7 : 0;
  return { smoothing, credit: null, axis: DATA.axis, eachSeed: false, hidden: [], sample, ...history.state };
}

function showReport(runs) {
  const arms = Map.groupBy(runs, (run) => run.arm);
  for (const run of runs) Object.assign(run, { alone: runs.length === 1, seeds: arms.get(run.arm) });
  document.title = printable(`${[...arms.keys()].join(", ")} · prime-megatron`);
  // Each arm takes the next colour, so that a page of seeds has as few as it can.
  const firsts = [...arms.values()].map(([first]) => first);
  [...firsts, ...runs.filter((run) => !firsts.includes(run))].forEach((run, index) => {
    run.colour = COLOURS[index] ?? `hsl(${(index * 137.5) % 360} 55% 48%)`;
  });
  const view = firstView(runs);
  // A link within the page makes another entry in the history, which needs the choices too.
  addEventListener("popstate", () => changeView(view));
  const builders = {
    warnings: ["Warnings", warningsSection],
    curves: ["Curves", curvesSection],
    time: ["Time by phase", timeSection],
    samples: ["Samples", samplesSection],
    config: ["Config", configSection],
  };
  const body = el("div"), links = el("span.row");

  function draw() {
    const shown = runs.filter((run) => run.alone || !view.hidden.includes(run.name));
    const sections = Object.entries(builders)
      .map(([id, [title, build]]) => ({ id, title, content: shown.length ? build(shown, view) : [] }))
      .filter(({ content }) => content.length);
    links.replaceChildren(...sections.map(({ id, title }) => Object.assign(el("a", title), { href: `#${id}` })));
    body.replaceChildren(...sections.map(({ id, title, content }) => Object.assign(el("section", el("h2", title), content), { id })));
  }
  const bar = document.querySelector("nav");
  bar.append(links);
  document.querySelector("main").append(el("header", runs.length > 1 ? comparisonOverview(runs, view, draw) : singleOverview(runs[0])), body);
  draw();
  // The bar takes more rows in a narrow window. Whatever a link or the keyboard scrolls to must stop below it.
  const clearBar = () => styled(document.documentElement, { scrollPaddingTop: `${bar.offsetHeight + 10}px` });
  new ResizeObserver(clearBar).observe(bar);
  clearBar();
}

showReport(DATA.runs);
