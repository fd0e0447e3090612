// The section of an endpoint's page that shows its scaler: its groups, its GPUs and its decisions.

import { findPart, renderList, setTexts } from "./dom.js";
import { formatIfKnown, formats } from "./formats.js";
import { groupError, hasRolloutProblem } from "./health.js";

/**
 * These types are the parts of `GET /api/status` that the section uses. `/openapi.json` explains
 * each field.
 *
 * @import {Launch} from "./workers.js"
 *
 * @typedef {object} Scaling
 * @property {number} wanted
 * @property {string} reason
 * @property {number} load
 * @property {number} capacity
 * @property {number} waiting
 * @property {number} price_per_hour
 * @property {number | null} max_price_per_hour
 * @property {Group[]} groups
 * @property {Launch[]} launches
 * @property {{seconds_ago: number, text: string}[]} decisions The latest decisions, oldest first.
 * @property {GpuHolder[]} gpu_holders
 * @property {string | null} gpu_advice
 *
 * @typedef {object} GpuHolder A launch, of any endpoint, that has GPUs which this one lists.
 * @property {string | null} host
 * @property {string[]} gpus
 * @property {string} endpoint
 * @property {string} launch
 * @property {string} until
 * @property {number | null} seconds_left
 * @property {string | null} promised_to
 *
 * @typedef {object} Group
 * @property {string} name
 * @property {string} provider
 * @property {number} price
 * @property {number} max_workers
 * @property {number | null} capacity
 * @property {number | null} start_seconds
 * @property {number} launched
 * @property {number} failed
 * @property {number} dollars_spent
 * @property {string | null} last_failure
 * @property {string | null} last_output
 * @property {number | null} retry_in_seconds
 * @property {string | null} list_error
 * @property {string[]} host_errors
 * @property {Rollout | null} rollout
 *
 * @typedef {object} Rollout The replacement of a group's workers by those of a new definition.
 * @property {"proving" | "undecided" | "halted"} state
 * @property {string} reason
 * @property {boolean} can_roll_back
 * @property {string | null} last_output
 */

/** @type {(section: HTMLElement, scaling: Scaling) => void} */
export function drawScaling(section, scaling) {
  const budget = formatIfKnown(
    scaling.max_price_per_hour,
    (price) => ` of at most ${formats.dollars(price)}`,
  );
  setTexts(section, {
    reason: scaling.reason,
    wanted: formats.count(scaling.wanted),
    load: `${formats.count(scaling.load)} / ${formats.count(scaling.capacity)} tokens/s`,
    waiting: formats.count(scaling.waiting),
    price: formats.dollars(scaling.price_per_hour) + budget,
    gpuAdvice: scaling.gpu_advice,
  });

  const groups = new Map(scaling.groups.map((group) => [group.name, group]));
  renderList(findPart(section, "groups"), "group", groups, (element, group) => {
    drawGroup(element, group, scaling.launches);
  });
  drawDecisions(findPart(section, "decisions"), scaling.decisions);

  findPart(section, "gpus").hidden = scaling.gpu_holders.length === 0;
  const holders = new Map(scaling.gpu_holders.map((holder) => [holder.launch, holder]));
  renderList(findPart(section, "holders"), "gpu-holder", holders, drawGpuHolder);
}

/** @type {(element: HTMLElement, holder: GpuHolder) => void} */
function drawGpuHolder(element, holder) {
  let detail = "";
  if (holder.promised_to) {
    detail = `; ${holder.promised_to} is next`;
  } else if (holder.seconds_left) {
    detail = `, in ${formats.duration(Math.ceil(holder.seconds_left))} at the earliest`;
  }
  setTexts(element, {
    gpus: `GPU ${holder.gpus.join(", ")}${holder.host ? ` on ${holder.host}` : ""}`,
    endpoint: holder.endpoint,
    launch: holder.launch,
    until: `until ${holder.until}${detail}`,
  });
}

/**
 * Lists the scaler's decisions, newest first.
 * @type {(list: HTMLElement, decisions: Scaling["decisions"]) => void}
 */
function drawDecisions(list, decisions) {
  // A decision has no id. Its key is its text, plus an apostrophe for each earlier decision that
  // has the same text.
  const byKey = new Map();
  for (const decision of decisions) {
    let key = decision.text;
    while (byKey.has(key)) {
      key += "'";
    }
    byKey.set(key, decision);
  }
  const newestFirst = new Map([...byKey].reverse());
  renderList(list, "decision", newestFirst, (element, { seconds_ago, text }) => {
    setTexts(element, { age: `${formats.duration(seconds_ago)} ago`, text });
  });
}

/**
 * Draws the card of a group, which is one kind of worker that usher can start.
 * @type {(element: HTMLElement, group: Group, launches: Launch[]) => void}
 */
function drawGroup(element, group, launches) {
  const workers = launches.filter((launch) => launch.group === group.name).length;
  if (groupError(group)) {
    element.dataset.state = "unhealthy";
  } else if (hasRolloutProblem(group)) {
    element.dataset.state = "degraded";
  } else {
    element.dataset.state = workers > 0 ? "ready" : "stopped";
  }
  const { rollout } = group;
  const rolloutText = rollout && `The new definition is ${rollout.state}: ${rollout.reason}`;
  setTexts(element, {
    name: group.name,
    kind: `${group.provider} · ${formats.dollars(group.price)} per hour`,
    workers: `${formats.count(workers)} of at most ${formats.count(group.max_workers)}`,
    capacity: formatIfKnown(group.capacity, formats.count, "–"),
    start: formatIfKnown(group.start_seconds, formats.duration, "–"),
    failed: `${formats.count(group.failed)} of ${formats.count(group.launched)}`,
    spent: formats.dollars(group.dollars_spent),
    rollout: hasRolloutProblem(group) ? null : rolloutText,
    rolloutProblem: hasRolloutProblem(group) ? rolloutText : null,
    listError: group.list_error && `Its workers cannot be listed: ${group.list_error}`,
    failure: group.last_failure && `Last failure: ${group.last_failure}`,
    retry: formatIfKnown(group.retry_in_seconds, (wait) => `next try in ${formats.duration(wait)}`),
    output: group.last_output ?? rollout?.last_output ?? null,
  });
  const hostErrors = group.host_errors.filter((error) => error !== group.last_failure);
  const byText = new Map(hostErrors.map((error) => [error, error]));
  renderList(findPart(element, "hostErrors"), "host-error", byText, (line, error) => {
    line.textContent = `A host is avoided: ${error}`;
  });
}
