// Polls the server, says when it falls silent, and asks for its API key if it wants one.

/** A frozen server takes the connection and says nothing, so silence counts long before the timeout. */
const SILENCE_MS = 3000;
const TICK_MS = 50;
/** A question is followed by a rest this many times as long as its answer took, to spare the server. */
const REST_RATIO = 20;

const panels = /** @type {HTMLElement} */ (document.querySelector("main"));
const keyInput = /** @type {HTMLInputElement} */ (byId("key"));
/**
 * What the server last said, and when. It is of one engine if it has an overview, and otherwise of the fleet.
 * @type {{ statuses: Status[], overview: Overview | null, notes: string[], at: number } | undefined}
 */
let shown;
let headline = "";
let past = new PastPeriod(null);
/** Whether this page has seen another server at this address. */
let isSuccessor = false;
let hasApi = false;

function drawChosenChart() {
  const kind = /** @type {HTMLInputElement} */ (document.querySelector("#kinds :checked")).value;
  if (shown?.overview) drawChart(shown.overview.history.filter((second) => second.kind === kind));
}

/** @param {Overview} overview */
function drawEngine(overview) {
  for (const panel of [drawHeader, drawAbsent, drawSlos, drawMisses, drawLatencies, drawWorstRequests, drawRanks, drawSlowest]) {
    panel(overview);
  }
  drawChosenChart();
  return verdict(overview, isSuccessor);
}

function draw() {
  if (!shown || document.body.classList.contains("stale")) return;
  const { statuses, overview, notes } = shown;
  const { digest } = past;
  const now = Date.parse(statuses[0].now);
  const awaitedOn = overview?.awaits_reports_on ?? null;
  document.body.dataset.view = overview === null ? "fleet" : awaitedOn === null ? "engine" : "empty";
  panels.hidden = false;

  const present = overview ? drawEngine(overview) : drawFleet(statuses, digest);
  const isResting = present.level === "idle" && statuses.every(({ load }) => load.running + load.waiting === 0);
  const isIdle = isResting && !overview?.unready;
  const finding = withLatestIncident(present, digest, now, isIdle);
  headline = finding.headline;
  drawFinding({ ...finding, details: [...notes, ...finding.details] });
  drawHistory(past, now, isResting);

  const hasNoPast = digest ? digest.requests + digest.incidents.length === 0 : past.problem !== "";
  byId("welcome").hidden = !(overview && isIdle && hasNoPast);
  drawWelcome(hasApi);
  if (awaitedOn !== null) drawHowToConnect(awaitedOn);
}

/**
 * The last figures stay, since they may be all that is left of an incident.
 * @param {string} reason
 */
function showSilence(reason) {
  const details = [`Still trying (${reason}).`];
  if (shown) details.unshift(`The figures below are stale. At ${clockTime(shown.at)} it said: ${headline}.`);
  drawFinding({ level: "trouble", headline: "the server does not answer", details });
  byId("welcome").hidden = true;
  document.body.classList.add("stale");
}

/** @param {unknown} error */
function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {unknown} error */
function showProblem(error) {
  if (!(error instanceof Locked)) {
    showSilence(messageOf(error));
    return;
  }
  shown = undefined;
  byId("unlock").hidden = false;
  byId("finding").hidden = true;
  panels.hidden = true;
  update("key-problem", error.message);
  keyInput.select();
}

async function refresh() {
  const asked = wanted("engine");
  const engines = await fetchEngines();
  const isKnown = engines.some(({ name }) => name === asked);
  const chosen = isKnown && engines.length > 1 ? asked : null;
  const overview = chosen !== null || engines.length === 1 ? await fetchOverview(chosen) : null;
  const statuses = overview ? [overview] : await fetchStatuses();
  const isNewServer = statuses[0].started !== shown?.statuses[0].started;
  if (isNewServer) hasApi = await fetchHasApi();
  if (asked !== wanted("engine")) return;

  isSuccessor ||= isNewServer && shown !== undefined;
  // A step that is open would otherwise stay, beside another engine's.
  if (isNewServer || overview?.engine !== shown?.overview?.engine) byId("slowest").replaceChildren();
  if (isNewServer || chosen !== past.engine) {
    past = new PastPeriod(chosen);
    hurryHistory();
    hurryRequest();
  }
  const notes = asked === null || isKnown ? [] : [`No engine is called “${asked}” now.`];
  shown = { statuses, overview, notes, at: Date.now() };
  document.body.classList.remove("stale");
  drawEngineChoice(engines, chosen);
  draw();
}

async function refreshOrShowSilence() {
  const silence = setTimeout(showSilence, SILENCE_MS, "no reply yet");
  await refresh().catch(showProblem);
  clearTimeout(silence);
}

async function refreshHistory() {
  if (!shown) return;
  const asked = past;
  asked.problem = await asked.load().then(() => "", (error) => `The history could not be read (${messageOf(error)}).`);
  draw();
}

async function refreshRequest() {
  if (shown) await showWantedRequest().catch((error) => drawUnreadableRequest(messageOf(error)));
}

/**
 * Runs a task again and again, unless the page is out of sight or waits for a key.
 * @param {() => Promise<void>} task
 * @param {number} minRestMs
 * @param {number} maxRestMs
 * @returns {() => void} makes it run as soon as it can
 */
function repeat(task, minRestMs, maxRestMs) {
  let dueAt = 0;
  async function tick() {
    const started = performance.now();
    if (started >= dueAt && !document.hidden && byId("unlock").hidden) {
      dueAt = Infinity;
      await task();
      const ended = performance.now();
      dueAt = Math.min(dueAt, ended + Math.min(maxRestMs, Math.max(minRestMs, REST_RATIO * (ended - started))));
    }
    setTimeout(tick, TICK_MS);
  }
  setTimeout(tick);
  return () => {
    dueAt = 0;
  };
}

const hurryRefresh = repeat(refreshOrShowSilence, 1000, 2000);
const hurryHistory = repeat(refreshHistory, 5000, 300_000);
const hurryRequest = repeat(refreshRequest, 1000, 30_000);

/** @param {HashChangeEvent} event */
function followAddress({ oldURL }) {
  const before = new URLSearchParams(new URL(oldURL).hash.slice(1));
  const hasChanged = (/** @type {Choice} */ choice) => before.get(choice) !== wanted(choice);
  if (hasChanged("request") || hasChanged("arrived")) {
    forgetRequest();
    hurryRequest();
  }
  if (hasChanged("last")) hurryHistory();
  if (hasChanged("engine")) {
    scrollTo(0, 0);
    hurryRefresh();
  } else {
    draw();
  }
}

async function downloadTrace() {
  const anchor = document.createElement("a");
  anchor.href = URL.createObjectURL(await fetchTrace(past.engine));
  anchor.download = "stepwatch-trace.json";
  anchor.click();
  URL.revokeObjectURL(anchor.href);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY_ITEM, keyInput.value.trim());
  byId("unlock").hidden = true;
  hurryRefresh();
});
byId("find").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = address({ request: idInput.value.trim() || null, arrived: null });
  isRevealDue = true;
  hurryRequest();
});
byId("engine").addEventListener("change", ({ target }) => {
  location.hash = address({ engine: /** @type {HTMLSelectElement} */ (target).value || null, request: null, arrived: null });
});
byId("download").addEventListener("click", () => downloadTrace().catch(showProblem));
byId("kinds").addEventListener("change", drawChosenChart);
addEventListener("hashchange", followAddress);
addEventListener("resize", drawChosenChart);
forgetRequest();
