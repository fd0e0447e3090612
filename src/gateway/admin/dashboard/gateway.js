// What every page shows about the gateway itself: the notices at the top, and the facts at the end.

import { byId, findPart, renderList, setTexts } from "./dom.js";
import { formats, joinParts } from "./formats.js";
import { groupError, hasRolloutProblem } from "./health.js";

/**
 * These types are the parts of `GET /api/status` that this file uses. `/openapi.json` explains each
 * field.
 *
 * @import {Resource} from "./api.js"
 * @import {Endpoint} from "./endpoint.js"
 * @import {KeyErrors} from "./outcomes.js"
 * @import {Rollout} from "./scaling.js"
 *
 * @typedef {{version: string, gateway: Gateway, endpoints: Endpoint[]}} Status
 *
 * @typedef {object} Gateway
 * @property {string} id
 * @property {"alone" | "leader" | "follower"} role
 * @property {string | null} store_error
 * @property {string | null} reload_error
 * @property {string | null} handover_error
 * @property {{id: string, url: string | null, is_leader: boolean}[]} peers
 * @property {KeyErrors[]} early_refusals
 * @property {string[]} unknown_teams
 */

const ROLE_LABELS = {
  alone: "the only gateway",
  leader: "leader: routes and scales",
  follower: "follower: routes",
};

/** @param {Resource<Status>} status */
export function drawNotices(status) {
  renderList(byId("notices"), "notice", currentNotices(status), (element, detail, title) => {
    setTexts(element, { title, detail });
  });
}

/**
 * Returns the problems to show at the top of the page, as a map from title to detail.
 * @param {Resource<Status>} status
 */
function currentNotices({ value: status, error: refreshError, loadedAt }) {
  /** @type {Map<string, string>} */
  const notices = new Map();
  if (refreshError) {
    const age = status ? ` What you see is from ${formats.clock(loadedAt)}.` : "";
    notices.set(refreshError, `This page keeps trying.${age}`);
    return notices;
  }
  if (!status) return notices;

  const { store_error, reload_error, handover_error, role, peers } = status.gateway;
  if (store_error) {
    notices.set("Routing goes on, but the store is failing:", store_error);
  }
  if (reload_error) {
    notices.set("The old configuration still serves, since the new one was refused:", reload_error);
  }
  if (handover_error) {
    notices.set("The old process still serves, since the last handover did not happen:", handover_error);
  }
  const unknownTeams = status.gateway.unknown_teams.join(", ");
  if (unknownTeams) {
    notices.set("Some keys have no team's budget, since the configuration lacks their team:", unknownTeams);
  }
  // The other early refusals are the clients' own mistakes.
  const turnedAway = status.gateway.early_refusals.find(({ refused }) => refused > 0);
  if (turnedAway?.last_error) {
    notices.set("The gateway has no room for some requests:", turnedAway.last_error.message);
  }
  if (role === "follower" && !peers.some((peer) => peer.is_leader)) {
    notices.set("No gateway leads.", "Until one does, no worker is started or stopped.");
  }
  for (const { name, scaling } of status.endpoints) {
    for (const group of scaling?.groups ?? []) {
      if (group.rollout && hasRolloutProblem(group)) {
        const title = `The rollout of group ${group.name} of ${name} is ${group.rollout.state}.`;
        notices.set(title, rolloutAdvice(group.name, group.rollout));
      }
      const error = groupError(group);
      if (error) {
        notices.set(`Group ${group.name} of ${name} is failing:`, error);
      }
    }
  }
  return notices;
}

/**
 * Says what a halted or undecided rollout means for the pool, and what an operator can do.
 * @type {(groupName: string, rollout: Rollout) => string}
 */
function rolloutAdvice(groupName, { state, can_roll_back }) {
  if (state === "undecided") {
    return `The old workers stay. Change the configuration, or run “usher rollout accept ${groupName}”.`;
  }
  const effect = can_roll_back
    ? "Workers are started from the previous definition."
    : "No previous definition is known, so the group starts no workers.";
  return `${effect} Mend the configuration, or run “usher rollout retry ${groupName}”.`;
}

/** @param {Status} status */
export function drawGateway({ version, gateway }) {
  const section = byId("gateway");
  const peerLines = gateway.peers.map(({ id, url, is_leader }) =>
    joinParts(id, url, is_leader && "leader"),
  );
  findPart(section, "peers").hidden = gateway.role === "alone";
  setTexts(section, {
    id: gateway.id,
    version,
    role: ROLE_LABELS[gateway.role],
    store: gateway.store_error ? "failing" : "working",
    configuration: gateway.reload_error ? "the last reload was refused" : "loaded",
    peers: peerLines.join("\n") || "none",
  });
}
