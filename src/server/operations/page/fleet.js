// Several engines at a glance.

const LEVELS = ["trouble", "warning", "healthy", "idle"];
const LISTED_ENGINES = 6;

/**
 * @param {string} spec as for {@link make}
 * @param {string} engine
 * @param {...(Node | string)} children
 */
function engineLink(spec, engine, ...children) {
  return keyed(engine, link(spec, { engine, request: null, arrived: null }, ...children));
}

/**
 * @param {Finding[]} verdicts
 * @returns {Finding}
 */
function fleetVerdict(verdicts) {
  const [troubled, warned, healthy] = LEVELS.map((level) => verdicts.filter((each) => each.level === level).length);
  const of = (/** @type {number} */ number) => `${number} of ${verdicts.length} engines`;
  const inTrouble = `${of(troubled)} ${troubled === 1 ? "is" : "are"} in trouble`;
  const needALook = `${of(warned)} ${warned === 1 ? "needs" : "need"} a look`;
  if (troubled > 0) return { level: "trouble", headline: inTrouble, details: warned > 0 ? [sentence(needALook)] : [] };
  if (warned > 0) return { level: "warning", headline: needALook, details: [] };
  if (healthy > 0) return { level: "healthy", headline: `none of ${verdicts.length} engines is in trouble`, details: [] };
  return { level: "idle", headline: "no engine is running steps", details: [] };
}

/**
 * @param {Status} status
 * @param {Finding} finding
 * @param {Digest | undefined} digest
 */
function engineTile({ engine, unready, load, absent }, { level, headline }, digest) {
  const missed = digest?.engines.find(({ name }) => name === engine)?.missed ?? 0;
  const activity = level === "idle" ? "idle" : absent.includes("load") ? "" : `${count(load.running)} running`;
  const figure = unready?.state ?? (missed > 0 ? `${count(missed)} missed` : activity);
  const element = tile(engineLink("a", engine), level, engine, figure);
  element.title = `${engine}: ${headline}`;
  return element;
}

/**
 * The engines in trouble are listed with why. Every engine has a tile, which keeps its place.
 * @param {Status[]} statuses
 * @param {Digest | undefined} digest
 * @returns {Finding} that of the whole fleet
 */
function drawFleet(statuses, digest) {
  const engines = statuses.map((status) => ({ status, finding: verdict(status, false) }));
  const severity = (/** @type {typeof engines[0]} */ { status, finding }) => 2 * LEVELS.indexOf(finding.level) + (status.unready ? 0 : 1);
  const alarming = engines.filter(({ finding }) => isAlarming(finding)).sort((a, b) => severity(a) - severity(b));
  const rows = alarming.slice(0, LISTED_ENGINES).map(({ status, finding }) => {
    const row = engineLink("a.alarm", status.engine, make("b", status.engine), make("span", capitalised(finding.headline)));
    row.dataset.level = finding.level;
    return row;
  });
  const unlisted = alarming.length - rows.length;
  update("alarms", ...rows, ...(unlisted > 0 ? [make("p.dim", `${unlisted} more ${unlisted === 1 ? "is" : "are"} marked below.`)] : []));
  update("engines", ...engines.map(({ status, finding }) => engineTile(status, finding, digest)));
  return fleetVerdict(engines.map(({ finding }) => finding));
}

/**
 * @param {EngineSummary[]} engines
 * @param {string | null} chosen
 */
function drawEngineChoice(engines, chosen) {
  const select = /** @type {HTMLSelectElement} */ (byId("engine"));
  const options = engines.map(({ name, ready }) => new Option(ready ? name : `${name} (not ready)`, name));
  update("engine", new Option(`All ${engines.length} engines`, ""), ...options);
  // Setting it would disturb a list that is open.
  if (select.value !== (chosen ?? "")) select.value = chosen ?? "";
  select.hidden = engines.length < 2;
}
