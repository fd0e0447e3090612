// The page of one endpoint: its health, traffic, workers, models, fallbacks, errors by key and
// scaler.

import { Resource, callApi } from "./api.js";
import { TrafficCharts } from "./charts.js";
import { findPart, fromTemplate, setTexts } from "./dom.js";
import { drawFallbacks } from "./fallbacks.js";
import { formatIfKnown, formats } from "./formats.js";
import { healthOf } from "./health.js";
import { ModelTable } from "./models.js";
import { KeyErrorsTable, drawOutcomes } from "./outcomes.js";
import { drawScaling } from "./scaling.js";
import { WorkerTable, workerRows } from "./workers.js";

/**
 * These types are the parts of `GET /api/status` that the page uses. `/openapi.json` explains each
 * field.
 *
 * @import {Sample} from "./charts.js"
 * @import {Fallback} from "./fallbacks.js"
 * @import {Gateway, Status} from "./gateway.js"
 * @import {KeyErrors, Outcomes} from "./outcomes.js"
 * @import {Scaling} from "./scaling.js"
 * @import {Pool, SetDrained} from "./workers.js"
 *
 * @typedef {Omit<Pool, "scaling"> & EndpointTotals} Endpoint
 *
 * @typedef {object} EndpointTotals
 * @property {number} queue_depth
 * @property {number} price_per_hour
 * @property {{state: string, reason: string}} health
 * @property {Outcomes} recent
 * @property {Record<`${"duration" | "ttft"}_p${50 | 95}_ms`, number | null>} latency
 * @property {KeyErrors[]} key_errors
 * @property {Record<string, number>} split
 * @property {Fallback[]} fallbacks
 * @property {Scaling | null} scaling
 */

/** The age at which samples are dropped. It is the longest span that the charts show. */
const HISTORY_MS = 3_600_000;

export class EndpointPage {
  element = fromTemplate("endpoint-page");
  #charts = new TrafficCharts(this.#section("traffic"));
  #keyErrors = new KeyErrorsTable(this.#section("key-errors"));
  #models = new ModelTable(this.#section("models"));
  #workers;
  #redraw;
  /**
   * The samples of the endpoint that is shown, oldest first.
   * @type {Resource<Sample[]> | null}
   */
  #history = null;
  /** The gateway and the endpoint that `#history` is of. */
  #historyOwner = "";

  /**
   * @param {() => void} redraw Is called when the page has new data.
   * @param {SetDrained} setDrained
   */
  constructor(redraw, setDrained) {
    this.#redraw = redraw;
    this.#workers = new WorkerTable(this.#section("workers"), setDrained);
  }

  refresh() {
    this.#history?.refresh();
  }

  /** @type {(status: Status, name: string) => void} */
  draw({ gateway, endpoints }, name) {
    const endpoint = endpoints.find((endpoint) => endpoint.name === name);
    if (!endpoint) return;
    // Another gateway may have taken over the address, and its history is not the same.
    const owner = `${gateway.id} ${name}`;
    if (owner !== this.#historyOwner) {
      this.#historyOwner = owner;
      this.#history = new Resource((earlier) => loadHistory(name, earlier ?? []), this.#redraw);
    }

    this.#drawHealth(endpoint);
    this.#drawTraffic(endpoint, gateway);
    this.#workers.show(endpoint);
    this.#models.show(endpoint);
    drawFallbacks(this.#section("fallbacks"), endpoint.fallbacks);
    this.#keyErrors.show(endpoint.key_errors);
    this.#section("scaling").hidden = !endpoint.scaling;
    if (endpoint.scaling) {
      drawScaling(this.#section("scaling"), endpoint.scaling);
    }
  }

  /** @param {string} id */
  #section(id) {
    return /** @type {HTMLElement} */ (this.element.querySelector(`#${id}`));
  }

  /** @param {Endpoint} endpoint */
  #drawHealth(endpoint) {
    const section = this.#section("health");
    const health = healthOf(endpoint);
    const { latency } = endpoint;
    this.element.classList.toggle("in-trouble", health.isTrouble);
    findPart(section, "verdict").dataset.state = health.look;
    setTexts(section, {
      endpointName: endpoint.name,
      split: splitText(endpoint),
      health: health.state,
      healthReason: health.reason,
      duration: percentilesText(latency.duration_p50_ms, latency.duration_p95_ms),
      firstToken: percentilesText(latency.ttft_p50_ms, latency.ttft_p95_ms),
    });
    drawOutcomes(section, endpoint.recent, "Latest error at ");
  }

  /** @type {(endpoint: Endpoint, gateway: Gateway) => void} */
  #drawTraffic(endpoint, gateway) {
    const ready = endpoint.workers.filter((worker) => worker.state === "ready");
    // One worker with no known limit leaves the total unknown.
    const slots = ready.reduce((sum, worker) => sum + (worker.engine?.slots ?? Infinity), 0);
    this.#charts.show(this.#history?.value ?? [], {
      workers: workerRows(endpoint).length,
      ready: ready.length,
      slots: Number.isFinite(slots) ? slots : null,
      in_flight: endpoint.workers.reduce((sum, worker) => sum + worker.in_flight, 0),
      queue_depth: endpoint.queue_depth,
      price_per_hour: endpoint.price_per_hour,
    });
    const hasPeers = gateway.peers.length > 0;
    setTexts(this.#section("traffic"), {
      scope: hasPeers ? "of all gateways, but the queue and the errors are this one's" : "",
      historyError: this.#history?.error && `The charts are not current. ${this.#history.error}`,
    });
  }
}

/**
 * Returns a text such as "sends 10% to chat-v2", or "" if the endpoint has no split.
 * @param {Endpoint} endpoint
 */
export function splitText({ split }) {
  const shares = Object.entries(split).map(([target, percent]) => `${percent}% to ${target}`);
  return shares.length > 0 ? `sends ${shares.join(", ")}` : "";
}

/** @type {(medianMs: number | null, p95Ms: number | null) => string} */
function percentilesText(medianMs, p95Ms) {
  if (medianMs === null) return "–";
  return `${formats.millis(medianMs)} / ${formatIfKnown(p95Ms, formats.millis, "–")}`;
}

/**
 * Returns `earlier` with the gateway's newer samples added, and without those that are too old.
 * @type {(name: string, earlier: Sample[]) => Promise<Sample[]>}
 */
async function loadHistory(name, earlier) {
  const query = new URLSearchParams({ endpoint: name, since: String(lastSampleTime(earlier)) });
  /** @type {{endpoints: {samples: Sample[]}[]}} */
  const { endpoints } = await callApi(`api/history?${query}`);
  const all = [...earlier, ...(endpoints.at(0)?.samples ?? [])];
  const cutoff = lastSampleTime(all) - HISTORY_MS;
  return all.filter((sample) => sample.unix_ms > cutoff);
}

/**
 * Returns the time of the last sample in Unix milliseconds, or 0 if there are no samples.
 * @param {Sample[]} samples
 */
function lastSampleTime(samples) {
  return samples.at(-1)?.unix_ms ?? 0;
}
