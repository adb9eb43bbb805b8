// Sampled groups, each token coloured by the credit that it got.

const PREVIEW_TOKENS = 1200;  // A span for each token is slow by the hundred thousand, so the rest waits for a click.

// A response's kinds of credit, by label: the recipe's process rewards, the advantages trained on, and each source's own.
function creditsOf(response) {
  const sources = Object.entries(response.credit).map(([name, values]) => [`credit ${name}`, values]);
  return new Map([["process reward", response.process_rewards], ["advantage", response.advantages], ...sources].filter(([, values]) => values));
}

// Blue and orange can be told apart with any common colour blindness.
function creditColour(value, scale) {
  if (!value) return "transparent";
  const strength = (0.62 * Math.min(1, Math.abs(value) / scale) ** 0.75).toFixed(3);
  return value > 0 ? `rgb(40 125 245 / ${strength})` : `rgb(245 115 20 / ${strength})`;
}

// One scale for the group, so that its responses compare; a high percentile, so that one outlier does not bleach it.
function creditScale(group, credit) {
  const sizes = Float64Array.from(group.responses.flatMap((response) => creditsOf(response).get(credit) ?? []).filter(Boolean), Math.abs);
  return sizes.sort()[Math.floor(0.98 * sizes.length)] ?? 1;
}

// The index in the whole response of a token that the page holds.
function position(response, index) {
  return index < response.cut ? index : index + response.omitted;
}

// A line break shows as ↵. Only the last of a run of them starts a new line, and none that ends a step's row.
function tokenSpan(response, index, colour, endsRow) {
  const next = response.pieces[index + 1] ?? "";
  const parts = response.pieces[index].split(/(\n)/).filter(Boolean).map((part, at, all) => {
    if (part !== "\n") return part;
    const following = all[at + 1] ?? (endsRow ? "\n" : next);
    return el(following.startsWith("\n") ? "span.newline.folded" : "span.newline", part);
  });
  const span = el("span.token", parts);
  span.tokenIndex = index;
  return styled(span, { background: colour(index) });
}

function stepRow(step, tokens) {
  const fixed = (value) => (value === null ? "n/a" : value.toFixed(2));
  if (!step) return el("div.step", el("span"), el("span"), el("span"), tokens);
  return el("div.step",
    el("span.muted", step.number),
    styled(el("span.score", step.score > 0 && "+", fixed(step.score)), { background: creditColour(step.score, 1) }),
    el("span.weight", Object.assign(el("meter"), { value: step.weight ?? 0 }), fixed(step.weight)),
    tokens);
}

// The first `limit` tokens: one block, or a row for each step, and between turns the environment's replies.
function responseText(response, colour, limit) {
  const endings = new Map(response.steps.map((step) => [step.end, step]));
  const replies = new Map(response.replies.map((reply) => [reply.after, reply.text]));
  const turnRewards = new Map(response.turn_rewards.map((turn) => [turn.end, turn]));
  const rows = [];
  let tokens = el("div.tokens");
  const endRow = (step) => {
    if (tokens.hasChildNodes()) rows.push(response.step_count ? stepRow(step, tokens) : tokens);
    tokens = el("div.tokens");
  };
  for (let index = 0; index < Math.min(limit, response.pieces.length); index++) {
    if (response.omitted && index === response.cut) {
      endRow(null);
      rows.push(el("div.omitted", `${count(response.omitted, "token")} left out`));
    }
    tokens.append(tokenSpan(response, index, colour, endings.has(position(response, index))));
    if (endings.has(position(response, index))) endRow(endings.get(position(response, index)));
    const turn = turnRewards.get(position(response, index)), reply = replies.get(position(response, index));
    if (turn || reply !== undefined) endRow(null);
    if (turn) rows.push(el("div.turn-reward", el("span.muted", `Reward for turn ${turn.number}: `), el("b", signed(turn.reward))));
    if (reply !== undefined) rows.push(el("pre.reply", el("span.muted", "Reply, which gets no credit"), `\n${reply.trim()}`));
  }
  // A preview may stop inside a step, whose score is known unless it ends among the omitted tokens.
  const beforeCut = limit <= response.cut;
  endRow(response.steps.find((step) => step.end >= position(response, limit) && (!beforeCut || step.end < response.cut)));
  const heading = el("div.step.heading", ["step", "PRM score", "weight"].map((name) => el("span", name)));
  return el("div", response.step_count > 0 && heading, rows.length ? rows : el("span.muted", "An empty response."));
}

// The whole response at a glance: each column takes the colour of its strongest token.
function creditStrip(values, scale) {
  const canvas = Object.assign(el("canvas.strip"), { width: 600, height: 1, title: "Credit from the first token to the last" });
  const context = canvas.getContext("2d");
  for (let column = 0; column < canvas.width; column++) {
    const [start, end] = [column, column + 1].map((edge) => Math.floor((edge * values.length) / canvas.width));
    const strongest = values.slice(start, end).reduce((best, value) => (Math.abs(value) > Math.abs(best) ? value : best), 0);
    context.fillStyle = creditColour(strongest, scale);
    context.fillRect(column, 0, 1, 1);
  }
  return canvas;
}

function verdict(acc) {
  if (acc >= 1) return el("b.good", "✓ right");
  return acc === 0 ? el("b.bad", "✗ wrong") : el("b", `accuracy ${number(acc)}`);
}

function responseCard(response, credit, scale, graded) {
  const values = creditsOf(response).get(credit) ?? [];
  const colour = (index) => creditColour(values[index], scale);
  const length = response.pieces.length + response.omitted;
  const long = response.pieces.length > PREVIEW_TOKENS;
  const text = responseText(response, colour, PREVIEW_TOKENS);
  const expand = long && el("button", `Show the other ${count(response.pieces.length - PREVIEW_TOKENS, "token")}`);
  const rewards = !response.omitted && response.process_rewards?.reduce((sum, value) => sum + value, 0);
  const card = el("article.card.response",
    el("div.row",
      response.acc !== null && (graded || response.acc ? verdict(response.acc) : el("b.muted", "no ground truth")),
      el("span.muted", `outcome score ${number(response.score)}`),
      typeof rewards === "number" && el("span.muted", `process reward ${signed(rewards)}`),
      el("span.muted", count(length, "token"), response.step_count > 0 && ` in ${count(response.step_count, "step")}`),
      response.turn_count > 1 && el("span.muted", count(response.turn_count, "turn")),
      Object.entries(response.components).map(([name, value]) => el("span.muted", `${name} ${number(value)}`)),
      response.truncated && el("span.bad", "truncated")),
    long && creditStrip(values, scale), text, expand);
  if (long) {
    expand.addEventListener("click", () => {
      text.replaceWith(responseText(response, colour, Infinity));
      expand.remove();
    });
  }
  const tokens = () => card.getElementsByClassName("token");
  const leave = () => card.querySelector(".picked")?.classList.remove("picked");
  inspectable(card, {
    size: () => tokens().length,
    locate: (event) => event.target.closest(".token")?.tokenIndex,
    box: (index) => (tokens()[index].scrollIntoView({ block: "nearest" }), tokens()[index].getBoundingClientRect()),
    leave,
    describe(index) {
      leave();
      tokens()[index].classList.add("picked");
      const piece = response.pieces[index];
      return [
        [el("span.muted", `token ${number(position(response, index) + 1)} `),
          piece ? el("code", JSON.stringify(piece)) : "adds no text: a stop token, or part of a character"],
        ...[...creditsOf(response)].map(([name, each]) => [`${name} `, el("b", signed(each[index]))]),
      ];
    },
  });
  return card;
}

// The built-in verifiers need a ground truth. A reward function or an environment may grade without one.
function isGraded(run, group) {
  return group.ground_truth !== "" || group.right_count > 0
    || ["reward.function", "rollout.environment"].some((key) => (run.settings[key] ?? "null") !== "null");
}

// For the pickers: "3 of 4 right". It counts whole groups, also where the page shows only some of their responses.
function rightCount(run, groups) {
  const total = (key) => groups.filter((group) => isGraded(run, group)).reduce((sum, group) => sum + group[key], 0);
  return total("graded_count") ? `${total("right_count")} of ${total("graded_count")} right` : null;
}

// A step's few saved groups are not its result, so the label names them.
function stepLabel(run, { step, groups }) {
  const right = rightCount(run, groups);
  return right ? `${step} (${count(groups.length, "saved group")}: ${right})` : step;
}

function groupLabel(run, group, index) {
  const right = rightCount(run, [group]);
  return right ? `${index + 1} (${right})` : index + 1;
}

function samplesSection(allRuns, view) {
  const runs = allRuns.filter((run) => run.samples.length);
  if (!runs.length) return notes(allRuns, "samples");
  const holder = el("div");
  holder.addEventListener("redraw", draw);

  function draw() {
    const choice = view.sample;
    const run = runs.find((one) => one.name === choice.run) ?? runs[0];
    const stepIndex = nearest(run.samples.map((sample) => sample.step), Math.min(choice.step, run.samples.at(-1).step));
    const sample = run.samples[stepIndex];
    const groupIndex = Math.min(choice.group, sample.groups.length - 1);
    const group = sample.groups[groupIndex];
    const credits = [...new Set([...group.responses.flatMap((one) => [...creditsOf(one).keys()]), "advantage"])];
    // A step PRM rewards one token a step, and its scores have a column of their own.
    const usual = group.responses.some((one) => one.step_count) ? "advantage" : credits[0];
    const credit = credits.includes(view.credit) ? view.credit : usual;
    const scale = creditScale(group, credit);
    const picker = (label, options, selected, wanted) => select(label, options, selected, (index) => {
      changeView(view, wanted(index));
      draw();
      holder.querySelector(`select[name="${label}"]`).focus();
    });
    const gradient = [-1, -0.5, 0, 0.5, 1].map((share) => creditColour(share, 1)).join();
    const cuts = [
      sample.groups.length < sample.group_count && `${sample.groups.length} of ${count(sample.group_count, "group")}`,
      group.responses.length < group.response_count
        && `${group.responses.length} of this group's ${group.response_count} responses, the best and the worst among them`,
    ].filter(Boolean);

    holder.replaceChildren(el("div",
      el("div.row",
        !run.alone && picker("Run", runs.map((one) => one.name), runs.indexOf(run), (index) => ({ sample: { ...choice, run: runs[index].name } })),
        picker("Step", run.samples.map((one) => stepLabel(run, one)), stepIndex, (index) => ({ sample: { ...choice, step: run.samples[index].step } })),
        picker("Group", sample.groups.map((one, index) => groupLabel(run, one, index)), groupIndex, (index) => ({ sample: { ...choice, group: index } })),
        picker("Colour by", credits, credits.indexOf(credit), (index) => ({ credit: credits[index] })),
        el("span.push.legend", `${signed(-scale)} or less`,
          styled(el("span.scale"), { background: `linear-gradient(to right, ${gradient})` }), `${signed(scale)} or more`)),
      sample.accuracy !== null && el("p.whole-step", `Over all responses of step ${number(sample.step)}, the accuracy was `, el("b", percent(sample.accuracy)), "."),
      el("p.note", "Best response first. Point at a token, tap it, or use the arrow keys on a response.", cuts.length > 0 && ` Shown: ${cuts.join("; ")}.`),
      notes([run], "samples"),
      el("div.card",
        el("div.row", el("b", "Prompt"), el("span.muted", group.data_source)),
        el("pre.prompt", group.prompt),
        group.ground_truth !== "" && el("pre.prompt", el("span.muted", "Ground truth: "), group.ground_truth)),
      group.responses.map((response) => responseCard(response, credit, scale, isGraded(run, group)))));
  }
  draw();
  return [holder];
}
