// The slowest requests, and one request in full. Its id is in the address, so a link leads to it.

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

/** @param {string} id */
function requestHash(id) {
  return `#${new URLSearchParams({ request: id })}`;
}

function wantedId() {
  return new URLSearchParams(location.hash.slice(1)).get("request") ?? "";
}

/**
 * @param {string} spec as for {@link make}
 * @param {string} id
 * @param {...(Node | string)} children
 */
function requestLink(spec, id, ...children) {
  const link = make(spec, ...children);
  link.setAttribute("href", requestHash(id));
  return link;
}

/** @param {RequestRecord} request */
function causeTag({ cause, outcome }) {
  return cause === null ? make("span.tag", outcome) : make("span.tag.bad", cause);
}

/** @param {Overview} overview */
function drawWorstRequests({ worst_requests }) {
  const longest = Math.max(1, ...worst_requests.map(({ e2e_ns }) => e2e_ns));
  const rows = worst_requests.map((request) => keyed(`${request.id} ${request.arrived}`, requestLink(
    "a.request",
    request.id,
    make("code", request.id),
    causeTag(request),
    make("span.number", duration(request.e2e_ns)),
    strip(request.parts, longest),
    make("small.number", clockTime(request.arrived)),
  )));
  update("worst", ...(rows.length > 0 ? rows : [make("p.dim", "None ended in the last minute.")]));

  const parts = Object.keys(PART_MEANINGS).filter((part) => worst_requests.some((request) => request.parts[part] > 0));
  update("parts-legend", ...parts.map((part) => make("span", swatch(part), part)));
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

/** @param {RequestRecord} request */
function drawRequest(request) {
  /** @param {number | null} ns */
  const ifAny = (ns) => (ns === null ? "–" : duration(ns));
  const facts = terms([
    ["engine", request.engine],
    ["arrived", clockTime(request.arrived)],
    ["outcome", request.outcome],
    ["tier", request.tier],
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
    make("h3", make("code", request.id), causeTag(request)),
    make("p.explanation", request.explanation),
    ...evidence(request),
    bar(request.parts, request.e2e_ns),
    make("div.columns", partsTable(request), make("dl", ...facts)),
  );
}

/** @param {string} id */
function drawUnknownRequest(id) {
  update(
    "found",
    make("h3", make("code", id), make("span.tag", "not found")),
    make(
      "p.dim",
      "This server keeps its latest 10,000 requests. If it was recording, ",
      make("code", "stepwatch why ID --record DIR"),
      " finds older ones, and those from before a restart.",
    ),
  );
}
