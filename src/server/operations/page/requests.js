// Lists of requests, and one request in full.

const LINKED_NAMESAKES = 8;

/** @type {Record<string, string>} */
const PART_MEANINGS = {
  intake: "being read, templated and tokenised",
  queued_batch: "waiting, because the batch was full",
  queued_memory: "waiting for KV pages or a state slot",
  queued_prompts: "waiting while steps prefilled other prompts",
  queued: "waiting for another reason",
  prefill: "in steps that prefilled its prompt",
  decode: "in decode steps",
  beside_prefill: "decoding in steps that also prefilled other prompts",
  preempted: "between a preemption and its next token",
  restart: "between a rank's failure and its next token",
  delivery: "handing on its last token",
  grammar: "waiting for its grammar or its mask",
  kv_transfer: "waiting for its KV cache from another machine",
};

/**
 * A client that retries may use an id again, so a request is known by its arrival too.
 * @param {{ id: string, arrived: string }} request
 */
function requestKey({ id, arrived }) {
  return `${id} ${arrived}`;
}

/** @param {RequestRecord} request */
function causeTag({ cause, outcome }) {
  return cause === null ? make("span.tag", outcome) : make("span.tag.bad", cause);
}

/**
 * A row for each request, and a legend of their parts.
 * @param {RequestRecord[]} requests
 * @param {boolean} namesEngines
 */
function requestRows(requests, namesEngines) {
  if (requests.length === 0) return [];
  const longest = Math.max(1, ...requests.map(({ e2e_ns }) => e2e_ns));
  const rows = requests.map((request) => keyed(requestKey(request), link(
    "a.request",
    { request: request.id, arrived: request.arrived },
    make("span.name", make("code", request.id), ...(namesEngines ? [make("small", ` ${request.engine}`)] : [])),
    causeTag(request),
    make("span.number", duration(request.e2e_ns)),
    strip(request.parts, longest),
    make("small.number", clockTime(request.arrived)),
  )));
  const parts = Object.keys(PART_MEANINGS).filter((part) => requests.some((request) => request.parts[part] > 0));
  return [...rows, make("div.legend", ...parts.map((part) => make("span", swatch(part), part)))];
}

/** @param {RequestRecord} request */
function partsTable({ parts, e2e_ns }) {
  const rows = Object.entries(parts).filter(([, ns]) => ns > 0).map(([part, ns]) => make(
    "tr",
    make("td", swatch(part), part),
    make("td.meaning.dim", PART_MEANINGS[part] ?? ""),
    make("td", duration(ns)),
    make("td.dim", `${(100 * ns / e2e_ns).toFixed(0)}%`),
  ));
  return make("table", make("tbody", ...rows));
}

/**
 * Its other causes, where its process was, and what to change, as far as it has them.
 * @param {RequestRecord} request
 */
function evidence({ causes, factor, stack, remedies }) {
  const others = causes.filter(({ cause }) => cause !== factor).map(({ cause, ns }) => `${cause}, for ${duration(ns)}`);
  return [
    ...(others.length > 0 ? [make("p.dim", `Also: ${others.join("; ")}.`)] : []),
    ...(stack === null ? [] : [make("pre.stack", stack.join("\n"))]),
    ...(remedies.length > 0 ? [make("p.remedy", make("b", "What to change: "), remedies.join(" "))] : []),
  ];
}

/**
 * Leads to the other requests that have this id.
 * @param {RequestRecord} request
 */
function namesakeNote({ id, namesakes = [] }) {
  if (namesakes.length === 0) return [];
  const links = namesakes.slice(-LINKED_NAMESAKES).flatMap((arrived, index) => [
    index === 0 ? " " : ", ",
    link("a.other", { request: id, arrived }, clockTime(arrived, { fractionalSecondDigits: 3 })),
  ]);
  const words = namesakes.length === 1 ? "Two requests have this id. The other arrived at" : "Several requests have this id. Others arrived at";
  return [make("p.namesakes", words, ...links, ".")];
}

/**
 * @param {string} id
 * @param {...Node} tags
 */
function requestHeading(id, ...tags) {
  return make("h3", make("code", id), ...tags, link("a.close", { request: null, arrived: null }, "Close"));
}

/** Brings the request's card into view. It takes the focus too, unless the reader is typing. */
function revealRequest() {
  if (!(document.activeElement instanceof HTMLInputElement)) byId("found").focus({ preventScroll: true });
  byId("found").scrollIntoView({ block: "nearest" });
}

/** @param {RequestRecord} request */
function drawRequest(request) {
  /** @param {number | null} ns */
  const ifAny = (ns) => (ns === null ? "–" : duration(ns));
  const facts = terms([
    ["engine", request.engine || "–"],
    ["arrived", clockTime(request.arrived)],
    ["outcome", request.outcome],
    ["missed", request.missed.join(", ") || "nothing"],
    ["first token", ifAny(request.ttft_ns)],
    ["longest gap", ifAny(request.max_itl_ns)],
    ["whole time", duration(request.e2e_ns)],
    ["prompt tokens", count(request.prompt_tokens)],
    ["of them cached", count(request.cached_tokens)],
    ["output tokens", count(request.output_tokens)],
  ]);
  if (request.draft_tokens > 0) {
    facts.push(...terms([["drafts accepted", `${count(request.accepted_tokens)} of ${count(request.draft_tokens)}`]]));
  }
  update(
    "found",
    requestHeading(request.id, causeTag(request), make("span.tag", `tier ${request.tier}`)),
    ...namesakeNote(request),
    make("p.explanation", request.explanation),
    ...evidence(request),
    bar(request.parts, request.e2e_ns),
    make("div.columns", partsTable(request), make("dl", ...facts)),
  );
}
