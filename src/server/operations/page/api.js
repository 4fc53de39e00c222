// What the page asks of its server.

const TIMEOUT_MS = 10_000;
/** For an answer that may come from a large record. */
const RECORD_TIMEOUT_MS = 120_000;
const KEY_ITEM = "stepwatch-api-key";
/** The routes may be nested under any path, with or without a final slash. */
const BASE_URL = location.origin + location.pathname.replace(/\/$/, "");

class Locked extends Error {}

/** @param {string} route */
async function get(route, timeoutMs = TIMEOUT_MS) {
  const key = sessionStorage.getItem(KEY_ITEM);
  // A header is a string of bytes, and the server compares them with the key's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  return fetch(`${BASE_URL}/${route}`, {
    headers: key === null ? {} : { Authorization: `Bearer ${bytes}` },
    signal: AbortSignal.timeout(timeoutMs),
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
 * @param {Record<string, string | null>} fields those that are null are left out
 */
function withQuery(route, fields) {
  const given = Object.entries(fields).flatMap(([name, value]) => (value === null ? [] : [[name, value]]));
  return given.length > 0 ? `${route}?${new URLSearchParams(given)}` : route;
}

/** @returns {Promise<EngineSummary[]>} */
async function fetchEngines() {
  return accepted(await get("debug/engines")).json();
}

/** @returns {Promise<Status[]>} */
async function fetchStatuses() {
  return accepted(await get("debug/statuses")).json();
}

/**
 * @param {string | null} engine
 * @returns {Promise<Overview | null>} null if the engine has just been forgotten
 */
async function fetchOverview(engine) {
  const response = await get(withQuery("debug/overview", { engine }));
  return response.status === 404 ? null : accepted(response).json();
}

/**
 * @param {number} seconds
 * @param {string | null} engine
 * @returns {Promise<Digest>}
 */
async function fetchDigest(seconds, engine) {
  return accepted(await get(withQuery("debug/digest", { last: String(seconds), engine }), RECORD_TIMEOUT_MS)).json();
}

/** @param {string | null} engine */
async function fetchTrace(engine) {
  return accepted(await get(withQuery("debug/trace", { engine }))).blob();
}

/** Another engine may serve only the monitor's routes. */
async function fetchHasApi() {
  return (await get("v1/models")).ok;
}

/**
 * @param {string} id
 * @param {string | null} arrived picks one of several requests with this id
 * @returns {Promise<RequestRecord | null>}
 */
async function fetchRequest(id, arrived) {
  // A browser resolves these two as paths, however they are encoded.
  if (id === "." || id === "..") {
    /** @type {RequestRecord[]} */
    const ended = await accepted(await get("debug/requests?last=10000")).json();
    const named = ended.filter((request) => request.id === id);
    const chosen = named.findLast((request) => arrived === null || request.arrived === arrived);
    return chosen ? { ...chosen, namesakes: named.filter((request) => request !== chosen).map((other) => other.arrived) } : null;
  }
  const response = await get(withQuery(`debug/requests/${encodeURIComponent(id)}`, { arrived }), RECORD_TIMEOUT_MS);
  return response.status === 404 ? null : accepted(response).json();
}
