// The request that the address names. It is asked for again and again, since it may yet arrive, end or be retried.

const idInput = /** @type {HTMLInputElement} */ (byId("id"));
/** The request's card is brought into view once it has been drawn. */
let isRevealDue = true;

function wantedRequest() {
  return { id: wanted("request") ?? "", arrived: wanted("arrived") };
}

/** @param {string} id */
function drawUnknownRequest(id) {
  update(
    "found",
    requestHeading(id, make("span.tag", "not found")),
    make(
      "p.dim",
      "It will appear here if it arrives. A server keeps its latest 10,000 requests until it stops, and with ",
      make("code", "--record"),
      " all that its record holds.",
    ),
  );
}

/**
 * A request that has been drawn stays, since it may be all that is left of it.
 * @param {string} reason
 */
function drawUnreadableRequest(reason) {
  const { id } = wantedRequest();
  if (id === "" || byId("found").hasChildNodes()) return;
  update("found", requestHeading(id), make("p.dim", `It could not be read (${reason}). Still trying.`));
}

async function showWantedRequest() {
  const asked = wantedRequest();
  if (asked.id === "") return;
  const request = await fetchRequest(asked.id, asked.arrived);
  if (JSON.stringify(asked) !== JSON.stringify(wantedRequest())) return;
  if (request) drawRequest(request);
  else drawUnknownRequest(asked.id);
  if (isRevealDue) revealRequest();
  isRevealDue = false;
}

function forgetRequest() {
  idInput.value = wantedRequest().id;
  update("found");
  isRevealDue = true;
}
