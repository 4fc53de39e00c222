// Polls the server, says when it falls silent, and asks for its API key if it wants one.

const REFRESH_MS = 1000;
/** A frozen server takes the connection and says nothing, so silence counts long before the timeout. */
const SILENCE_MS = 3000;

const panels = /** @type {HTMLElement} */ (document.querySelector("main"));
const keyInput = /** @type {HTMLInputElement} */ (byId("key"));
const idInput = /** @type {HTMLInputElement} */ (byId("id"));
const engineSelect = /** @type {HTMLSelectElement} */ (byId("engine"));
/**
 * What the server last said, and when.
 * @type {{ overview: Overview, finding: Finding, at: number } | undefined}
 */
let shown;
/** Whether this page has seen another server at this address. */
let isSuccessor = false;
let routes = { hasHealth: false, hasApi: false };
/** Whether the wanted request has yet to be asked for, or was still running. */
let isRequestOpen = true;

function drawChosenChart() {
  const kind = /** @type {HTMLInputElement} */ (document.querySelector("#kinds :checked")).value;
  if (shown) drawChart(shown.overview.history.filter((second) => second.kind === kind));
}

/**
 * @param {Overview} overview
 * @param {Unready | null} unready
 */
function show(overview, unready) {
  const finding = verdict(overview.finding, unready, warnings(overview, isSuccessor));
  shown = { overview, finding, at: Date.now() };
  const isIdle = !unready && overview.finding.level === "idle" && overview.load.running + overview.load.waiting === 0;
  byId("welcome").hidden = !isIdle;
  byId("finding").hidden = false;
  panels.hidden = false;
  document.body.classList.remove("stale");

  drawFinding(finding);
  drawAbsent(overview);
  drawWelcome(routes.hasApi);
  for (const panel of [drawHeader, drawSlos, drawMisses, drawLatencies, drawWorstRequests, drawRanks, drawSlowest]) {
    panel(overview);
  }
  drawChosenChart();
}

/**
 * The last figures stay, since they may be all that is left of an incident.
 * @param {string} reason
 */
function showSilence(reason) {
  const details = [`Still trying (${reason}).`];
  if (shown) details.unshift(`The figures below are stale. At ${clockTime(shown.at)} it said: ${shown.finding.headline}.`);
  drawFinding({ level: "trouble", headline: "the server does not answer", details });
  byId("finding").hidden = false;
  byId("welcome").hidden = true;
  document.body.classList.add("stale");
}

/** @param {unknown} error */
function showProblem(error) {
  const message = error instanceof Error ? error.message : String(error);
  if (!(error instanceof Locked)) {
    showSilence(message);
    return;
  }
  byId("unlock").hidden = false;
  byId("finding").hidden = true;
  panels.hidden = true;
  update("key-problem", message);
  keyInput.select();
}

/** Rows that are open or focused would otherwise stay, beside another engine's. */
function forgetEngine() {
  for (const id of ["misses", "worst", "slowest", "found"]) byId(id).replaceChildren();
  isRequestOpen = true;
}

async function showWantedRequest() {
  const id = wantedId();
  isRequestOpen = true;
  const request = id === "" ? null : await fetchRequest(id);
  if (id !== wantedId()) return;
  isRequestOpen = request?.outcome === "running";
  if (request) drawRequest(request);
  else if (id !== "") drawUnknownRequest(id);
  else update("found");
}

/**
 * Lists the engines, and gives the name of the chosen one.
 * @param {EngineSummary[]} engines
 */
function chooseEngine(engines) {
  const chosen = engines.find(({ name }) => name === engineSelect.value) ?? engines[0];
  const options = engines.map(({ name, ready, health }) => new Option(ready ? name : `${name} (${health})`, name));
  update("engine", ...options);
  engineSelect.value = chosen.name;
  engineSelect.hidden = engines.length < 2;
  return chosen.name;
}

async function refresh() {
  const engine = chooseEngine(await fetchEngines());
  const overview = await fetchOverview(engine);
  if (overview.started !== shown?.overview.started) {
    routes = await fetchRoutes();
    isSuccessor = shown !== undefined;
  }
  if (shown && (overview.started !== shown.overview.started || engine !== shown.overview.engine)) forgetEngine();
  show(overview, routes.hasHealth ? await fetchUnready(engine) : null);
  if (isRequestOpen) await showWantedRequest();
}

async function poll() {
  // While the form waits for a key, asking again would only be refused.
  const isPaused = document.hidden || !byId("unlock").hidden;
  if (!isPaused) {
    const silence = setTimeout(showSilence, SILENCE_MS, "no reply yet");
    await refresh().catch(showProblem);
    clearTimeout(silence);
  }
  setTimeout(poll, isPaused ? REFRESH_MS / 10 : REFRESH_MS);
}

async function goToRequest() {
  idInput.value = wantedId();
  byId("found").replaceChildren();
  await showWantedRequest().catch(showProblem);
  byId("found").scrollIntoView({ block: "nearest" });
}

async function downloadTrace() {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await fetchTrace(engineSelect.value));
  link.download = "stepwatch-trace.json";
  link.click();
  URL.revokeObjectURL(link.href);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY_ITEM, keyInput.value.trim());
  byId("unlock").hidden = true;
});
byId("find").addEventListener("submit", (event) => {
  event.preventDefault();
  const id = idInput.value.trim();
  if (id === wantedId()) goToRequest();
  else location.hash = requestHash(id);
});
byId("download").addEventListener("click", () => downloadTrace().catch(showProblem));
engineSelect.addEventListener("change", () => refresh().catch(showProblem));
byId("kinds").addEventListener("change", drawChosenChart);
addEventListener("hashchange", goToRequest);
addEventListener("resize", drawChosenChart);
idInput.value = wantedId();
poll();
