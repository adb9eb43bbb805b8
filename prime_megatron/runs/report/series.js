// What a chart draws: each run or the mean of its seeds, against steps or against the responses sampled so far.

const INCIDENTAL_KEYS = ["run.seed", "run.dir", "tracking.name", "cluster.job_name"];

// By the files' contents where both runs have recorded them, and otherwise by their names.
function sameValidation(run, other) {
  const same = (key) => run.settings[key] === other.settings[key];
  return same("eval.max_prompts") && (run.validation && other.validation ? run.validation === other.validation : same("data.val_files"));
}

// Gives each run its `family`: the runs whose settings differ only by the seed, itself among them.
function findFamilies(runs) {
  const signature = (run) => JSON.stringify(Object.entries(run.settings).filter(([key]) => !INCIDENTAL_KEYS.includes(key)));
  const alike = Map.groupBy(runs, signature);
  for (const run of runs) {
    const family = alike.get(signature(run));
    const seeds = new Set(family.map((each) => each.settings["run.seed"]));
    run.family = seeds.size > 1 && family.every((first) => family.every((second) => sameValidation(first, second))) ? family : [run];
  }
}

// Where a run's step lies on the axis. Thinned counts are interpolated.
function along(run, step, view) {
  const curve = run.curves["rollout/total_responses"];
  if (!view.byResponses || !curve?.x.length) return step;
  const near = nearest(curve.x, step), low = Math.min(near + (curve.x[near] < step), curve.x.length - 1);
  const counts = curve.high ?? curve.y;
  const [fromStep, from] = low ? [curve.x[low - 1], counts[low - 1]] : [0, 0];
  return from + (counts[low] - from) * Math.min(1, (step - fromStep) / (curve.x[low] - fromStep || 1));
}

function seriesOf(runs, view) {
  return [...Map.groupBy(runs, (run) => (view.eachSeed ? run : run.family)).values()].map((members) => {
    const [{ name, colour, alone, family }] = members;
    if (members.length === 1) return { name, colour, alone, members };
    const shared = [...name].filter((_, index) => members.every((run) => run.name.startsWith(name.slice(0, index + 1))));
    const stem = shared.join("").replace(/[\W_]*(seed)?[\W_]*\d*$/i, "") || name;
    return { name: `${stem}, ${members.length} seeds`, colour: family[0].colour, alone, members };
  });
}

// Several seeds become their mean at the steps that all of them have, in a band from the lowest to the highest.
function linesOf(metric, runs, view) {
  return seriesOf(runs.filter((run) => Object.hasOwn(run.curves, metric)), view).map((series) => {
    const { members } = series, curves = members.map((run) => run.curves[metric]);
    const mean = (values) => values.reduce((sum, value) => sum + value / values.length, 0);
    const place = (step) => (view.byResponses ? mean(members.map((run) => along(run, step, view))) : step);
    const gaps = { gaps: curves.flatMap((curve) => curve.gaps).map(place), gap_count: curves.reduce((sum, curve) => sum + curve.gap_count, 0) };
    if (members.length === 1) return { ...series, ...curves[0], ...gaps, x: curves[0].x.map(place) };
    const end = Math.min(...curves.map((curve) => curve.x.at(-1) ?? -1));
    const steps = curves[0].x.filter((step) => step <= end);
    const values = steps.map((step) => curves.map((curve) => curve.y[nearest(curve.x, step)]));
    const [low, high] = [Math.min, Math.max].map((extreme) => values.map((each) => extreme(...each)));
    return { ...series, ...gaps, x: steps.map(place), y: values.map(mean), low, high, last: null };
  });
}
