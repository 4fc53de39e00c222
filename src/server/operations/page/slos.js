// What users feel: the SLOs, why they were missed, the slowest requests and the latencies.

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
  return good + bad > 0 ? `${percent(good / (good + bad))} of ${count(good + bad)} good` : null;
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
function drawSlos({ slos, goodput, absent }) {
  /** @param {Counts} counts */
  const standing = (counts) => make("small", goodShare(counts) ?? (absent.includes("requests") ? "not measured" : "no events yet"));
  const rows = slos.map((status) => make(
    "div.slo",
    make("p", make("code", status.slo), ...(status.is_unmeetable ? [make("span.tag.bad", "cannot be met")] : []), standing(status)),
    ...burnMeter("5 min", status.burn_5m),
    ...burnMeter("1 h", status.burn_1h),
  ));
  if (slos.length === 0) rows.push(make("p.dim", "None is set. Add one with ", make("code", "--slo 'ttft<500ms@99%'")));
  update("slos", ...rows, make("div.slo", make("p", make("code", "goodput"), standing(goodput))));
}

/**
 * Why there are no requests to show, if there are none.
 * @param {Overview} overview
 */
function whyNoRequests({ absent, worst_requests }) {
  if (absent.includes("requests")) return "Not measured, since the engine has reported no requests.";
  return worst_requests.length === 0 ? "No request ended in the last minute." : null;
}

/** @param {Overview} overview */
function drawMisses(overview) {
  const { misses, slos } = overview;
  const most = Math.max(...misses.map(({ requests }) => requests));
  const rows = misses.map((each) => {
    const row = link("a.miss", { request: each.example, arrived: each.arrived }, ...causeMeter(each, most));
    row.title = "Show the latest of these requests";
    return keyed(each.cause, row);
  });
  const none = whyNoRequests(overview) ?? (slos.length === 0 ? "A miss needs an SLO." : "None missed in the last minute.");
  update("misses", ...(rows.length > 0 ? rows : [make("p.dim", none)]));
}

/** @type {RequestRecord[]} */
let listedRequests = [];

/**
 * A row that has the focus is not pushed off by slower requests, but it too goes after its minute.
 * @param {Overview} overview
 */
function drawWorstRequests(overview) {
  const { worst_requests, engine, now } = overview;
  const focusedKey = /** @type {HTMLElement | null} */ (byId("worst").querySelector(":focus"))?.dataset.key;
  const isRecent = (/** @type {RequestRecord} */ { arrived, e2e_ns }) => Date.parse(now) - Date.parse(arrived) - e2e_ns / 1e6 < MINUTE_MS;
  const isPushedOff = !worst_requests.some((request) => requestKey(request) === focusedKey);
  const held = listedRequests.filter((request) => requestKey(request) === focusedKey && request.engine === engine && isRecent(request));
  listedRequests = [...worst_requests, ...(isPushedOff ? held : [])];
  const none = whyNoRequests(overview);
  update("worst", ...(none === null ? requestRows(listedRequests, false) : [make("p.dim", none)]));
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
