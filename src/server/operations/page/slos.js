// What users feel: the SLOs, why they were missed, and the latencies.

const LATENCIES = {
  ttft: "first token",
  itl: "token gap",
  tpot: "mean gap",
  queue: "queue",
  e2e: "request",
  step: "decode step",
};

/** @param {Counts} counts */
function goodShare({ good, bad }) {
  return good + bad > 0 ? `${percent(good / (good + bad))} of ${count(good + bad)} good` : "no events yet";
}

/**
 * The meter is linear up to its mark at 1×, and logarithmic from there to 100×.
 * @param {string} period
 * @param {number | null} burn
 */
function burnMeter(period, burn) {
  const rate = burn ?? 0;
  const tone = rate > 1 ? "bad" : "good";
  const fill = make("i");
  fill.style.width = `${rate > 1 ? Math.min(100, 25 + 37.5 * Math.log10(rate)) : 25 * rate}%`;
  const figure = burn === null ? make("span.number.dim", "–") : make(`span.number.${tone}`, `${burn.toFixed(1)}×`);
  return [make("small", period), make(`div.meter.${tone}`, fill), figure];
}

/** @param {Overview} overview */
function drawSlos({ slos, goodput }) {
  const rows = slos.map((standing) => make(
    "div.slo",
    make("p", make("code", standing.slo), make("small", goodShare(standing))),
    ...burnMeter("5 min", standing.burn_5m),
    ...burnMeter("1 h", standing.burn_1h),
  ));
  if (slos.length === 0) rows.push(make("p.dim", "None is set. Add one with ", make("code", "--slo 'ttft<500ms@99%'")));
  const joint = make("div.slo", make("p", make("code", "goodput"), make("small", goodShare(goodput))));
  update("slos", ...rows, joint);
}

/** @param {Overview} overview */
function drawMisses({ misses, slos }) {
  const most = Math.max(...misses.map(({ requests }) => requests));
  const rows = misses.map(({ cause, clause, requests, example }) => {
    const fill = make("i");
    fill.style.width = `${100 * requests / most}%`;
    const link = requestLink(
      "a.miss",
      example,
      make("code", cause),
      make("b.number", count(requests)),
      make("div.meter.bad", fill),
      make("small", clause),
    );
    link.title = "Show the latest of these requests";
    return keyed(cause, link);
  });
  const none = slos.length === 0 ? "A miss needs an SLO." : "No request missed an SLO.";
  update("misses", ...(rows.length > 0 ? rows : [make("p.dim", none)]));
}

/** @param {Overview} overview */
function drawLatencies({ latencies }) {
  const rows = Object.entries(LATENCIES).map(([series, label]) => {
    const values = latencies.find(({ name }) => name === series)?.quantiles_ns;
    const cells = [0, 1, 2, 4].map((quantile) => make("td", values ? duration(values[quantile]) : "–"));
    const name = make("td.dim", label);
    name.title = series;
    return make("tr", name, ...cells);
  });
  update("latencies", ...rows);
}
