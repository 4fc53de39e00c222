// The top of the page: whether the engine is well, and what to know first.

/** A restart is news for this long. */
const RECENT_RESTART_NS = 600e9;
/** A step is overdue once it has run for this long, and this many times as long as any before it. */
const OVERDUE_NS = 2e9;
const OVERDUE_RATIO = 3;

/** @param {Overview} overview */
function drawHeader({ model, load, dropped, uptime_ns, restarts, absent }) {
  const given = (/** @type {string} */ figure, /** @type {string} */ text) => (absent.includes(figure) ? "–" : text);
  /** @type {[string, string][]} */
  const figures = [
    ["running", given("load", count(load.running))],
    ["waiting", given("load", count(load.waiting))],
    ["KV cache", given("kv_usage", percent(load.kv_usage))],
    ["up", age(uptime_ns)],
  ];
  if (restarts) figures.push(["rank restarts", count(restarts.count)]);
  if (dropped > 0) figures.push(["dropped reports", count(dropped)]);
  update("model", model);
  update("load", ...terms(figures));
}

/** @type {Record<string, string>} */
const FIGURE_NAMES = {
  ranks: "each rank's time",
  phases: "phases",
  collectives: "waiting and blame",
  logits: "the logits stage",
  sample: "sampling",
  requests: "requests",
  load: "the queue",
  kv_usage: "the KV cache",
};

/** @param {Overview} overview */
function drawAbsent({ absent, history }) {
  const names = absent.flatMap((figure) => FIGURE_NAMES[figure] ?? []);
  byId("absent").hidden = names.length === 0 || history.length === 0;
  update("absent", `Not measured, since the engine does not report them: ${names.join(", ")}.`);
}

/** @param {string} clause */
function sentence(clause) {
  return `${clause[0].toUpperCase()}${clause.slice(1)}.`;
}

/**
 * What is worth a look, though it may be no trouble.
 * @param {Overview} overview
 * @param {boolean} isSuccessor whether this page has seen another server at this address
 */
function warnings({ finding, current_step_ns, history, restarts, uptime_ns }, isSuccessor) {
  const clauses = [];
  const overdueNs = Math.max(OVERDUE_NS, ...history.map((second) => OVERDUE_RATIO * second.slowest_ns));
  if (current_step_ns > overdueNs && finding.level !== "trouble") {
    clauses.push(`no step has ended for ${age(current_step_ns)}`);
  }
  if (restarts && restarts.latest_ns_ago < RECENT_RESTART_NS) {
    clauses.push(`the ranks were restarted after a failure, ${age(restarts.latest_ns_ago)} ago`);
  }
  if (isSuccessor && uptime_ns < RECENT_RESTART_NS) {
    clauses.push(`the server restarted ${age(uptime_ns)} ago, and its figures with it`);
  }
  return clauses;
}

/**
 * The engine's health comes before the monitor's finding, and trouble before a warning.
 * @param {Finding} finding
 * @param {Unready | null} unready
 * @param {string[]} clauses the {@link warnings}
 * @returns {Finding}
 */
function verdict(finding, unready, clauses) {
  if (unready) {
    const meaning = unready.isLive
      ? "The engine is not ready: /health answers 503, so a router sends it no requests."
      : "The engine will not recover: /health and /live answer 503, and the process must be restarted.";
    const level = unready.isLive ? "warning" : "trouble";
    return { level, headline: unready.reason, details: [meaning, ...clauses.map(sentence)] };
  }
  if (finding.level === "trouble" || clauses.length === 0) {
    return { ...finding, details: [...finding.details, ...clauses.map(sentence)] };
  }
  const [headline, ...others] = clauses;
  return { level: "warning", headline, details: [...[...others, finding.headline].map(sentence), ...finding.details] };
}

/** @param {Finding} finding */
function drawFinding({ level, headline, details }) {
  byId("finding").dataset.level = level;
  update("headline", headline);
  update("details", details.join(" "));
  document.title = level === "idle" || level === "healthy" ? "stepwatch" : `${headline} – stepwatch`;
}

/**
 * The next step on an idle server.
 * @param {boolean} hasApi
 */
function drawWelcome(hasApi) {
  byId("try").hidden = !hasApi;
  byId("no-api").hidden = hasApi;
  const url = `${BASE_URL}/v1/completions`.replaceAll("'", "%27");
  const key = sessionStorage.getItem(KEY_ITEM) === null ? [] : ['-H "authorization: Bearer $STEPWATCH_API_KEY"'];
  const lines = [
    `curl '${url}'`,
    ...key,
    "-H 'content-type: application/json' -H 'x-request-id: hello'",
    `-d '{"prompt": "Once upon a time", "max_tokens": 64}'`,
  ];
  update("command", lines.join(" \\\n  "));
}
