// The incidents of a period: what happened, why, and what to change.

const NAMED_ENGINES = 3;
const MAX_CLAUSE_LENGTH = 100;

/**
 * A few of the names, and how many more there are.
 * @param {string[]} names
 */
function someOf(names) {
  const rest = names.length - NAMED_ENGINES;
  return rest > 1 ? `${names.slice(0, NAMED_ENGINES).join(", ")} and ${rest} more` : names.join(", ");
}

/**
 * A clause for what went wrong. A fault says more than the misses that followed it.
 * @param {Incident} incident
 */
function incidentClause({ causes, events, summary }) {
  const fault = events.find(({ kind }) => FAULT_EVENTS.includes(kind))?.message;
  // A message can quote a whole panic, which the incident's events show.
  const brief = fault !== undefined && fault.length > MAX_CLAUSE_LENGTH ? fault.split(": ")[0].slice(0, MAX_CLAUSE_LENGTH) : fault;
  return brief ?? causes[0]?.clause ?? summary;
}

/** @param {{ missed: number, requests: number }} counts */
function missedClause({ missed, requests }) {
  return `${count(missed)} of ${counted(requests, "request")} missed an SLO`;
}

/**
 * A clause for a period's requests. It claims no success where nothing could have missed.
 * @param {Digest} digest
 */
function tally({ requests, missed, sources }) {
  if (!sources.some(({ has_requests }) => has_requests)) return "no request has been reported";
  if (requests === 0) return "there were no requests";
  if (missed === 0 && !sources.some(({ has_slos }) => has_slos)) return `${counted(requests, "request")}, with no SLO to miss`;
  return missedClause({ missed, requests });
}

/**
 * Sentences on what the digest leaves out of the span.
 * @param {Digest} digest
 * @param {Span} span
 */
function gaps({ sources, omitted_incidents, unreadable_lines }, span) {
  const short = sources.flatMap(({ name, kind, since, notes }) => {
    if (since === null || Date.parse(since) <= span.since + MINUTE_MS) return [];
    const whose = sources.length > 1 ? `The ${kind} of ${name}` : kind === "record" ? "The record" : "The server's memory";
    return [[`${whose} reaches back to ${clockTime(since)}.`, ...notes].join(" ")];
  });
  return [
    ...short.slice(0, NAMED_ENGINES),
    ...(short.length > NAMED_ENGINES ? [`${short.length - NAMED_ENGINES} more begin late too.`] : []),
    ...(omitted_incidents > 0 ? [`Lesser incidents that are left out: ${count(omitted_incidents)}.`] : []),
    ...(unreadable_lines > 0 ? [`Damaged lines that were skipped: ${count(unreadable_lines)}.`] : []),
  ];
}

/**
 * What a row of misses shows of one cause.
 * @param {CauseCount} misses
 * @param {number} fullRequests the number that fills the width
 */
function causeMeter({ cause, clause, requests }, fullRequests) {
  const fill = make("i");
  fill.style.width = `${100 * requests / fullRequests}%`;
  return [make("code", cause), make("b.number", count(requests)), make("div.meter.bad", fill), make("small", clause)];
}

/**
 * @param {EngineEvent[]} events
 * @param {boolean} namesEngines
 */
function eventRows(events, namesEngines) {
  return events.map(({ at, engine, kind, message }) => make(
    "div.event",
    make("small.number", clockTime(at)),
    make(FAULT_EVENTS.includes(kind) ? "span.tag.bad" : "span.tag", kind),
    make("span", ...(namesEngines && engine !== "" ? [make("b", `${engine} `)] : []), message),
  ));
}

/**
 * A titled part of an incident, unless it would be empty.
 * @param {string} spec as for {@link make}
 * @param {string} title
 * @param {Node[]} children
 */
function titled(spec, title, children) {
  return children.length > 0 ? [make(spec, make("h3", title), ...children)] : [];
}

/**
 * @param {Incident} incident
 * @param {boolean} namesEngines
 */
function incidentBody({ causes, missed, remedies, best_change, worst, events, engines, tiers }, namesEngines) {
  const advice = [
    ...remedies.map((remedy) => make("p", remedy)),
    ...(best_change === null ? [] : [make("p.best", make("b", "Best change: "), best_change)]),
  ];
  const affected = terms(/** @type {[string, string][]} */ ([
    [engines.length === 1 ? "engine" : "engines", engines.join(", ")],
    [tiers.length === 1 ? "tier" : "tiers", tiers.join(", ")],
  ]).filter(([, names]) => names !== ""));
  const example = worst.slice(0, 1).map(({ id, explanation }) => make("p.dim", make("code", id), `: ${explanation}`));
  return make(
    "div.incident-body",
    ...titled("div", "Causes", causes.map((misses) => make("div.miss", ...causeMeter(misses, missed)))),
    ...titled("div.advice", "What to change", advice),
    ...titled("div.wide", "Worst requests", [...example, ...requestRows(worst, namesEngines)]),
    ...titled("div.wide", "Events", eventRows(events, namesEngines)),
    make("dl.wide", ...affected),
  );
}

/**
 * @param {Incident} incident
 * @param {boolean} namesEngines
 */
function incidentRow(incident, namesEngines) {
  const { began, ended, engines, missed, requests, is_steady, unrecovered } = incident;
  const down = unrecovered.length === 0 ? "" : `; ${engines.length > 1 ? `${someOf(unrecovered)} ` : ""}not ready again`;
  const lengthNs = 1e6 * (Date.parse(ended) - Date.parse(began));
  const summary = make(
    "summary",
    make("span.when", `${clockTime(began)} `, make("small", lengthNs < 1e9 ? "" : `for ${age(lengthNs)}`)),
    make("span", make("b", capitalised(incidentClause(incident))), make("small", is_steady ? " now and then" : "", namesEngines ? ` on ${someOf(engines)}` : "", down)),
    make("span.number", ...(missed > 0 ? [make("b.bad", count(missed)), ` of ${count(requests)} missed`] : [])),
  );
  return keyed(incidentKey(incident), make("details.incident", summary, incidentBody(incident, namesEngines)));
}

/**
 * Those that had a request or an incident. A watcher, which has only events, is not among them.
 * @param {Digest} digest
 */
function activeEngines({ engines, incidents }) {
  return engines.filter(({ name, requests }) => requests > 0 || incidents.some((incident) => incident.engines.includes(name)));
}

/**
 * The timeline, and a row for each incident.
 * @param {Digest} digest
 * @param {Span} span
 * @param {(incidents: Incident[]) => Incident[]} order
 * @param {(incident: Incident) => boolean} startsOpen
 */
function drawIncidents(digest, span, order, startsOpen) {
  const { incidents } = digest;
  const namesEngines = activeEngines(digest).length > 1;
  const rows = order(incidents).map((incident) => {
    const row = incidentRow(incident, namesEngines);
    row.toggleAttribute("open", startsOpen(incident));
    return row;
  });
  const number = incidents.length + digest.omitted_incidents;
  update("totals", `${number > 0 ? counted(number, "incident") : "no incidents"}; ${tally(digest)}`);
  update("incidents", ...rows);
  drawTimeline(digest, span);
}

/**
 * An engine's name and one figure.
 * @param {HTMLElement} element
 * @param {string} level
 * @param {string} name
 * @param {string} figure
 */
function tile(element, level, name, figure) {
  element.classList.add("tile");
  element.dataset.level = level;
  element.title = name;
  element.append(make("b", name), make("small", figure));
  return element;
}

byId("timeline").addEventListener("click", ({ target }) => {
  const key = /** @type {HTMLElement} */ (target).dataset.incident;
  const row = [...byId("incidents").querySelectorAll("details")].find(({ dataset }) => dataset.key === key);
  if (!row) return;
  row.open = true;
  row.querySelector("summary")?.focus();
  row.scrollIntoView({ block: "nearest" });
});
