// The page: an overview of the runs, then one section for each kind of record.

const RUN_COLOURS = ["#2f6fe4", "#e8791a", "#16a085", "#c8459b", "#8a63e0", "#a39510", "#d9453d", "#2aa5cf"];
const HELD_OUT = {
  "val/acc": "Held-out accuracy",
  "val/score": "Held-out score",
  "val/step_accuracy": "Held-out step accuracy",
  "val/first_error_accuracy": "Held-out first-error accuracy",
  "val/f1": "Held-out first-error F1",
};

function heldOut(run, metric) {
  if (!run.held_out[metric]) return null;
  const [[firstStep, first], [lastStep, last]] = run.held_out[metric];
  const show = metric === "val/score" ? number : percent;
  if (firstStep === lastStep) return { value: show(last), detail: `at step ${number(lastStep)}` };
  const gain = metric === "val/score" ? number(last - first) : `${(100 * (last - first)).toFixed(1)} points`;
  const change = el(last >= first ? "span.good" : "span.bad", `${last >= first ? "+" : ""}${gain}`);
  const [peakStep, top] = run.peaks[metric];
  const peak = top > last && peakStep !== firstStep && el("div.note.peak", `peak ${show(top)} at step ${number(peakStep)}`);
  return { value: `${show(first)} → ${show(last)}`, peak, detail: [change, `, step ${number(firstStep)} to ${number(lastStep)}`, peak] };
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

function comparisonOverview(runs, redraw) {
  const metrics = Object.keys(HELD_OUT).filter((metric) => runs.some((run) => run.held_out[metric]));
  const boxes = runs.map(() => Object.assign(el("input"), { type: "checkbox", checked: true }));
  const show = (wanted) => {
    runs.forEach((run, index) => (run.hidden = !(boxes[index].checked = wanted(run, index))));
    redraw();
  };
  const rows = runs.map((run, index) => {
    boxes[index].addEventListener("change", () => show((_, at) => boxes[at].checked));
    return [
      el("label", boxes[index], " ", swatch(run.colour), el("b", run.name)), button("only", () => show((other) => other === run)),
      method(run), number(run.step), run.duration,
      ...metrics.map((metric) => heldOut(run, metric)).map((result) => (result ? [result.value, result.peak ?? false] : "")),
      el("span.muted.status", run.status),
    ];
  });
  const all = button("all", () => show(() => true));
  const headings = ["Run", all, "Method", "Steps", "Time", ...metrics.map((metric) => HELD_OUT[metric]), "Status"];
  const evaluated = runs.filter((run) => Object.keys(run.held_out).length);
  const apart = evaluated.some((run) => evaluated.some((other) => !sameValidation(run, other)));
  return [
    el("h1", `${runs.length} runs`),
    apart && el("div.warning.verdict", "These runs were evaluated on different validation sets, so their held-out figures cannot be compared."),
    table(headings, rows),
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
    link?.addEventListener("click", () => view.showSamples({ run, step: sample.step, group: 0 }));
    return el("div.warning-row", el("div.warning", runPrefix(run), el("b", `Step ${number(warning.step)}. `), warning.message), link ?? null);
  }));
  return lines.length ? [el("div.warnings", lines), notes(runs, "warnings")] : [];
}

function configSection(allRuns) {
  const runs = allRuns.filter((run) => run.config);
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))]
    .filter((key) => key !== "run.dir" && runs.some((run) => run.settings[key] !== runs[0].settings[key]));
  const rows = keys.map((key) => [el("code", key), ...runs.map((run) => run.settings[key] ?? "")]);
  return [
    ...runs.flatMap((run) => run.changes.map((change) =>
      el("p.changed", runPrefix(run), el("b", `Changed after step ${number(change.step)}: `), change.message))),
    keys.length > 0 && table(["Keys that differ", ...runs.map((run) => [swatch(run.colour), run.name])], rows),
    ...runs.map((run) => el("details.card", el("summary", runPrefix(run), "config.yaml"), el("pre", run.config))),
  ].filter(Boolean);
}

function showReport(runs) {
  for (const run of runs) run.alone = runs.length === 1;
  document.title = printable(`${runs.map((run) => run.name).join(", ")} · prime-megatron`);
  findFamilies(runs);
  // Each family takes the next colour, so that a page of seeds has as few as it can.
  const firsts = runs.filter((run) => run.family[0] === run);
  [...firsts, ...runs.filter((run) => !firsts.includes(run))].forEach((run, index) => {
    run.colour = RUN_COLOURS[index] ?? `hsl(${(index * 137.5) % 360} 55% 48%)`;
  });
  const view = { smoothing: runs.some((run) => run.step > 60) ? 0.7 : 0, credit: null, byResponses: false, eachSeed: false };
  // A run that collapsed opens where that began.
  const [collapsed, warning] = runs.map((run) => [run, run.warnings.find((each) => "since" in each)]).find(([, found]) => found) ?? [];
  view.sample = { run: collapsed, step: (warning && samplesOf(collapsed, warning)?.step) ?? Infinity, group: 0 };
  const builders = {
    warnings: ["Warnings", warningsSection],
    curves: ["Curves", curvesSection],
    time: ["Time by phase", timeSection],
    samples: ["Samples", samplesSection],
    config: ["Config", configSection],
  };
  const body = el("div"), links = el("span.row");

  function draw() {
    const shown = runs.filter((run) => !run.hidden);
    view.byResponses &&= shown.every((run) => run.curves["rollout/total_responses"]);
    const sections = Object.entries(builders)
      .map(([id, [title, build]]) => ({ id, title, content: shown.length ? build(shown, view) : [] }))
      .filter(({ content }) => content.length);
    links.replaceChildren(...sections.map(({ id, title }) => Object.assign(el("a", title), { href: `#${id}` })));
    body.replaceChildren(...sections.map(({ id, title, content }) => Object.assign(el("section", el("h2", title), content), { id })));
  }
  document.querySelector("nav").append(links);
  document.querySelector("main").append(el("header", runs.length > 1 ? comparisonOverview(runs, draw) : singleOverview(runs[0])), body);
  draw();
}

showReport(JSON.parse(document.getElementById("data").textContent));
