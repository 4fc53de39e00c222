// The critical path, stacked over time.

const MIN_SPAN = 30;
const NARROWEST_TICK = 70;
const MARGIN = { left: 56, top: 8, bottom: 20 };

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {...(Node | string)} children
 */
function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/**
 * The round step between grid lines that covers `extent` in at most five.
 * @param {number} extent
 */
function gridStep(extent) {
  const decade = 10 ** Math.floor(Math.log10(extent / 5));
  return decade * ([1, 2, 5].find((factor) => factor * decade * 5 >= extent) ?? 10);
}

/** @param {Second} second */
function tooltip(second) {
  const parts = Object.entries(second.critical_path).filter(([, ns]) => ns > 0);
  return [
    `${second.steps} steps of ${second.rows.toFixed(1)} rows; slowest ${duration(second.slowest_ns)}`,
    ...parts.reverse().map(([part, ns]) => `${part}: ${duration(ns)}`),
  ].join("\n");
}

/** @param {Second[]} seconds of one kind of step, oldest first */
function drawChart(seconds) {
  const { width, height } = byId("chart").getBoundingClientRect();
  const latest = seconds.at(-1);
  drawLegend(latest?.critical_path ?? {});
  if (!latest) {
    const middle = { x: width / 2, y: height / 2, "text-anchor": "middle" };
    update("chart", shape("text", middle, "No steps of this kind in two minutes"));
    return;
  }

  const span = Math.max(MIN_SPAN, seconds[0].seconds_ago + 1);
  const tallest = Math.max(1e3, ...seconds.map((second) => total(second.critical_path)));
  const step = gridStep(tallest);
  const lines = Math.ceil(tallest / step);
  const pitch = (width - MARGIN.left) / span;
  const floor = height - MARGIN.bottom;
  const pixelsPerNs = (floor - MARGIN.top) / (lines * step);

  const grid = Array.from({ length: lines + 1 }, (_, line) => {
    const y = floor - line * step * pixelsPerNs;
    const label = duration(line * step).replace(/\.0+ /, " ");
    return [
      shape("line", { x1: MARGIN.left, x2: width, y1: y, y2: y }),
      shape("text", { x: MARGIN.left - 8, y: y + 4, "text-anchor": "end" }, label),
    ];
  });
  const tickStep = gridStep(Math.max(span, 5 * NARROWEST_TICK / pitch));
  const ticks = [0, 1, 2, 3, 4].map((tick) => tick * tickStep).filter((ago) => ago < span).map((ago) => {
    const place = { x: width - ago * pitch, y: height - 4, "text-anchor": ago === 0 ? "end" : "middle" };
    return shape("text", place, ago === 0 ? "now" : `${ago} s ago`);
  });
  const columns = seconds.map((second) => {
    const x = width - (second.seconds_ago + 1) * pitch;
    let y = floor;
    const blocks = Object.entries(second.critical_path).filter(([, ns]) => ns > 0).map(([part, ns]) => {
      y -= ns * pixelsPerNs;
      return shape("rect", { x, y, width: pitch * 0.86, height: ns * pixelsPerNs, fill: `var(--${part})` });
    });
    return shape("g", {}, shape("title", {}, tooltip(second)), ...blocks);
  });
  update("chart", ...grid.flat(), ...ticks, ...columns);
}

/** @param {Times} path */
function drawLegend(path) {
  const parts = Object.entries(path).filter(([, ns]) => ns > 0);
  update("legend", ...parts.map(([part, ns]) => make("span", swatch(part), part, make("b", duration(ns)))));
}
