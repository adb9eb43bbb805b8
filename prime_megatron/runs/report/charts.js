// One chart for each metric, with a line for each run or arm; and time by phase.

const PHASES = {
  "time/rollout": ["rollout", "#3b76e0"],
  "time/scoring": ["scoring", "#18a092"],
  "time/reward_update": ["reward-model update", "#9463d6"],
  "time/policy_update": ["policy update", "#e67e22"],
  "time/sync": ["weight sync", "#d6538f"],
  "time/eval": ["evaluation", "#b3a020"],
};
const IS_SHARE = new RegExp(DATA.is_share);
const PLACE_NAMES = {
  steps: (at) => `step ${number(at)}`,
  responses: (at) => count(Math.round(at), "response"),
  tokens: (at) => count(Math.round(at), "token"),
  seconds: (at) => `${number(at)} s`,
};

function metricCard(metric, title, runs, view) {
  const having = runs.filter((run) => Object.hasOwn(run.curves, metric));
  const lines = linesOf(metric, runs, view), share = IS_SHARE.test(metric);
  const end = Math.max(1, ...lines.map((line) => Math.max(...line.x, ...line.gaps)), ...lines.map((line) =>
    Math.min(...line.members.map((run) => along(run, run.step, view)))));
  const marks = Object.entries({ alarm: "warnings", change: "changes" }).flatMap(([kind, records]) => {
    const places = new Set(having.flatMap((run) => run[records].map((record) => along(run, record.step, view))));
    return [...places].filter((at) => at > 0 && at <= end).slice(0, 12).map((at) => ({ kind, at }));
  });
  const majorities = metric === "val/step_accuracy" ? having.map((run) => run.majority).filter(Boolean) : [];
  const baselines = [...new Set(majorities)].map((value) => ({ name: "majority label", value }));
  const chart = { title, metric, xName: DATA.axes[view.axis], yName: title, share, end, named: PLACE_NAMES[view.axis], lines, marks, baselines };

  const gaps = lines.reduce((total, line) => total + line.gapCount, 0);
  const last = runs.length === 1 ? runs[0].curves[metric].last : null;
  return chartCard(chart, last === null ? null : (share ? percent : number)(last),
    gaps > 0 && el("div.note.bad", `▼ not finite at ${count(gaps, "step")}`));
}

function curvesSection(runs, view) {
  const remaining = new Set(runs.flatMap((run) => Object.keys(run.curves)));
  if (remaining.has("val/step_accuracy")) remaining.delete("val/majority_accuracy");
  if (!remaining.size) return [el("p.muted", "No metrics have been logged yet.")];
  const titled = Object.entries(DATA.chart_groups).map(([heading, titles]) => [heading, Object.entries(titles)]);
  // A metric that was asked for and has no title would otherwise be folded away.
  const groups = [...titled, ["Chosen", DATA.metrics.map((metric) => [metric, metric])]]
    .map(([heading, titles]) => [heading, titles.filter(([metric]) => remaining.delete(metric))])
    .filter(([, titles]) => titles.length)
    .sort(([first], [second]) => (second === "Chosen") - (first === "Chosen"));
  const others = [...remaining].sort().map((metric) => [metric, metric]);
  const axes = Object.keys(DATA.axes).filter((axis) => runs.every((run) => run.costs[axis]));
  const lacksAxis = !axes.includes(view.axis) && el("p.note", `Not every run shown counts its ${view.axis}, so the curves are by step.`);
  const drawn = () => ({ ...view, axis: axes.includes(view.axis) ? view.axis : "steps" });

  const grid = (titles) => el("div.charts", titles.map(([metric, title]) => metricCard(metric, title, runs, drawn())));
  const main = el("div"), extra = el("div"), legend = el("span.row.legend-runs");
  const more = el("details", el("summary", `${count(others.length, "more metric")}`), extra);
  const drawExtra = () => extra.replaceChildren(more.open ? grid(others) : "");
  const draw = () => {
    const series = seriesOf(runs, view);
    legend.replaceChildren(...series.filter((each) => !each.alone).map((each) => el("span", swatch(each.colour), each.label ?? each.name)));
    main.replaceChildren(el("div",
      !axes.includes(view.axis) && lacksAxis,
      series.some((each) => each.members.length > 1) && el("p.note", "An arm is drawn as the mean of its seeds, in the band of its 95% t interval."),
      earlyEndNotes(runs, view),
      groups.map(([heading, titles]) => [el("h3", heading), grid(titles)])));
    drawExtra();
  };
  const change = (wanted) => {
    changeView(view, wanted);
    draw();
  };
  more.addEventListener("toggle", drawExtra);
  const slider = control("input", { type: "range", min: 0, max: 0.95, step: 0.05, value: view.smoothing });
  slider.addEventListener("change", () => change({ smoothing: slider.valueAsNumber }));
  draw();
  return [
    el("div.row",
      legend,
      axes.length > 1
        ? select("Axis", axes.map((axis) => DATA.axes[axis].toLowerCase()), axes.indexOf(drawn().axis), (index) => change({ axis: axes[index] }))
        : el("span.note", "By step."),
      runs.some((run) => run.seeds.length > 1)
        && select("Seeds", ["mean and interval", "each run"], +view.eachSeed, (index) => change({ eachSeed: index === 1 })),
      el("span.note", runs.some((run) => run.warnings.length) && `${MARK_MEANINGS.alarm} `,
        runs.some((run) => run.changes.length) && MARK_MEANINGS.change),
      el("label.push", "Smoothing ", slider)),
    notes(runs, "curves"), main, others.length > 0 && el("p", more),
  ];
}

function timeSection(runs) {
  const cards = seriesOf(runs, { eachSeed: false }).map((arm) => {
    const summed = (read) => arm.members.reduce((sum, run) => sum + read(run), 0);
    const total = (metric) => summed((run) => (run.curves[metric]?.mean ?? 0) * (run.curves[metric]?.count ?? 0));
    const parts = Object.entries(PHASES).map(([metric, [name, colour]]) => ({ name, colour, seconds: total(metric) }));
    const sum = () => parts.reduce((seconds, part) => seconds + part.seconds, 0);
    if (!sum()) return null;
    parts.push({ name: "other", colour: "#98a2b3", seconds: total("time/step") + total("time/eval") - sum() });
    const shown = parts.filter((part) => part.seconds > sum() * 1e-4);
    const whole = shown.reduce((seconds, part) => seconds + part.seconds, 0);
    const perStep = (seconds) => `${number(seconds / Math.max(1, summed((run) => run.step)))} s`;
    return el("div.card",
      el("div", runPrefix(arm), el("b", perStep(whole)), " a step on average"),
      el("div.phases", shown.map((part) => styled(el("div"), { flex: part.seconds / whole, background: part.colour }))),
      el("div.row", shown.map((part) => el("span",
        swatch(part.colour), `${part.name} `, el("span.muted", `${perStep(part.seconds)}, ${percent(part.seconds / whole)}`)))));
  });
  return cards.filter(Boolean);
}
