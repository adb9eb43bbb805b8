// The charts on the page of `score`: each rule's accuracy against N, for each data source.

function showBestOfN({ panels, gains }) {
  if (!panels.length) return;
  const names = [...new Set(panels.flatMap((panel) => panel.lines.map((line) => line.name)))];
  const colour = (name) => COLOURS[names.indexOf(name)];
  const cards = panels.map((panel) => chartCard({
    title: panel.title, metric: "best-of-N", xName: panel.x_title, yName: panel.y_title, share: true, doubling: true,
    end: Math.max(2, ...panel.lines.flatMap((line) => line.places)), named: (n) => `N = ${n}`, marks: [], baselines: [],
    lines: panel.lines.map(({ name, places, estimates }) => {
      const [y, low, high] = ["value", "low", "high"].map((key) => estimates.map((each) => each[key]));
      const hasBand = estimates.some((each) => each.low < each.high);
      return { name, colour: colour(name), x: places, y, ...(hasBand && { low, high, band: INTERVAL }) };
    }),
  }));
  document.getElementById("best-of-n").append(el("section",
    el("h2", "Best-of-N"),
    el("p.row.legend-runs", names.map((name) => el("span", swatch(colour(name)), name))),
    el("p.note", "Bars, and the figures in brackets, are 95% intervals over problems."),
    el("div.charts", cards),
    gains.map((line) => el("p.difference", line))));
}

showBestOfN(DATA);
