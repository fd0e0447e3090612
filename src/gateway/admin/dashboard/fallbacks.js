// The table of an endpoint's fallbacks: how much each is used, and what keeps it from serving.

import { drawMeter, findPart, renderList, setTexts } from "./dom.js";
import { formats } from "./formats.js";

/**
 * @typedef {object} Fallback One fallback, as `GET /api/status` has it.
 * @property {string} name
 * @property {boolean} hosted
 * @property {number} requests
 * @property {number | null} dollars_per_day
 * @property {number | null} dollars_today
 * @property {string | null} problem
 */

/**
 * Draws the fallbacks in their order of preference. The section is hidden if there are none.
 * @type {(section: HTMLElement, fallbacks: Fallback[]) => void}
 */
export function drawFallbacks(section, fallbacks) {
  section.hidden = fallbacks.length === 0;
  const byName = new Map(fallbacks.map((fallback) => [fallback.name, fallback]));
  renderList(findPart(section, "rows"), "fallback", byName, drawRow);
}

/** @type {(element: HTMLElement, fallback: Fallback) => void} */
function drawRow(element, fallback) {
  const { dollars_per_day: cap, dollars_today: spent } = fallback;
  element.dataset.state = fallback.problem ? "degraded" : "ready";
  setTexts(element, {
    name: fallback.name,
    kind: fallback.hosted ? "hosted API" : "endpoint",
    requests: formats.count(fallback.requests),
    spend: spendText(fallback),
    problem: fallback.problem,
  });
  const meter = findPart(element, "meter");
  meter.hidden = cap === null;
  drawMeter(meter, (spent ?? 0) / (cap ?? Infinity));
}

/**
 * Returns a text such as "$1.20 of $50.00", or "" for another endpoint, whose own prices apply.
 * @param {Fallback} fallback
 */
function spendText({ hosted, dollars_per_day: cap, dollars_today: spent }) {
  if (cap === null) return hosted ? "no daily cap" : "";
  return `${formats.spend(spent ?? 0)} of ${formats.spend(cap)}`;
}
