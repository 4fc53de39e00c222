// The last hour or day, as the server sums it up.

/** @type {Record<string, { seconds: number, words: string }>} */
const PERIODS = { "1h": { seconds: 3600, words: "hour" }, "24h": { seconds: 86_400, words: "day" } };
/** While the last hour is quiet, the day is searched for incidents this often. */
const DAY_CHECK_MS = 300_000;
/** Less of a period than this would have too few columns. */
const MIN_SHOWN_SHARE = 1 / 6;

/** What is known of the past of one engine, or of all. */
class PastPeriod {
  /** @param {string | null} engine */
  constructor(engine) {
    this.engine = engine;
    /** The period that is shown while the address names none. */
    this.usual = "1h";
    this.dayCheckedAt = -Infinity;
    /** @type {{ period: string, digest: Digest } | undefined} */
    this.loaded = undefined;
    this.problem = "";
  }

  get period() {
    const asked = wanted("last") ?? "";
    return Object.hasOwn(PERIODS, asked) ? asked : this.usual;
  }

  get digest() {
    return this.loaded?.period === this.period ? this.loaded.digest : undefined;
  }

  /** A quiet hour gives way to the day if that has incidents, since they are what a reader has come for. */
  async load() {
    const period = this.period;
    const digest = await fetchDigest(PERIODS[period].seconds, this.engine);
    const isQuietHour = wanted("last") === null && period === "1h" && digest.incidents.length === 0;
    if (isQuietHour && Date.now() - this.dayCheckedAt > DAY_CHECK_MS) {
      const day = await fetchDigest(PERIODS["24h"].seconds, this.engine);
      this.dayCheckedAt = Date.now();
      if (day.incidents.length > 0) {
        this.usual = "24h";
        this.loaded = { period: "24h", digest: day };
        return;
      }
    }
    this.loaded = { period, digest };
  }
}

/** @param {Incident[]} incidents */
function newestFirst(incidents) {
  return incidents.toSorted((a, b) => Date.parse(b.ended) - Date.parse(a.ended));
}

/**
 * Adds the latest incident to a finding that has nothing more urgent to say. It takes an idle engine's headline.
 * @param {Finding} finding
 * @param {Digest | undefined} digest
 * @param {number} now
 * @param {boolean} isIdle
 * @returns {Finding}
 */
function withLatestIncident(finding, digest, now, isIdle) {
  const [latest] = newestFirst(digest?.incidents ?? []);
  if (!latest || finding.level === "trouble") return finding;
  const agoMs = Math.max(0, now - Date.parse(latest.ended));
  const ago = `${age(1e6 * agoMs)} ago`;
  const clause = latest.missed > 0 ? `${missedClause(latest)} ${ago}: ${incidentClause(latest)}` : `${ago}, ${incidentClause(latest)}`;
  if (!isIdle) return { ...finding, details: [...finding.details, sentence(clause)] };
  const details = [sentence(finding.headline), ...finding.details];
  return { level: agoMs < HOUR_MS ? "warning" : "idle", headline: clause, details };
}

/**
 * The part of the span that the server knows of, so that a young server's timeline is not mostly blank.
 * @param {Digest} digest
 * @param {Span} span
 * @returns {Span}
 */
function coveredPart({ sources, timeline, incidents }, { since, until }) {
  const starts = [...sources.flatMap((source) => source.since ?? []), ...timeline.map(({ at }) => at), ...incidents.map(({ began }) => began)];
  const latestStart = until - MIN_SHOWN_SHARE * (until - since);
  return { since: Math.max(since, Math.min(latestStart, ...starts.map(Date.parse))), until };
}

/**
 * @param {PastPeriod} past
 * @param {number} now
 * @param {boolean} opensLatest
 */
function drawHistory({ period, digest, problem }, now, opensLatest) {
  const choices = Object.entries(PERIODS).map(([last, { words }]) => {
    const choice = link("a", { last }, `last ${words}`);
    choice.ariaCurrent = String(last === period);
    return choice;
  });
  update("periods", ...choices);
  if (!digest) {
    update("totals", problem === "" ? "reading…" : "");
    update("timeline");
    update("incidents");
    update("reach", problem);
    return;
  }
  const span = { since: now - 1000 * PERIODS[period].seconds, until: now };
  const [latest] = newestFirst(digest.incidents);
  drawIncidents(digest, coveredPart(digest, span), newestFirst, (incident) => opensLatest && incident === latest);
  update("reach", problem === "" ? gaps(digest, span).join(" ") : problem);
}
