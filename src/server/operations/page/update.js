// Redraws by changing only what differs, so that a refresh leaves the focus, a selection and an
// open row as they were.

/**
 * Marks a row of a list, which is then matched by its key and not by its place.
 * @param {string} key
 * @param {HTMLElement} row
 */
function keyed(key, row) {
  row.dataset.key = key;
  return row;
}

/**
 * Makes an element's children look like `children`.
 * @param {string} id
 * @param {...(Node | string)} children
 */
function update(id, ...children) {
  updateChildren(byId(id), children.map((child) => (typeof child === "string" ? new Text(child) : child)));
}

/**
 * @param {Node} parent
 * @param {Node[]} wanted
 */
function updateChildren(parent, wanted) {
  const before = [...parent.childNodes];
  const unmatched = Map.groupBy(before, identity);
  const nodes = wanted.map((fresh) => {
    const old = unmatched.get(identity(fresh))?.shift();
    return old ? patch(old, fresh) : fresh;
  });
  for (const old of [...unmatched.values()].flat()) {
    if (isInUse(old)) nodes.splice(before.indexOf(old), 0, old);
    else old.remove();
  }

  // Moving an element takes its focus, so the others are moved around it.
  /** @type {Node | null} */
  let next = null;
  for (const node of nodes.reverse()) {
    const isPlaced = node.parentNode === parent && node.nextSibling === next;
    if (!isPlaced && !node.contains(document.activeElement)) parent.insertBefore(node, next);
    next = node;
  }
}

/** @param {Node} node */
function identity(node) {
  return `${node.nodeName} ${node instanceof HTMLElement ? node.dataset.key : ""}`;
}

/**
 * A row of the class `held` stays while it is open or has the focus, even when it has dropped off its list.
 * @param {Node} node
 */
function isInUse(node) {
  return node instanceof HTMLElement && node.matches(".held:is([open], :focus-within)");
}

/**
 * Whether a row is open is the reader's choice, once the row is there.
 * @param {Node} old
 * @param {Node} fresh
 */
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return old;
  if (old instanceof Element && fresh instanceof Element) {
    for (const name of old.getAttributeNames()) {
      if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (name !== "open") old.setAttribute(name, value);
    }
    updateChildren(old, [...fresh.childNodes]);
  } else {
    old.nodeValue = fresh.nodeValue;
  }
  return old;
}
