// What a chart draws: each run or the mean of an arm's seeds, against steps or another cost. means.py does the same.

// Reads a curve between its points, whose places ascend. Beyond either end it has the value of that end.
function interpolate(places, values, at) {
  let [after, last] = [0, places.length - 1];
  while (after < last) {
    const middle = (after + last) >> 1;
    [after, last] = places[middle] < at ? [middle + 1, last] : [after, middle];
  }
  if (!after || places[after] <= at) return values[after];
  const share = (at - places[after - 1]) / (places[after] - places[after - 1]);
  return (1 - share) * values[after - 1] + share * values[after];
}

// Where a run's step lies on the chosen axis.
function along(run, step, view) {
  return view.axis === "steps" ? step : interpolate(run.costs.steps, run.costs[view.axis], step);
}

function mean(values) {
  return values.reduce((sum, value) => sum + value / values.length, 0);
}

// Half the width of the 95% t interval of the mean.
function margin(values) {
  if (values.length < 2) return 0;
  const centre = mean(values), deviation = Math.hypot(...values.map((value) => value - centre)) / Math.sqrt(values.length - 1);
  return (DATA.t_by_seeds[values.length] * deviation) / Math.sqrt(values.length);
}

function seriesOf(runs, view) {
  return [...Map.groupBy(runs, (run) => (view.eachSeed ? run : run.arm)).values()].map((members) => {
    const [{ name, colour, alone, arm, seeds }] = members;
    if (members.length === 1) return { name: seeds.length > 1 ? name : arm, colour, alone, members };
    return { name: arm, label: `${arm}, ${members.length} seeds`, colour: seeds[0].colour, alone, members };
  });
}

// An arm's line goes as far as its longest seed. Each point is the mean of the seeds that reached its step.
function linesOf(metric, runs, view) {
  return seriesOf(runs, view).flatMap((series) => {
    const members = series.members.filter((run) => Object.hasOwn(run.curves, metric));
    if (!members.length) return [];
    const curve = (run) => run.curves[metric];
    const line = {
      ...series,
      gaps: members.flatMap((run) => curve(run).gaps.map((step) => along(run, step, view))),
      gapCount: members.reduce((sum, run) => sum + curve(run).gap_count, 0),
      // No stroke joins figures from before and after a change of the validation set or its grading.
      breaks: metric.startsWith("val/") ? members.flatMap((run) => run.period_starts.map((step) => along(run, step, view))) : [],
      // Evaluations are few and each is precise, so they are shown as they are.
      smoothing: metric.startsWith("val/") || /\/(lr|total_responses)$/.test(metric) ? 0 : view.smoothing,
    };
    if (series.members.length === 1) {
      const { x, y, low, high, span } = curve(members[0]);
      return { ...line, x: x.map((step) => along(members[0], step, view)), y, low, high, band: `the range within ${span} steps` };
    }
    const steps = members.map((run) => curve(run).x).reduce((longest, own) => ((own.at(-1) ?? -1) > (longest.at(-1) ?? -1) ? own : longest));
    // A thinned curve's first point stands for the steps before it too.
    const reached = steps.map((step) => members.filter((run) => (curve(run).span > 1 || curve(run).x[0] <= step) && step <= curve(run).x.at(-1)));
    const values = reached.map((seeds, index) => seeds.map((run) => interpolate(curve(run).x, curve(run).y, steps[index])));
    return {
      ...line,
      x: steps.map((step, index) => (view.axis === "steps" ? step : mean(reached[index].map((run) => along(run, step, view))))),
      y: values.map(mean),
      low: values.map((each) => mean(each) - margin(each)),
      high: values.map((each) => mean(each) + margin(each)),
      band: INTERVAL,
      seeds: reached.map((seeds) => seeds.length),
      seedCount: series.members.length,
    };
  });
}

// Names each seed that ends before the longest of its arm.
function earlyEndNotes(runs, view) {
  return seriesOf(runs, view).flatMap(({ name, members }) => {
    const end = Math.max(...members.map((run) => run.step));
    return members.filter((run) => run.step < end).map((run) => el("p.warning.early",
      `${run.name} ends at step ${number(run.step)} of ${number(end)}. From there the curves of ${name} are dashed, and their means are without it.`));
  });
}
