// The ranks, and the slowest steps.

const COMPUTE_PHASES = ["embed", "full_attn", "linear_attn", "mlp", "lm_head"];
const SLOWEST_SHOWN = 10;

/**
 * A rank's own phases, with its time in collectives split into transfer and waiting.
 * @param {RankTimes} rank
 * @param {number} transferNs
 * @returns {Times}
 */
function rankTimes({ profile, sampled, forward_ns, wait_ns }, transferNs) {
  if (!profile || sampled) return { forward: Math.max(0, forward_ns - wait_ns), wait: wait_ns };
  const own = Object.fromEntries(COMPUTE_PHASES.map((phase) => [phase, profile[`${phase}_ns`]]));
  return { ...own, nccl: transferNs, wait: wait_ns };
}

/**
 * @param {string} value
 * @param {string} caption
 */
function figure(value, caption) {
  return make("div.number", make("b", value), make("small", caption));
}

/**
 * Each rank's time in one layer, which is not to be read as its time in the step.
 * @param {RankTimes[]} ranks
 */
function sampledLayers(ranks) {
  const sampling = ranks.map(({ rank, sampled }) => ({ rank, phases: Object.entries(sampled ?? {}) })).filter(({ phases }) => phases.length > 0);
  if (sampling.length === 0) return [];
  const times = sampling.map(({ phases }) => Object.fromEntries(phases.map(([phase, { mean_ns }]) => [phase, mean_ns])));
  const longest = Math.max(...times.map(total));
  const counts = sampling[0].phases.map(([phase, { layers, of }]) => `${layers} of ${of} in ${phase}`).join(", ");
  return [
    make("p.dim", `One layer, sampled: ${counts}. Waiting and blame cover only these layers.`),
    ...sampling.map(({ rank }, index) => make("div.rank", make("b", `rank ${rank}`), bar(times[index], longest))),
  ];
}

/** @param {Overview} overview */
function drawRanks({ ranks, finding, absent }) {
  const times = ranks.map((rank) => rankTimes(rank, rank.transfer_ns));
  const longest = Math.max(...times.map(total));
  if (longest <= 0) {
    update("ranks", make("p.dim", absent.includes("ranks") ? "No rank has reported a step." : "No steps in the last minute."));
    return;
  }
  const rows = ranks.map(({ rank, device, speed_ratio, blame_ns }) => {
    const name = make("div", make("b", `rank ${rank}`), make("small", device));
    name.title = device;
    return make(
      finding.stragglers.includes(rank) ? "div.rank.bad" : "div.rank",
      name,
      bar(times[rank], longest),
      speed_ratio === null ? figure("–", "speed") : figure(speed_ratio.toFixed(2), "speed"),
      figure(absent.includes("collectives") ? "–" : duration(blame_ns), "blame"),
    );
  });
  if (!absent.includes("phases") && ranks.every(({ profile }) => profile === null)) {
    rows.push(make("p.dim", "Rank speed and phases are not measured, because profiling is off."));
  }
  update("ranks", ...rows, ...sampledLayers(ranks));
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

  const times = slow.ranks.map((rank) => rankTimes(rank, slow.critical_path.nccl));
  const longest = Math.max(...times.map(total));
  const ranks = slow.ranks.map(({ rank, wait_ns, blame_ns }) => make(
    "div.rank",
    make("b", `rank ${rank}`),
    bar(times[rank], longest),
    figure(duration(wait_ns), "wait"),
    figure(duration(blame_ns), "blame"),
  ));
  const table = make("table", make("thead", head), make("tbody", ...rows));
  return make("div.breakdown", table, make("div.ranks", ...ranks, ...sampledLayers(slow.ranks)));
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
  return keyed(`${slow.step} ${slow.started_at}`, make("details", summary, breakdown(step)));
}

/** @param {Overview} overview */
function drawSlowest({ slowest }) {
  const rows = slowest.slice(0, SLOWEST_SHOWN).map(slowRow);
  update("slowest", ...(rows.length > 0 ? rows : [make("p.dim", "None yet.")]));
}
