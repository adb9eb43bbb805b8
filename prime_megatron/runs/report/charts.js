// One chart for each metric, with a line for each run; and time by phase.
// Drawn here: the page is one file that opens offline, and a chart library would be many times its size.

const CHART_GROUPS = {
  "Learning": {
    "val/acc": "Held-out accuracy",
    "reward/acc": "Training accuracy",
    "val/score": "Held-out score",
    "rollout/response_length": "Response length (tokens)",
    "actor/entropy": "Entropy (nats)",
    "val/step_accuracy": "Held-out step accuracy",
    "val/first_error_accuracy": "Held-out first-error accuracy",
    "val/f1": "Held-out first-error F1",
    "val/loss": "Held-out loss",
    "sft/loss": "Training loss",
    "sft/grad_norm": "Gradient norm",
    "sft/lr": "Learning rate",
    "prm/loss": "PRM loss",
    "prm/grad_norm": "PRM gradient norm",
    "prm/lr": "PRM learning rate",
  },
  "Rewards": {
    "reward/score": "Outcome score",
    "reward/process": "Process reward",
    "rm/pair_accuracy": "Reward-model pair accuracy",
    "rm/loss": "Reward-model loss",
    "rm/grad_norm": "Reward-model gradient norm",
    "prm/score": "PRM score of a step",
    "prm/steps_per_response": "Steps per response",
    "prm/tokens_per_step": "Tokens per step",
    "reward/overlong_penalty": "Overlong penalty",
  },
  "Policy update": {
    "actor/loss": "Policy loss",
    "actor/grad_norm": "Gradient norm",
    "actor/kl": "KL from the reference",
    "actor/ppo_kl": "KL from the sampling policy",
    "actor/clip_fraction": "Clipped tokens",
    "actor/clip_fraction_lower": "Dual-clipped tokens",
    "rollout/logprob_gap": "Log-prob gap, engine to trainer",
    "actor/lr": "Learning rate",
  },
  "Turns": {
    "rollout/turns": "Turns per response",
    "val/turns": "Turns per held-out response",
    "rollout/reply_tokens": "Reply tokens per response",
    "rollout/environment_failures": "Environment failures",
  },
  "Experts": {
    "moe/max_load": "Busiest expert against an even share",
    "moe/worst_layer_load": "The same in the worst layer",
    "moe/idle_fraction": "Experts without a token",
    "moe/replayed_fraction": "Tokens with replayed experts",
  },
  "Sampling and filter": {
    "filter/drawn": "Groups drawn",
    "filter/passed": "Groups passed",
    "filter/all_wrong": "Groups all wrong",
    "filter/all_right": "Groups all right",
    "filter/truncated": "Groups truncated",
    "filter/out_of_bounds": "Groups outside the accuracy bounds",
    "rollout/truncated_fraction": "Truncated responses",
    "rollout/staleness": "Age of the oldest token, in steps",
    "rollout/stale_fraction": "Stale tokens",
    "rollout/carried_groups": "Groups carried over",
    "rollout/capped_fraction": "Tokens at the ratio cap",
    "rollout/effective_sample_fraction": "Effective sample size, as a share",
    "rollout/tokens": "Tokens generated",
    "rollout/total_responses": "Responses sampled so far",
    "time/step": "Seconds per step",
  },
};
const PHASES = {
  "time/rollout": ["rollout", "#3b76e0"],
  "time/scoring": ["scoring", "#18a092"],
  "time/reward_update": ["reward-model update", "#9463d6"],
  "time/policy_update": ["policy update", "#e67e22"],
  "time/sync": ["weight sync", "#d6538f"],
  "time/eval": ["evaluation", "#b3a020"],
};
const IS_SHARE = /^(reward|val)\/acc(\/|$)|^[^/]+\/[^/]*(accuracy|fraction)[^/]*$|^val\/f1$/;
const BASELINES = { "val/step_accuracy": "val/majority_accuracy" };
const PLOT = { width: 300, height: 156, left: 46, right: 292, top: 10, bottom: 134 };

function svg(tag, attributes, text) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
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
function smooth(values, weight) {
  let total = 0, mass = 0;
  return values.map((value) => (total = total * weight + value) / (mass = mass * weight + 1));
}

// The index of the nearest of some ascending places; the earlier on a tie.
function nearest(places, at) {
  let [low, high] = [0, places.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    [low, high] = at - places[middle] > places[middle + 1] - at ? [middle + 1, high] : [low, middle];
  }
  return low;
}

function chart(metric, title, runs, view) {
  const lines = linesOf(metric, runs, view);
  const share = IS_SHARE.test(metric);
  const format = share ? percent : number;
  const baseline = Object.hasOwn(BASELINES, metric) ? runs.map((run) => run.curves[BASELINES[metric]]?.last).find(Boolean) : null;
  const values = [...lines.flatMap((line) => (line.low ? [...line.low, ...line.high] : line.y)), ...(baseline ? [baseline] : [])];
  const end = Math.max(1, ...runs.map((run) => along(run, run.step, view)));
  const levels = values.length ? ticks(Math.min(...values), Math.max(...values), 5) : [0, 1];
  const x = (at) => +(PLOT.left + (at / end) * (PLOT.right - PLOT.left)).toFixed(1);
  const y = (value) =>
    +(PLOT.bottom - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (PLOT.bottom - PLOT.top)).toFixed(1);
  const points = (places, heights) => places.map((at, index) => `${x(at)},${y(heights[index])}`);
  const upright = (kind, at) => svg("line", { class: kind, x1: x(at), x2: x(at), y1: PLOT.top, y2: PLOT.bottom });
  const flat = (kind, value) => svg("line", { class: kind, x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) });

  const plot = svg("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": printable(title) });
  for (const level of levels) {
    const label = share ? `${number(100 * level, 5)}%` : axisNumber(level);
    plot.append(flat("grid", level), svg("text", { x: PLOT.left - 6, y: y(level) + 3.5, "text-anchor": "end" }, label));
  }
  for (const at of ticks(0, end, 5, 1).filter((tick) => tick <= end)) {
    plot.append(svg("text", { x: x(at), y: PLOT.bottom + 16, "text-anchor": "middle" }, axisNumber(at)));
  }
  for (const [kind, records] of [["alarm", "warnings"], ["change", "changes"]]) {
    const having = runs.filter((run) => Object.hasOwn(run.curves, metric));
    const places = new Set(having.flatMap((run) => run[records].map((record) => along(run, record.step, view))));
    plot.append(...[...places].filter((at) => at > 0 && at <= end).slice(0, 12).map((at) => upright(kind, at)));
  }
  if (baseline) {
    const label = svg("text", { x: PLOT.right, y: y(baseline) - 4, "text-anchor": "end" }, `majority label ${percent(baseline)}`);
    plot.append(flat("baseline", baseline), label);
  }

  for (const line of lines) {
    const stroke = line.colour;
    // Evaluations are few and each is precise, so they are shown as they are.
    const weight = metric.startsWith("val/") || /\/(lr|total_responses)$/.test(metric) ? 0 : view.smoothing;
    if (line.low) {
      const outline = [...points(line.x, line.high), ...points(line.x, line.low).reverse()];
      plot.append(svg("polygon", { class: "band", points: outline.join(" "), fill: stroke, stroke }));
    } else if (weight) {
      plot.append(svg("polyline", { class: "raw", points: points(line.x, line.y).join(" "), stroke }));
    }
    // No line joins figures from before and after a change of the validation set or its grading.
    const starts = metric.startsWith("val/") ? line.members.flatMap((run) => run.period_starts.map((step) => along(run, step, view))) : [];
    const periods = Map.groupBy(points(line.x, smooth(line.y, weight)), (_, index) => starts.filter((start) => start <= line.x[index]).length);
    for (const part of periods.values()) plot.append(svg("polyline", { class: "curve", points: part.join(" "), stroke }));
    if (line.x.length <= 15) {
      plot.append(...line.x.map((at, index) => svg("circle", { cx: x(at), cy: y(line.y[index]), r: 2.4, fill: stroke })));
    }
    plot.append(...line.gaps.map((at) => svg("path", { class: "gap", d: `M${x(at)} ${PLOT.top}l-4 -7h8z` })));
  }

  const cursor = upright("cursor", 0);
  const places = [...new Set(lines.flatMap((line) => line.x))].sort((first, second) => first - second);
  const named = (at) => (view.byResponses ? count(Math.round(at), "response") : `step ${number(at)}`);
  inspectable(plot, {
    size: () => places.length,
    box: () => cursor.getBoundingClientRect(),
    leave: () => cursor.remove(),
    locate(event) {
      const box = plot.getBoundingClientRect();
      const across = (((event.clientX - box.left) / box.width) * PLOT.width - PLOT.left) / (PLOT.right - PLOT.left);
      return places.length ? nearest(places, across * end) : null;
    },
    describe(place) {
      const at = places[place];
      for (const side of ["x1", "x2"]) cursor.setAttribute(side, x(at));
      plot.append(cursor);
      const hits = lines.filter((line) => line.x.length).map((line) => [line, nearest(line.x, at)]);
      return [el("span.muted", named(at)), ...hits.map(([line, index]) => [
        runPrefix(line),
        el("b", format(line.y[index])),
        line.low ? ` (${format(line.low[index])} to ${format(line.high[index])})` : null,
        line.x[index] !== at && ` at ${named(line.x[index])}`,
      ])];
    },
  });

  const gaps = lines.reduce((total, line) => total + line.gap_count, 0);
  const last = runs.length === 1 && lines[0].last !== null && el("span", format(lines[0].last));
  return el("figure.card.chart",
    el("figcaption", el("span", title), last),
    el("div.metric", title !== metric && metric, gaps > 0 && el("span.bad", ` ▼ not finite at ${count(gaps, "step")}`)),
    plot);
}

function axisNumber(value) {
  const size = Math.abs(value);
  if (size < 1e3 || size >= 1e9) return number(value, 5);
  return size < 1e6 ? `${number(value / 1e3, 5)}k` : `${number(value / 1e6, 5)}M`;
}

function curvesSection(runs, view) {
  const remaining = new Set(runs.flatMap((run) => Object.keys(run.curves)));
  for (const [metric, baseline] of Object.entries(BASELINES)) if (remaining.has(metric)) remaining.delete(baseline);
  if (!remaining.size) return [el("p.muted", "No metrics have been logged yet.")];
  const groups = Object.entries(CHART_GROUPS)
    .map(([heading, titles]) => [heading, Object.entries(titles).filter(([metric]) => remaining.delete(metric))])
    .filter(([, titles]) => titles.length);
  const others = [...remaining].sort().map((metric) => [metric, metric]);

  const grid = (titles) => el("div.charts", titles.map(([metric, title]) => chart(metric, title, runs, view)));
  const main = el("div"), extra = el("div"), legend = el("span.row.legend-runs");
  const more = el("details", el("summary", `${count(others.length, "more metric")}`), extra);
  const drawExtra = () => extra.replaceChildren(more.open ? grid(others) : "");
  const draw = () => {
    legend.replaceChildren(...seriesOf(runs, view).filter((each) => !each.alone).map((each) => el("span", swatch(each.colour), each.name)));
    main.replaceChildren(...groups.flatMap(([heading, titles]) => [el("h3", heading), grid(titles)]));
    drawExtra();
  };
  more.addEventListener("toggle", drawExtra);
  const slider = Object.assign(el("input"), { type: "range", min: 0, max: 0.95, step: 0.05, value: view.smoothing });
  slider.addEventListener("change", () => {
    view.smoothing = slider.valueAsNumber;
    draw();
  });
  const option = (label, choices, key) => select(label, choices, +view[key], (index) => {
    view[key] = index === 1;
    draw();
  });
  draw();
  return [
    el("div.row",
      legend,
      runs.every((run) => run.curves["rollout/total_responses"])
        ? option("Axis", ["step", "responses sampled"], "byResponses") : el("span.note", "By step."),
      runs.some((run) => run.family.length > 1) && option("Seeds", ["mean and range", "each run"], "eachSeed"),
      el("span.note", runs.some((run) => run.warnings.length) && "Dashed lines mark warnings. ",
        runs.some((run) => run.changes.length) && "Dotted lines mark changed settings."),
      el("label.push", "Smoothing ", slider)),
    notes(runs, "curves"), main, others.length > 0 && el("p", more),
  ];
}

function timeSection(runs) {
  const cards = runs.map((run) => {
    const total = (metric) => (run.curves[metric]?.mean ?? 0) * (run.curves[metric]?.count ?? 0);
    const parts = Object.entries(PHASES).map(([metric, [name, colour]]) => ({ name, colour, seconds: total(metric) }));
    const sum = () => parts.reduce((seconds, part) => seconds + part.seconds, 0);
    if (!sum()) return null;
    parts.push({ name: "other", colour: "#98a2b3", seconds: total("time/step") + total("time/eval") - sum() });
    const shown = parts.filter((part) => part.seconds > sum() * 1e-4);
    const whole = shown.reduce((seconds, part) => seconds + part.seconds, 0);
    const perStep = (seconds) => `${number(seconds / Math.max(1, run.step))} s`;
    return el("div.card",
      el("div", runPrefix(run), el("b", perStep(whole)), " a step on average"),
      el("div.phases", shown.map((part) => styled(el("div"), { flex: part.seconds / whole, background: part.colour }))),
      el("div.row", shown.map((part) => el("span",
        swatch(part.colour), `${part.name} `, el("span.muted", `${perStep(part.seconds)}, ${percent(part.seconds / whole)}`)))));
  });
  return cards.filter(Boolean);
}
