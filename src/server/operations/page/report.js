// Draws the report from the data in its own file.

/** @type {PeriodReport} */
const report = JSON.parse(byId("data").textContent ?? "");
const MIN_REPORT_SPAN_MS = 10_000;
/** So many incidents start open, those with the most misses. All are printed. */
const OPEN_INCIDENTS = 5;

/**
 * The period that was asked for. An open end reaches as far as the data does.
 * @param {PeriodReport} report
 * @returns {Span}
 */
function reportSpan({ digest, since, until, made }) {
  const starts = digest.timeline.map(({ at }) => Date.parse(at));
  const ends = digest.timeline.map(({ at, seconds }) => Date.parse(at) + 1000 * seconds);
  const others = [...digest.events.map(({ at }) => at), ...digest.incidents.flatMap(({ began, ended }) => [began, ended])];
  const known = [...starts, ...ends, ...others.map(Date.parse)];
  const times = known.length > 0 ? known : [Date.parse(until ?? made)];
  const first = since === null ? Math.min(...times) : Date.parse(since);
  const last = Math.min(Date.parse(made), until !== null ? Date.parse(until) : since !== null ? Infinity : Math.max(...times));
  return { since: Math.min(first, last - MIN_REPORT_SPAN_MS), until: last };
}

/** @param {Digest} digest */
function wasJudged({ requests, sources }) {
  return requests > 0 && sources.some(({ has_slos }) => has_slos);
}

/**
 * @param {PeriodReport} report
 * @returns {Finding}
 */
function reportFinding({ digest }) {
  const { incidents, missed, misses_by_cause, slow_replicas = [], unanswered } = digest;
  const silent = unanswered.length > 0 ? [`There was no answer from ${someOf(unanswered.map(({ url }) => url))}, so the figures are incomplete.`] : [];
  const details = [...slow_replicas.map(({ summary }) => summary), ...silent];
  if (missed > 0) {
    const [cause, most] = Object.entries(misses_by_cause).reduce((best, each) => (each[1] > best[1] ? each : best));
    const clause = incidents.flatMap(({ causes }) => causes).find((each) => each.cause === cause)?.clause;
    const which = most < missed ? `for ${count(most)} of them, ` : "";
    const why = clause ? `${which}${clause} (${cause})` : `${which}the cause was ${cause}`;
    const faults = incidents.filter(({ events }) => events.some(({ kind }) => FAULT_EVENTS.includes(kind))).length;
    const also = faults > 0 ? [`An engine hung, failed or was restarted in ${counted(faults, "incident")}.`] : [];
    return { level: "trouble", headline: missedClause(digest), details: [sentence(why), ...also, ...details] };
  }
  if (incidents.length > 0) {
    return { level: "trouble", headline: incidentClause(incidents[0]), details: [sentence(tally(digest)), ...details] };
  }
  return { level: details.length > 0 ? "warning" : wasJudged(digest) ? "healthy" : "idle", headline: tally(digest), details };
}

/** @param {Digest} digest */
function drawEngineTotals(digest) {
  const engines = activeEngines(digest).sort((a, b) => b.missed - a.missed);
  const tiles = engines.map(({ name, requests, missed }) => {
    const slow = digest.slow_replicas?.find(({ engine }) => engine === name);
    const fault = digest.events.find(({ engine, kind }) => engine === name && FAULT_EVENTS.includes(kind));
    const hadIncident = digest.incidents.some((incident) => incident.engines.includes(name));
    const level = hadIncident ? "trouble" : slow || missed > 0 ? "warning" : wasJudged(digest) ? "healthy" : "idle";
    const figures = [`${count(missed)} of ${count(requests)}`, slow && `${slow.times_slower.toFixed(1)}× slower`, fault?.kind];
    return tile(make("div"), level, name, figures.filter(Boolean).join(", "));
  });
  update("engines", ...tiles);
  byId("engines-card").hidden = engines.length < 2;
}

/** @param {Digest} digest */
function drawChosenRequest({ incidents, worst, worst_unfinished }) {
  const requests = [...incidents.flatMap((incident) => incident.worst), ...worst, ...worst_unfinished];
  const request = requests.find(({ id, arrived }) => id === wanted("request") && arrived === wanted("arrived"));
  if (!request) {
    update("found");
    return;
  }
  drawRequest(request);
  revealRequest();
}

/** @param {PeriodReport} report */
function drawReport(report) {
  const { digest } = report;
  const span = reportSpan(report);
  // The file is read on other days than it was made.
  clock.alwaysDates = true;
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  update("period", `${clockTime(span.since, { year: "numeric" })} to ${clockTime(span.until)} (${zone})`);
  const made = `Made by stepwatch ${report.version} on ${clockTime(report.made, { year: "numeric" })}, from ${someOf(digest.sources.map(({ name }) => name))}.`;
  update("origin", ...[made, ...digest.unanswered.map(({ reason }) => reason)].map((line) => make("p", line)));
  update("reach", gaps(digest, span).join(" "));
  drawFinding(reportFinding(report));
  const largest = digest.incidents.toSorted((a, b) => b.missed - a.missed).slice(0, OPEN_INCIDENTS);
  drawIncidents(digest, span, (incidents) => incidents, (incident) => largest.includes(incident));
  drawEngineTotals(digest);

  const namesEngines = activeEngines(digest).length > 1;
  const inIncidents = new Set(digest.incidents.flatMap(({ worst }) => worst).map(requestKey));
  const others = [...digest.worst, ...digest.worst_unfinished].filter((request) => !inIncidents.has(requestKey(request)));
  update("worst", ...requestRows(others, namesEngines));
  byId("worst-card").hidden = others.length === 0;
  // Every start is followed by one of these, and an incident lists the one that ended it.
  const events = digest.events.filter(({ kind }) => kind !== "ready");
  update("events", ...eventRows(events, namesEngines));
  byId("events-card").hidden = events.length === 0;

  byId("plain").remove();
  /** @type {HTMLElement} */ (document.querySelector("main")).hidden = false;
  drawChosenRequest(digest);
}

addEventListener("hashchange", () => drawChosenRequest(report.digest));
addEventListener("beforeprint", () => byId("incidents").querySelectorAll("details").forEach((row) => (row.open = true)));
drawReport(report);
