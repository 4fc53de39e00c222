// The top of the page: whether the engine is well, and what to know first.

/** A restart is news for this long. */
const RECENT_RESTART_NS = 600e9;
/** A step is overdue once it has run for this long, and this many times as long as any before it. */
const OVERDUE_NS = 2e9;
const OVERDUE_RATIO = 3;

/** @type {Record<Unready["state"], string>} */
const UNREADY_LEVELS = {
  starting: "warning",
  draining: "warning",
  stopped: "idle",
  restarting: "trouble",
  hung: "trouble",
  frozen: "trouble",
  failed: "trouble",
};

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

/** @param {Finding} finding */
function isAlarming({ level }) {
  return level === "trouble" || level === "warning";
}

/**
 * What is worth a look, though it may be no trouble.
 * @param {Status} status
 * @param {boolean} isSuccessor whether this page has seen another server at this address
 */
function warnings({ finding, current_step_ns, longest_step_ns, restarts, uptime_ns, is_watched }, isSuccessor) {
  const clauses = [];
  if (current_step_ns > Math.max(OVERDUE_NS, OVERDUE_RATIO * longest_step_ns) && finding.level !== "trouble") {
    clauses.push(`no step has ended for ${age(current_step_ns)}`);
  }
  if (restarts && restarts.latest_ns_ago < RECENT_RESTART_NS) {
    const who = is_watched ? "the engine was" : "the ranks were";
    clauses.push(`${who} restarted after a failure, ${age(restarts.latest_ns_ago)} ago`);
  }
  if (isSuccessor && uptime_ns < RECENT_RESTART_NS) {
    clauses.push(`the server restarted ${age(uptime_ns)} ago, and its live figures with it`);
  }
  return clauses;
}

/**
 * What follows from an engine's not being ready.
 * @param {Unready} unready
 * @param {boolean} isWatched
 */
function consequences({ state }, isWatched) {
  if (state === "stopped") return [];
  if (!isWatched && (state === "hung" || state === "failed")) {
    return ["The engine will not recover: /health and /live answer 503, and the process must be restarted."];
  }
  return ["The engine is not ready, so /health answers 503."];
}

/**
 * The engine's health comes before the monitor's finding, and trouble before a warning.
 * @param {Status} status
 * @param {boolean} isSuccessor
 * @returns {Finding}
 */
function verdict(status, isSuccessor) {
  const { finding, unready } = status;
  const clauses = warnings(status, isSuccessor);
  if (unready && status.awaits_reports_on !== null) {
    return { level: "idle", headline: unready.reason, details: clauses.map(sentence) };
  }
  if (unready) {
    const details = [...consequences(unready, status.is_watched), ...clauses.map(sentence)];
    return { level: UNREADY_LEVELS[unready.state], headline: unready.reason, details };
  }
  if (finding.level === "trouble" || clauses.length === 0) {
    return { ...finding, details: [...finding.details, ...clauses.map(sentence)] };
  }
  const [headline, ...others] = clauses;
  return { level: "warning", headline, details: [...[...others, finding.headline].map(sentence), ...finding.details] };
}

/**
 * The next step for a watcher that has no engine.
 * @param {string} listener its address for reports
 */
function drawHowToConnect(listener) {
  const [, host, port] = /^(.*):(\d+)$/.exec(listener) ?? [];
  const isAnyHost = host === "0.0.0.0" || host === "[::]";
  const variables = [`STEPWATCH_ADDR=${isAnyHost ? location.hostname : host}:${port}`];
  if (sessionStorage.getItem(KEY_ITEM) !== null) variables.push("STEPWATCH_API_KEY=KEY");
  update("connect-command", `${variables.join(" ")} vllm serve MODEL`);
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
