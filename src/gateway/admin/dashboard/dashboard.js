// Follows the gateway's admin API, and keeps the page up to date with it.

import { Charts, formats, ifKnown } from "./charts.js";
import { byId, fill, fillList, part } from "./dom.js";
import { WorkerTable, inState, rowsOf } from "./workers.js";

/**
 * @import {Sample} from "./charts.js"
 * @import {Launch, Pool} from "./workers.js"
 *
 * @typedef {{version: string, gateway: Gateway, endpoints: Endpoint[]}} Status
 * @typedef {Omit<Pool, "scaling"> & {queue_depth: number, price_per_hour: number, scaling: Scaling | null}} Endpoint
 *
 * @typedef {object} Gateway
 * @property {string} id
 * @property {"alone" | "leader" | "follower"} role
 * @property {string | null} store_error
 * @property {string | null} reload_error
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
 * @property {{seconds_ago: number, text: string}[]} decisions Oldest first.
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
 */

const SHORTEST_PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 5000;
const CALL_TIMEOUT_MS = 10_000;
const HISTORY_MS = 3_600_000;

const ROLES = { alone: "the only gateway", leader: "leader: routes and scales", follower: "follower: routes" };

/** @type {{status: Status, history: Map<string, Sample[]>, at: number} | null} The last that the gateway said. */
let known = null;
/** @type {string | null} Why the last refresh failed. */
let failure = null;
let endPause = () => {};

const charts = new Charts(byId("traffic"));
const table = new WorkerTable(byId("workers"), async (id, drained) => {
  await call(`api/workers/${encodeURIComponent(id)}/drain`, drained ? "PUT" : "DELETE");
  endPause();
});

addEventListener("hashchange", draw);
document.addEventListener("visibilitychange", () => endPause());
follow();

async function follow() {
  for (;;) {
    const began = performance.now();
    if (!document.hidden || !known) await refresh();
    // The status of a large pool costs the gateway time, so it is asked for less often.
    const pause = Math.max(SHORTEST_PAUSE_MS, Math.min(8 * (performance.now() - began), LONGEST_PAUSE_MS));
    await new Promise((resolve) => {
      endPause = () => resolve(null);
      setTimeout(resolve, pause);
    });
  }
}

async function refresh() {
  try {
    /** @type {Status} */
    const status = await call("api/status");
    const earlier = known?.status.gateway.id === status.gateway.id ? known.history : new Map();
    known = { status, history: await extend(earlier), at: Date.now() };
    failure = null;
  } catch (error) {
    failure = /** @type {Error} */ (error).message;
  }
  draw();
}

/**
 * Adds what has been sampled since, and drops what is too old.
 * @type {(history: Map<string, Sample[]>) => Promise<Map<string, Sample[]>>}
 */
async function extend(history) {
  const since = Math.min(...[...history.values()].map(endOf));
  /** @type {{endpoints: {name: string, samples: Sample[]}[]}} */
  const { endpoints } = await call(history.size ? `api/history?since=${since}` : "api/history");
  return new Map(
    endpoints.map(({ name, samples }) => {
      const earlier = history.get(name) ?? [];
      const all = [...earlier, ...samples.filter((sample) => sample.unix_ms > endOf(earlier))];
      return [name, all.filter((sample) => sample.unix_ms > endOf(all) - HISTORY_MS)];
    }),
  );
}

/** @param {Sample[]} samples */
function endOf(samples) {
  return samples.at(-1)?.unix_ms ?? 0;
}

/**
 * Calls the admin API. What it throws has a message for the operator.
 * @type {(path: string, method?: string) => Promise<any>}
 */
async function call(path, method = "GET") {
  // The page's own URL may hold a password, which `fetch` refuses.
  const url = new URL(path, location.origin + location.pathname);
  const options = { method, cache: /** @type {const} */ ("no-store"), signal: AbortSignal.timeout(CALL_TIMEOUT_MS) };
  const reply = await fetch(url, options).catch(() => null);
  if (!reply) throw new Error("The gateway does not answer.");
  if (reply.status === 401) throw new Error("The gateway wants its admin token. Reload the page to sign in.");
  const body = await reply.json().catch(() => null);
  if (reply.ok && body) return body;
  const message = body?.error?.message ?? "not with the admin API's JSON";
  throw new Error(`${url.pathname} answered ${reply.status}: ${message}.`);
}

function draw() {
  const endpoints = known?.status.endpoints ?? [];
  const endpoint = endpoints.find(({ name }) => linkTo(name) === location.hash) ?? endpoints.at(0);
  document.title = [failure && "offline", endpoint?.name, "usher"].filter(Boolean).join(" · ");
  document.body.classList.toggle("stale", failure !== null);
  byId("connection").dataset.state = failure ? "unhealthy" : "ready";
  fill(document, { connection: failure ? "offline" : "live" });
  fillList(byId("notices"), "notice", notices(), (element, detail, title) => fill(element, { title, detail }));
  if (!known) return;

  byId("main").hidden = false;
  byId("endpoint").hidden = !endpoint;
  byId("no-endpoints").hidden = !!endpoint;
  drawLinks(endpoints, endpoint);
  drawGateway(known.status);
  if (!endpoint) return;

  drawTraffic(endpoint, known.history.get(endpoint.name) ?? [], known.status.gateway);
  table.show(endpoint);
  byId("scaling").hidden = !endpoint.scaling;
  if (endpoint.scaling) drawScaling(endpoint.scaling);
}

/** What the operator has to know first: details by their title. */
function notices() {
  /** @type {Map<string, string>} */
  const found = new Map();
  if (failure) {
    const age = known ? ` What you see is from ${formats.clock(known.at)}.` : "";
    return found.set(failure, `This page keeps trying.${age}`);
  }
  if (!known) return found;

  const { store_error, reload_error, role, peers } = known.status.gateway;
  if (store_error) found.set("Routing goes on, but the store is failing:", store_error);
  if (reload_error) found.set("The old configuration still serves, since the new one was refused:", reload_error);
  if (role === "follower" && !peers.some((peer) => peer.is_leader)) {
    found.set("No gateway leads.", "Until one does, no worker is started or stopped.");
  }
  for (const { name, scaling } of known.status.endpoints) {
    for (const group of scaling?.groups ?? []) {
      const trouble = troubleOf(group);
      if (trouble) found.set(`Group ${group.name} of ${name} is failing:`, trouble);
    }
  }
  return found;
}

/** @param {Group} group */
function troubleOf(group) {
  return group.list_error ?? group.last_failure;
}

/** @param {string} endpoint */
function linkTo(endpoint) {
  return `#/${encodeURIComponent(endpoint)}`;
}

/** @type {(endpoints: Endpoint[], shown?: Endpoint) => void} */
function drawLinks(endpoints, shown) {
  const byName = new Map(endpoints.map((endpoint) => [endpoint.name, endpoint]));
  fillList(byId("endpoints"), "endpoint-link", byName, (link, endpoint, name) => {
    const rows = rowsOf(endpoint);
    const ready = inState(rows, "ready").length;
    const isTroubled = inState(rows, "unhealthy").length > 0 || endpoint.scaling?.groups.some(troubleOf);
    const summary = rows.length ? `${formats.count(ready)} of ${formats.count(rows.length)} ready` : "no workers";
    fill(link, { name, summary });
    if (isTroubled) link.dataset.state = ready ? "degraded" : "unhealthy";
    else link.dataset.state = ready ? "ready" : "stopped";
    link.setAttribute("href", linkTo(name));
    link.setAttribute("aria-current", String(endpoint === shown));
  });
}

/** @type {(endpoint: Endpoint, samples: Sample[], gateway: Gateway) => void} */
function drawTraffic(endpoint, samples, gateway) {
  const ready = endpoint.workers.filter((worker) => worker.state === "ready");
  const slots = ready.reduce((sum, worker) => sum + (worker.engine?.slots ?? Infinity), 0);
  charts.show(samples, {
    workers: rowsOf(endpoint).length,
    ready: ready.length,
    slots: Number.isFinite(slots) ? slots : null,
    in_flight: endpoint.workers.reduce((sum, worker) => sum + worker.in_flight, 0),
    queue_depth: endpoint.queue_depth,
    price_per_hour: endpoint.price_per_hour,
  });
  const scope = gateway.peers.length ? "of all gateways, but the queue is this one's" : "";
  fill(byId("traffic"), { scope });
}

/** @param {Scaling} scaling */
function drawScaling(scaling) {
  const section = byId("scaling");
  const budget = ifKnown(scaling.max_price_per_hour, (price) => ` of at most ${formats.dollars(price)}`);
  fill(section, {
    reason: scaling.reason,
    wanted: formats.count(scaling.wanted),
    load: `${formats.count(scaling.load)} / ${formats.count(scaling.capacity)} tokens/s`,
    waiting: formats.count(scaling.waiting),
    price: formats.dollars(scaling.price_per_hour) + budget,
  });

  const groups = new Map(scaling.groups.map((group) => [group.name, group]));
  fillList(part(section, "groups"), "group", groups, (element, group) => drawGroup(element, group, scaling.launches));

  // A decision has no id, so it is known by its text and by how often that came before.
  const decisions = new Map();
  for (const decision of scaling.decisions) {
    let key = decision.text;
    while (decisions.has(key)) key += "'";
    decisions.set(key, decision);
  }
  fillList(part(section, "decisions"), "decision", new Map([...decisions].reverse()), (element, decision) =>
    fill(element, { age: `${formats.duration(decision.seconds_ago)} ago`, text: decision.text }),
  );
}

/** @type {(element: HTMLElement, group: Group, launches: Launch[]) => void} */
function drawGroup(element, group, launches) {
  const workers = launches.filter((launch) => launch.group === group.name).length;
  if (troubleOf(group)) element.dataset.state = "unhealthy";
  else element.dataset.state = workers ? "ready" : "stopped";
  fill(element, {
    name: group.name,
    kind: `${group.provider} · ${formats.dollars(group.price)} per hour`,
    workers: `${formats.count(workers)} of at most ${formats.count(group.max_workers)}`,
    capacity: ifKnown(group.capacity, formats.count, "–"),
    start: ifKnown(group.start_seconds, formats.duration, "–"),
    failed: `${formats.count(group.failed)} of ${formats.count(group.launched)}`,
    spent: formats.dollars(group.dollars_spent),
    listError: group.list_error && `Its workers cannot be listed: ${group.list_error}`,
    failure: group.last_failure && `Last failure: ${group.last_failure}`,
    retry: ifKnown(group.retry_in_seconds, (seconds) => `next try in ${formats.duration(seconds)}`),
    output: group.last_output,
  });
}

/** @param {Status} status */
function drawGateway({ version, gateway }) {
  const peers = gateway.peers.map(({ id, url, is_leader }) => [id, url, is_leader && "leader"].filter(Boolean));
  part(byId("gateway"), "peers").hidden = gateway.role === "alone";
  fill(byId("gateway"), {
    id: gateway.id,
    version,
    role: ROLES[gateway.role],
    store: gateway.store_error ? "failing" : "working",
    configuration: gateway.reload_error ? "the last reload was refused" : "loaded",
    peers: peers.map((facts) => facts.join(" · ")).join("\n") || "none",
  });
}
