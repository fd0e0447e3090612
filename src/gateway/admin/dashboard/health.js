// Decides how healthy an endpoint looks. Every page asks here, so that they all agree.

/**
 * @import {Endpoint} from "./endpoint.js"
 * @import {Group} from "./scaling.js"
 *
 * @typedef {object} Health
 * @property {string} state The word to show.
 * @property {string} reason
 * @property {Look} look
 * @property {number} rank The place in the order from worst, which is 0, to best.
 * @property {boolean} isTrouble Whether an operator should look at the endpoint.
 *
 * @typedef {"unhealthy" | "degraded" | "starting" | "ready" | "stopped"} Look
 *   The value of `data-state` that gives a state its colour and its mark.
 */

/**
 * The look of each state, worst first.
 * @type {Map<string, Look>}
 */
const LOOKS = new Map([
  ["down", "unhealthy"],
  ["stuck", "unhealthy"],
  ["failing", "unhealthy"],
  ["degraded", "degraded"],
  ["unknown", "degraded"],
  ["starting", "starting"],
  ["ok", "ready"],
  ["idle", "stopped"],
]);
const STATES = [...LOOKS.keys()];

/**
 * Returns the gateway's verdict on an endpoint. A good verdict becomes "degraded" if a group, a
 * worker or a fallback needs an operator, even though no request has suffered yet.
 * @type {(endpoint: Endpoint) => Health}
 */
export function healthOf(endpoint) {
  const { health } = endpoint;
  const verdict = describe(LOOKS.has(health.state) ? health.state : "unknown", health.reason);
  if (verdict.isTrouble) return verdict;
  const reason = groupTrouble(endpoint) ?? workerTrouble(endpoint) ?? fallbackTrouble(endpoint);
  return reason ? describe("degraded", reason) : verdict;
}

/** @param {Endpoint} endpoint */
function groupTrouble({ scaling }) {
  const group = scaling?.groups.find((group) => groupError(group) || hasRolloutProblem(group));
  if (!group) return undefined;
  return groupError(group)
    ? `Group ${group.name} is failing: ${groupError(group)}`
    : `The rollout of group ${group.name} is ${group.rollout?.state}.`;
}

/** @param {Endpoint} endpoint */
function workerTrouble({ workers }) {
  const worker = workers.find((worker) => worker.lacks.length > 0);
  return worker && `Worker ${worker.name} keeps answering 404 for ${worker.lacks[0]}.`;
}

/** @param {Endpoint} endpoint */
function fallbackTrouble({ fallbacks }) {
  const fallback = fallbacks.find((fallback) => fallback.problem);
  return fallback && `Fallback ${fallback.name} has a problem: ${fallback.problem}`;
}

/** @type {(state: string, reason: string) => Health} */
function describe(state, reason) {
  const look = LOOKS.get(state) ?? "degraded";
  const isTrouble = look === "unhealthy" || look === "degraded";
  return { state, reason, look, rank: STATES.indexOf(state), isTrouble };
}

/**
 * Returns the endpoints that are in trouble, worst first.
 * @param {Endpoint[]} endpoints
 */
export function troubledEndpoints(endpoints) {
  return endpoints
    .map((endpoint) => ({ name: endpoint.name, health: healthOf(endpoint) }))
    .filter(({ health }) => health.isTrouble)
    .sort((a, b) => a.health.rank - b.health.rank);
}

/**
 * Returns why a group's workers cannot all be listed or started, or `null` if they can.
 * @param {Group} group
 */
export function groupError(group) {
  return group.list_error ?? group.last_failure ?? group.host_errors.at(0) ?? null;
}

/**
 * Tells whether the rollout of a group's new definition needs an operator.
 * @param {Group} group
 */
export function hasRolloutProblem({ rollout }) {
  return rollout?.state === "halted" || rollout?.state === "undecided";
}
