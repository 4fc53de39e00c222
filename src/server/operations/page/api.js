// What the page asks of its server.

const TIMEOUT_MS = 10_000;
const KEY_ITEM = "stepwatch-api-key";
/** The routes may be nested under any path, with or without a final slash. */
const BASE_URL = location.origin + location.pathname.replace(/\/$/, "");

class Locked extends Error {}

/** @param {string} route */
async function get(route) {
  const key = sessionStorage.getItem(KEY_ITEM);
  // A header is a string of bytes, and the server compares them with the key's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  return fetch(`${BASE_URL}/${route}`, {
    headers: key === null ? {} : { Authorization: `Bearer ${bytes}` },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
}

/** @param {Response} response */
function accepted(response) {
  if (response.status === 401) throw new Locked(sessionStorage.getItem(KEY_ITEM) === null ? "" : "That key was refused.");
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response;
}

/**
 * @param {string} route
 * @param {string} engine
 */
function ofEngine(route, engine) {
  return `${route}?${new URLSearchParams({ engine })}`;
}

/** @returns {Promise<EngineSummary[]>} */
async function fetchEngines() {
  return accepted(await get("debug/engines")).json();
}

/**
 * @param {string} engine
 * @returns {Promise<Overview>}
 */
async function fetchOverview(engine) {
  return accepted(await get(ofEngine("debug/overview", engine))).json();
}

/** @param {string} engine */
async function fetchTrace(engine) {
  return accepted(await get(ofEngine("debug/trace", engine))).blob();
}

/** Another engine may serve only the monitor's routes. */
async function fetchRoutes() {
  const [health, models] = await Promise.all([get("health"), get("v1/models")]);
  return { hasHealth: health.status !== 404, hasApi: models.ok };
}

/**
 * @param {string} engine
 * @returns {Promise<Unready | null>}
 */
async function fetchUnready(engine) {
  const health = await get(ofEngine("health", engine));
  const reason = (await health.text()).trim();
  return health.status === 503 ? { reason, isLive: (await get("live")).status !== 503 } : null;
}

/**
 * @param {string} id
 * @returns {Promise<RequestRecord | null>}
 */
async function fetchRequest(id) {
  // A browser resolves these two as paths, however they are encoded.
  if (id === "." || id === "..") {
    /** @type {RequestRecord[]} */
    const ended = await accepted(await get("debug/requests?last=10000")).json();
    return ended.findLast((request) => request.id === id) ?? null;
  }
  const response = await get(`debug/requests/${encodeURIComponent(id)}`);
  return response.status === 404 ? null : accepted(response).json();
}
