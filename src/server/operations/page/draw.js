// Small pieces that the panels share. Strings become text nodes, never markup.

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @param {string} spec a tag and its classes, as in "span.number.bad"
 * @param {...(Node | string)} children
 */
function make(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.className = classes.join(" ");
  element.append(...children);
  return element;
}

/** @param {number} ns */
function duration(ns) {
  if (ns === 0) return "0";
  const [size, unit] = ns >= 999.5e6 ? [1e9, "s"] : ns >= 999.5e3 ? [1e6, "ms"] : [1e3, "µs"];
  const value = ns / size;
  return `${value.toFixed(value < 9.995 ? 2 : value < 99.95 ? 1 : 0)} ${unit}`;
}

/**
 * A long time, in one whole unit.
 * @param {number} ns
 */
function age(ns) {
  const seconds = Math.floor(ns / 1e9);
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 2 * 3600) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 2 * 86_400) return `${Math.floor(seconds / 3600)} h`;
  return `${Math.floor(seconds / 86_400)} days`;
}

const clock = { alwaysDates: false };

/**
 * In the reader's time zone, with the day unless it is today.
 * @param {string | number} time
 * @param {Intl.DateTimeFormatOptions} [more]
 */
function clockTime(time, more) {
  const date = new Date(time);
  const isToday = !clock.alwaysDates && date.toDateString() === new Date().toDateString();
  const day = isToday ? {} : /** @type {const} */ ({ day: "numeric", month: "short" });
  return date.toLocaleString("en-GB", { ...day, hour: "2-digit", minute: "2-digit", second: "2-digit", ...more });
}

/** @param {number} number */
function count(number) {
  return number.toLocaleString("en");
}

/**
 * @param {number} number
 * @param {string} noun
 */
function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

/** @param {string} clause */
function capitalised(clause) {
  return clause.charAt(0).toUpperCase() + clause.slice(1);
}

/** @param {string} clause */
function sentence(clause) {
  return `${capitalised(clause)}.`;
}

/** @param {number} share */
function percent(share) {
  return `${Math.floor(share * 1000 + 1e-9) / 10}%`;
}

/** @param {Times} times */
function total(times) {
  return Object.values(times).reduce((sum, ns) => sum + ns, 0);
}

/** @param {string} part */
function swatch(part) {
  const square = make("i.swatch");
  square.style.background = `var(--${part})`;
  return square;
}

/**
 * A horizontal stack. The style sheet hides what of a label has no room.
 * @param {Times} times
 * @param {number} fullNs the time that fills the width
 */
function bar(times, fullNs) {
  const segments = Object.entries(times).filter(([, ns]) => ns > 0).map(([part, ns]) => {
    const segment = make(`span.${part}`, make("b", part), make("b", duration(ns)));
    segment.style.width = `${100 * ns / fullNs}%`;
    segment.style.background = `var(--${part})`;
    segment.title = `${part}: ${duration(ns)}`;
    return segment;
  });
  return make("div.bar", ...segments);
}

/**
 * A thin {@link bar}, without labels.
 * @param {Times} times
 * @param {number} fullNs
 */
function strip(times, fullNs) {
  const thin = bar(times, fullNs);
  thin.classList.add("thin");
  for (const segment of thin.children) segment.replaceChildren();
  return thin;
}

/** @param {[string, string][]} pairs names and values, for a `dl` */
function terms(pairs) {
  return pairs.map(([name, value]) => make("div", make("dt", name), make("dd", value)));
}

/** @param {Finding} finding */
function drawFinding({ level, headline, details }) {
  byId("finding").hidden = false;
  byId("finding").dataset.level = level;
  update("headline", headline);
  update("details", details.join(" "));
  document.title = level === "idle" || level === "healthy" ? "stepwatch" : `${headline} – stepwatch`;
}
