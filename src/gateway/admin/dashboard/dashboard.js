// The dashboard's entry point. It polls the gateway's admin API, and redraws the page from each
// answer. The traffic charts are in charts.js, and the table of workers is in workers.js.

import { TrafficCharts, formatIfKnown, formats } from "./charts.js";
import { byId, findPart, renderList, setTexts } from "./dom.js";
import { WorkerTable, rowsInState, workerRows } from "./workers.js";

/**
 * These types are the parts of `GET /api/status` that the page uses. `/openapi.json` explains each
 * field.
 *
 * @import {Sample} from "./charts.js"
 * @import {Launch, Pool} from "./workers.js"
 *
 * @typedef {{version: string, gateway: Gateway, endpoints: Endpoint[]}} Status
 * @typedef {{queue_depth: number, price_per_hour: number, scaling: Scaling | null}} EndpointTotals
 * @typedef {Omit<Pool, "scaling"> & EndpointTotals} Endpoint
 *
 * @typedef {object} Gateway
 * @property {string} id
 * @property {"alone" | "leader" | "follower"} role
 * @property {string | null} store_error
 * @property {string | null} reload_error
 * @property {string | null} handover_error
 * @property {{id: string, url: string | null, is_leader: boolean}[]} peers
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
 * @property {Rollout | null} rollout
 *
 * @typedef {object} Rollout The replacement of a group's workers by those of a new definition.
 * @property {"proving" | "undecided" | "halted"} state
 * @property {string} reason
 * @property {boolean} can_roll_back
 * @property {string | null} last_output
 */

/**
 * @typedef {Map<string, Sample[]>} History Each endpoint's samples, oldest first, by its name.
 *
 * @typedef {object} Snapshot The result of one successful refresh.
 * @property {Status} status
 * @property {History} history
 * @property {number} fetchedAt When the refresh ended, in Unix milliseconds.
 */

/**
 * The pause between refreshes is this many times as long as the last refresh took, within the two
 * bounds below. The status of a large pool is costly to the gateway, and so is fetched less often.
 */
const PAUSE_FACTOR = 8;
const MIN_PAUSE_MS = 1000;
const MAX_PAUSE_MS = 5000;

/** A call that takes longer than this counts as a gateway that does not answer. */
const CALL_TIMEOUT_MS = 10_000;

/** The age at which samples are dropped. It is the longest span that the charts show. */
const HISTORY_MS = 3_600_000;

const ROLE_LABELS = {
  alone: "the only gateway",
  leader: "leader: routes and scales",
  follower: "follower: routes",
};

/**
 * The latest data from the gateway, or `null` before the first answer.
 * @type {Snapshot | null}
 */
let snapshot = null;

/**
 * Why the last refresh failed, or `null` if it succeeded.
 * @type {string | null}
 */
let refreshError = null;

/** Ends the current pause between refreshes. Each pause replaces this function. */
let refreshNow = () => {};

const charts = new TrafficCharts(byId("traffic"));
const workerTable = new WorkerTable(byId("workers"), setDrained);

addEventListener("hashchange", drawPage);
document.addEventListener("visibilitychange", () => refreshNow());
pollForever();

/** Refreshes the page again and again. A hidden tab loads once, and then waits to be shown. */
async function pollForever() {
  while (true) {
    const startedAt = performance.now();
    if (!document.hidden || !snapshot) {
      await refresh();
    }
    const elapsedMs = performance.now() - startedAt;
    const pauseMs = Math.max(MIN_PAUSE_MS, Math.min(PAUSE_FACTOR * elapsedMs, MAX_PAUSE_MS));
    await new Promise((resolve) => {
      refreshNow = () => resolve(null);
      setTimeout(resolve, pauseMs);
    });
  }
}

/** Fetches the status and the history, and redraws. After a failure the old data stays. */
async function refresh() {
  try {
    /** @type {Status} */
    const status = await callApi("api/status");
    // Another gateway may have taken over the address, and its history is not the same.
    const earlierHistory =
      snapshot?.status.gateway.id === status.gateway.id ? snapshot.history : new Map();
    const history = await updatedHistory(earlierHistory);
    snapshot = { status, history, fetchedAt: Date.now() };
    refreshError = null;
  } catch (error) {
    refreshError = /** @type {Error} */ (error).message;
  }
  drawPage();
}

/**
 * Returns `history` with the gateway's newer samples added, and without those that are too old.
 * @type {(history: History) => Promise<History>}
 */
async function updatedHistory(history) {
  const since = Math.min(...[...history.values()].map(lastSampleTime));
  const path = history.size > 0 ? `api/history?since=${since}` : "api/history";
  /** @type {{endpoints: {name: string, samples: Sample[]}[]}} */
  const { endpoints } = await callApi(path);

  /** @type {History} */
  const updated = new Map();
  for (const { name, samples } of endpoints) {
    const earlier = history.get(name) ?? [];
    const newer = samples.filter((sample) => sample.unix_ms > lastSampleTime(earlier));
    const all = [...earlier, ...newer];
    const cutoff = lastSampleTime(all) - HISTORY_MS;
    const recent = all.filter((sample) => sample.unix_ms > cutoff);
    updated.set(name, recent);
  }
  return updated;
}

/**
 * Returns the time of the last sample in Unix milliseconds, or 0 if there are no samples.
 * @param {Sample[]} samples
 */
function lastSampleTime(samples) {
  return samples.at(-1)?.unix_ms ?? 0;
}

/**
 * Drains a worker or undoes its drain, and has the page refreshed to show the result.
 * @type {(workerId: string, drained: boolean) => Promise<void>}
 */
async function setDrained(workerId, drained) {
  await callApi(`api/workers/${encodeURIComponent(workerId)}/drain`, drained ? "PUT" : "DELETE");
  refreshNow();
}

/**
 * Calls the admin API and returns the parsed answer. The message of an error that it throws is fit
 * to show to the operator.
 * @type {(path: string, method?: string) => Promise<any>}
 */
async function callApi(path, method = "GET") {
  // The base is not the page's own URL, because that may hold a password, which `fetch` refuses.
  const url = new URL(path, location.origin + location.pathname);
  /** @type {RequestInit} */
  const options = { method, cache: "no-store", signal: AbortSignal.timeout(CALL_TIMEOUT_MS) };
  const reply = await fetch(url, options).catch(() => null);
  if (!reply) {
    throw new Error("The gateway does not answer.");
  }
  if (reply.status === 401) {
    throw new Error("The gateway wants its admin token. Reload the page to sign in.");
  }
  const body = await reply.json().catch(() => null);
  if (!reply.ok || !body) {
    const message = body?.error?.message ?? "not with the admin API's JSON";
    throw new Error(`${url.pathname} answered ${reply.status}: ${message}.`);
  }
  return body;
}

/** Draws the whole page for the endpoint that the URL's fragment names, or else for the first. */
function drawPage() {
  const endpoints = snapshot?.status.endpoints ?? [];
  const endpoint = endpoints.find(({ name }) => linkTo(name) === location.hash) ?? endpoints.at(0);
  drawConnection(endpoint);
  renderList(byId("notices"), "notice", currentNotices(), (element, detail, title) => {
    setTexts(element, { title, detail });
  });
  if (!snapshot) return;

  byId("main").hidden = false;
  byId("endpoint").hidden = !endpoint;
  byId("no-endpoints").hidden = Boolean(endpoint);
  drawEndpointLinks(endpoints, endpoint);
  drawGateway(snapshot.status);
  if (!endpoint) return;

  drawTraffic(endpoint, snapshot.history.get(endpoint.name) ?? [], snapshot.status.gateway);
  workerTable.show(endpoint);
  byId("scaling").hidden = !endpoint.scaling;
  if (endpoint.scaling) {
    drawScaling(endpoint.scaling);
  }
}

/**
 * Shows in the title and the header whether the gateway answers, and greys the page if not.
 * @param {Endpoint} [endpoint] The endpoint that the page shows.
 */
function drawConnection(endpoint) {
  document.title = [refreshError && "offline", endpoint?.name, "usher"].filter(Boolean).join(" · ");
  document.body.classList.toggle("stale", refreshError !== null);
  byId("connection").dataset.state = refreshError ? "unhealthy" : "ready";
  setTexts(document, { connection: refreshError ? "offline" : "live" });
}

/** Returns the problems to show at the top of the page, as a map from title to detail. */
function currentNotices() {
  /** @type {Map<string, string>} */
  const notices = new Map();
  if (refreshError) {
    const age = snapshot ? ` What you see is from ${formats.clock(snapshot.fetchedAt)}.` : "";
    notices.set(refreshError, `This page keeps trying.${age}`);
    return notices;
  }
  if (!snapshot) return notices;

  const { store_error, reload_error, handover_error, role, peers } = snapshot.status.gateway;
  if (store_error) {
    notices.set("Routing goes on, but the store is failing:", store_error);
  }
  if (reload_error) {
    notices.set("The old configuration still serves, since the new one was refused:", reload_error);
  }
  if (handover_error) {
    notices.set("The old process still serves, since the last handover did not happen:", handover_error);
  }
  if (role === "follower" && !peers.some((peer) => peer.is_leader)) {
    notices.set("No gateway leads.", "Until one does, no worker is started or stopped.");
  }
  for (const { name, scaling } of snapshot.status.endpoints) {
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
 * Returns why a group's workers cannot be listed or started, or `null` if they can.
 * @param {Group} group
 */
function groupError(group) {
  return group.list_error ?? group.last_failure;
}

/**
 * Tells whether the rollout of a group's new definition needs an operator.
 * @param {Group} group
 */
function hasRolloutProblem({ rollout }) {
  return rollout?.state === "halted" || rollout?.state === "undecided";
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

/**
 * Returns the URL fragment that selects an endpoint.
 * @param {string} endpointName
 */
function linkTo(endpointName) {
  return `#/${encodeURIComponent(endpointName)}`;
}

/**
 * Draws the header's link to each endpoint, with a coloured dot for the endpoint's health.
 * @type {(endpoints: Endpoint[], selected?: Endpoint) => void}
 */
function drawEndpointLinks(endpoints, selected) {
  const byName = new Map(endpoints.map((endpoint) => [endpoint.name, endpoint]));
  renderList(byId("endpoints"), "endpoint-link", byName, (link, endpoint, name) => {
    const rows = workerRows(endpoint);
    const ready = rowsInState(rows, "ready").length;
    const readyOfAll = `${formats.count(ready)} of ${formats.count(rows.length)} ready`;
    setTexts(link, { name, summary: rows.length > 0 ? readyOfAll : "no workers" });

    const hasUnhealthyWorker = rowsInState(rows, "unhealthy").length > 0;
    const groups = endpoint.scaling?.groups ?? [];
    const hasFailingGroup = groups.some((group) => groupError(group) || hasRolloutProblem(group));
    if (hasUnhealthyWorker || hasFailingGroup) {
      link.dataset.state = ready > 0 ? "degraded" : "unhealthy";
    } else {
      link.dataset.state = ready > 0 ? "ready" : "stopped";
    }
    link.setAttribute("href", linkTo(name));
    link.setAttribute("aria-current", String(endpoint === selected));
  });
}

/** @type {(endpoint: Endpoint, samples: Sample[], gateway: Gateway) => void} */
function drawTraffic(endpoint, samples, gateway) {
  const ready = endpoint.workers.filter((worker) => worker.state === "ready");
  // One worker with no known limit leaves the total unknown.
  const slots = ready.reduce((sum, worker) => sum + (worker.engine?.slots ?? Infinity), 0);
  charts.show(samples, {
    workers: workerRows(endpoint).length,
    ready: ready.length,
    slots: Number.isFinite(slots) ? slots : null,
    in_flight: endpoint.workers.reduce((sum, worker) => sum + worker.in_flight, 0),
    queue_depth: endpoint.queue_depth,
    price_per_hour: endpoint.price_per_hour,
  });
  const scope = gateway.peers.length > 0 ? "of all gateways, but the queue is this one's" : "";
  setTexts(byId("traffic"), { scope });
}

/** @param {Scaling} scaling */
function drawScaling(scaling) {
  const section = byId("scaling");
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
  });

  const groups = new Map(scaling.groups.map((group) => [group.name, group]));
  renderList(findPart(section, "groups"), "group", groups, (element, group) => {
    drawGroup(element, group, scaling.launches);
  });
  drawDecisions(findPart(section, "decisions"), scaling.decisions);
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
}

/** @param {Status} status */
function drawGateway({ version, gateway }) {
  const section = byId("gateway");
  const peerLines = gateway.peers.map(({ id, url, is_leader }) =>
    [id, url, is_leader && "leader"].filter(Boolean).join(" · "),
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
