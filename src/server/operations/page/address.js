// What is chosen stands in the address, so that a link leads to it.

/** @typedef {"engine" | "last" | "request" | "arrived"} Choice */

/** @param {Choice} choice */
function wanted(choice) {
  return new URLSearchParams(location.hash.slice(1)).get(choice);
}

/**
 * The present address with some choices changed. Null takes one out.
 * @param {Partial<Record<Choice, string | null>>} changes
 */
function address(changes) {
  const choices = new URLSearchParams(location.hash.slice(1));
  for (const [choice, value] of Object.entries(changes)) {
    if (value === null) choices.delete(choice);
    else choices.set(choice, value);
  }
  return `#${choices}`;
}

/**
 * @param {string} spec as for {@link make}
 * @param {Partial<Record<Choice, string | null>>} changes
 * @param {...(Node | string)} children
 */
function link(spec, changes, ...children) {
  const anchor = make(spec, ...children);
  anchor.setAttribute("href", address(changes));
  return anchor;
}
