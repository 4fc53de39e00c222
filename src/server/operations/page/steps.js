// The ranks, and the slowest steps.

const COMPUTE_PHASES = ["embed", "full_attn", "linear_attn", "mlp", "lm_head"];
const SLOWEST_SHOWN = 10;

/**
 * A rank's own phases, with its time in collectives split into transfer and waiting.
 * @param {RankTimes} rank
 * @param {number} transferNs
 * @returns {Times}
 */
function stepTimes({ profile, forward_ns, wait_ns }, transferNs) {
  if (!profile) return { forward: Math.max(0, forward_ns - wait_ns), wait: wait_ns };
  const own = Object.fromEntries(COMPUTE_PHASES.map((phase) => [phase, profile[`${phase}_ns`]]));
  return { ...own, nccl: transferNs, wait: wait_ns };
}

/**
 * A bar for each rank. Where only some layers are timed, a rank's step holds waiting that nobody saw, and so says
 * nothing of its speed. The bars are then of one layer, and a note says so.
 * @param {RankTimes[]} ranks
 * @param {number} transferNs
 */
function rankBars(ranks, transferNs) {
  const sampled = ranks.map((rank) => Object.entries(rank.sampled ?? {}));
  const layers = sampled.find((phases) => phases.length > 0);
  const times = layers
    ? sampled.map((phases) => Object.fromEntries(phases.map(([phase, { mean_ns }]) => [phase, mean_ns])))
    : ranks.map((rank) => stepTimes(rank, transferNs));
  const longest = Math.max(0, ...times.map(total));
  const counts = layers?.map(([phase, timed]) => `${timed.layers} of ${timed.of} ${phase}`).join(" and ");
  const note = layers ? [make("p.dim", make("b", "Each bar is one layer."), ` ${counts} layers are timed, and waiting and blame cover only those.`)] : [];
  return { bars: longest > 0 ? times.map((own) => bar(own, longest)) : [], note };
}

/**
 * @param {string} value
 * @param {string} caption
 */
function figure(value, caption) {
  return make("div.number", make("b", value), make("small", caption));
}

/** @type {Record<string, string>} */
const RANK_FAULTS = { hung: "stuck", failed: "dead" };

/** @param {Overview} overview */
function drawRanks({ ranks, finding, absent, unready }) {
  const { bars, note } = rankBars(ranks, ranks[0]?.transfer_ns ?? 0);
  byId("sampled").hidden = note.length === 0;
  const faultyRank = unready?.rank ?? null;
  if (bars.length === 0 && faultyRank === null) {
    update("ranks", make("p.dim", absent.includes("ranks") ? "No rank has reported a step." : "No steps in the last minute."));
    return;
  }
  const rows = ranks.map(({ rank, device, speed_ratio, blame_ns }) => {
    const fault = unready && rank === faultyRank ? RANK_FAULTS[unready.state] : finding.stragglers.includes(rank) ? "slow" : null;
    const name = make("div", make("b", `rank ${rank} `), ...(fault ? [make("span.tag.bad", fault)] : []), make("small", device));
    name.title = device;
    const figures = [
      bars[rank],
      speed_ratio === null ? figure("–", "speed") : figure(speed_ratio.toFixed(2), "speed"),
      figure(absent.includes("collectives") ? "–" : duration(blame_ns), "blame"),
    ];
    return make(fault ? "div.rank.bad" : "div.rank", name, ...(bars.length > 0 ? figures : []));
  });
  if (bars.length > 0 && !absent.includes("phases") && ranks.every(({ profile }) => profile === null)) {
    rows.push(make("p.dim", "Rank speed and phases are not measured, because profiling is off."));
  }
  update("ranks", ...note, ...rows);
}

/** @param {SlowStep} step */
function breakdown({ slow, typical }) {
  const parts = Object.entries(slow.critical_path).filter(([part, ns]) => ns + typical.critical_path[part] > 0);
  const rows = parts.map(([part, ns]) => {
    const baseline = typical.critical_path[part];
    const change = `${ns < baseline ? "−" : "+"}${duration(Math.abs(ns - baseline))}`;
    const tone = ns - baseline > (slow.wall_ns - typical.wall_ns) / 4 ? "bad" : "dim";
    const cells = [make("td", duration(ns)), make("td.dim", duration(baseline)), make(`td.${tone}`, change)];
    return make("tr", make("td", swatch(part), part), ...cells);
  });
  const head = make("tr", ...["critical path", "this step", "baseline", "change"].map((title) => make("th", title)));

  const { bars, note } = rankBars(slow.ranks, slow.critical_path.nccl);
  const ranks = slow.ranks.map(({ rank, wait_ns, blame_ns }) => make(
    "div.rank",
    make("b", `rank ${rank}`),
    bars[rank] ?? "",
    figure(duration(wait_ns), "wait"),
    figure(duration(blame_ns), "blame"),
  ));
  const table = make("table", make("thead", head), make("tbody", ...rows));
  return make("div.breakdown", table, make("div.ranks", ...note, ...ranks));
}

/** @param {SlowStep} step */
function slowRow(step) {
  const { slow } = step;
  const summary = make(
    "summary",
    make("b.number", `${step.ratio.toFixed(1)}×`),
    make("span", `${slow.kind} ${slow.step} `, make("small", `${slow.rows} ${slow.rows === 1 ? "row" : "rows"}`)),
    make("span.number", duration(slow.wall_ns)),
    make("span", step.cause),
    strip(slow.critical_path, total(slow.critical_path)),
    make("small.number", clockTime(slow.started_at)),
  );
  return keyed(`${slow.step} ${slow.started_at}`, make("details.held", summary, breakdown(step)));
}

/** @param {Overview} overview */
function drawSlowest({ slowest }) {
  const rows = slowest.slice(0, SLOWEST_SHOWN).map(slowRow);
  update("slowest", ...(rows.length > 0 ? rows : [make("p.dim", "None yet.")]));
}
