// The requests of a period over time, with its incidents and its faults marked.

const MINUTE_MS = 60_000;
const HOUR_MS = 60 * MINUTE_MS;
const DAY_MS = 24 * HOUR_MS;
const TICK_STEPS_MS = [
  ...[1, 5, 15, 30].map((seconds) => seconds * 1000),
  ...[1, 2, 5, 10, 15, 30].map((minutes) => minutes * MINUTE_MS),
  ...[1, 2, 3, 6, 12].map((hours) => hours * HOUR_MS),
];
const MAX_TICKS = 9;
/** The kinds of event that are an incident by themselves. */
const FAULT_EVENTS = ["hang", "failure", "restart", "killed"];

/**
 * Puts an element at a stretch of time, as far as that lies in the span.
 * @param {HTMLElement} element
 * @param {Span} span
 * @param {number} start
 * @param {number} [end]
 */
function placeInTime(element, { since, until }, start, end) {
  const offset = (/** @type {number} */ time) => 100 * Math.min(1, Math.max(0, (time - since) / (until - since)));
  element.style.left = `${offset(start)}%`;
  if (end !== undefined) element.style.width = `${offset(end) - offset(start)}%`;
  return element;
}

/**
 * Labels at round times of the reader's zone.
 * @param {Span} span
 */
function ticks(span) {
  const roughStep = (span.until - span.since) / MAX_TICKS;
  const step = TICK_STEPS_MS.find((candidate) => candidate >= roughStep) ?? Math.ceil(roughStep / DAY_MS) * DAY_MS;
  const zone = new Date(span.until).getTimezoneOffset() * MINUTE_MS;
  const labels = [];
  // A label at the very edge would stick out.
  const margin = roughStep / 3;
  for (let time = Math.ceil((span.since + margin - zone) / step) * step + zone; time < span.until - margin; time += step) {
    const text = (time - zone) % DAY_MS === 0
      ? new Date(time).toLocaleDateString("en-GB", { day: "numeric", month: "short" })
      : new Date(time).toLocaleTimeString("en-GB", { timeStyle: step < MINUTE_MS ? "medium" : "short" });
    labels.push(placeInTime(make("small", text), span, time));
  }
  return labels;
}

/**
 * @param {Bucket} bucket
 * @param {number} mostRequests
 * @param {Span} span
 */
function column({ at, seconds, requests, missed, misses_by_cause }, mostRequests, span) {
  const misses = make("i");
  misses.style.height = `${100 * missed / requests}%`;
  const whole = make("div.column", ...(missed > 0 ? [misses] : []));
  whole.style.height = `${100 * requests / mostRequests}%`;
  const causes = Object.entries(misses_by_cause).map(([cause, number]) => `${cause}: ${count(number)}`);
  whole.title = [`${clockTime(at)}: ${count(missed)} of ${counted(requests, "request")} missed`, ...causes].join("\n");
  return placeInTime(whole, span, Date.parse(at), Date.parse(at) + 1000 * seconds);
}

/**
 * It stays the same while the incident goes on.
 * @param {Incident} incident
 */
function incidentKey({ began, is_steady }) {
  return `${began} ${is_steady}`;
}

/**
 * @param {Incident} incident
 * @param {Span} span
 */
function band(incident, span) {
  const { began, ended, summary, is_steady } = incident;
  const button = make(is_steady ? "button.band.steady" : "button.band");
  button.title = summary;
  button.dataset.incident = incidentKey(incident);
  // The rows below serve the keyboard.
  button.tabIndex = -1;
  return placeInTime(button, span, Date.parse(began), Date.parse(ended));
}

/**
 * @param {EngineEvent} event
 * @param {Span} span
 */
function faultMark({ at, engine, message }, span) {
  const mark = make("i.fault");
  mark.title = `${clockTime(at)} ${engine}: ${message}`;
  return placeInTime(mark, span, Date.parse(at));
}

/**
 * @param {Digest} digest
 * @param {Span} span
 */
function drawTimeline({ timeline, incidents, events, requests }, span) {
  if (requests === 0 && incidents.length === 0) {
    update("timeline");
    return;
  }
  const buckets = timeline.filter((bucket) => bucket.requests > 0);
  const most = Math.max(1, ...buckets.map((bucket) => bucket.requests));
  const faults = events.filter(({ kind }) => FAULT_EVENTS.includes(kind));
  const key = [
    ...(buckets.length > 0 ? [make("span", swatch("served"), `requests, up to ${count(most)} in ${age(1e9 * buckets[0].seconds)}`)] : []),
    ...(buckets.some(({ missed }) => missed > 0) ? [make("span", swatch("bad"), "missed an SLO")] : []),
    ...(incidents.length > 0 ? [make("span", swatch("band"), "incident")] : []),
    ...(faults.length > 0 ? [make("span", make("i.fault"), "fault")] : []),
  ];
  update(
    "timeline",
    make("div.bands", ...incidents.map((incident) => band(incident, span)), ...faults.map((event) => faultMark(event, span))),
    make("div.plot", ...buckets.map((bucket) => column(bucket, most, span))),
    make("div.axis", ...ticks(span)),
    make("div.legend", ...key),
  );
}
