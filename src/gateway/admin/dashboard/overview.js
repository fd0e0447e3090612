// The page that lists all endpoints, with the worst first.

import { findPart, fromTemplate, setTexts } from "./dom.js";
import { splitText } from "./endpoint.js";
import { formatIfKnown, formats } from "./formats.js";
import { healthOf } from "./health.js";
import { drawLastError, drawLink, linkToEndpoint } from "./links.js";
import { KeyErrorsTable } from "./outcomes.js";
import { MISSING, PagedTable, compareNames } from "./table.js";
import { rowsInState, workerRows } from "./workers.js";

/**
 * @import {Endpoint} from "./endpoint.js"
 * @import {Status} from "./gateway.js"
 *
 * @typedef {ReturnType<typeof toRow>} Row
 */

/** @type {Record<string, (a: Row, b: Row) => number>} */
const COMPARATORS = {
  name: (a, b) => compareNames(a.name, b.name),
  health: (a, b) => a.health.rank - b.health.rank,
  ready: (a, b) => a.ready - b.ready,
  queue: (a, b) => a.queue_depth - b.queue_depth,
  requests: (a, b) => a.recent.requests - b.recent.requests,
  errors: (a, b) => a.errors - b.errors,
  duration: (a, b) =>
    (a.latency.duration_p50_ms ?? MISSING) - (b.latency.duration_p50_ms ?? MISSING),
  firstToken: (a, b) => (a.latency.ttft_p50_ms ?? MISSING) - (b.latency.ttft_p50_ms ?? MISSING),
  price: (a, b) => a.price_per_hour - b.price_per_hour,
};

export class OverviewPage {
  element = fromTemplate("overview-page");
  /** @type {PagedTable<Row>} */
  #table = new PagedTable(this.element, {
    rowTemplate: "overview-row",
    keyOf: (row) => row.name,
    drawRow,
    searchText: (row) => [
      row.name,
      row.health.state,
      row.health.reason,
      row.recent.last_error?.message,
      splitText(row),
    ],
    comparators: COMPARATORS,
    descendingFirst: ["ready", "queue", "requests", "errors", "duration", "firstToken", "price"],
    filters: [
      { label: "in trouble", look: "unhealthy", accepts: (row) => row.health.isTrouble },
      { label: "starting", look: "starting", accepts: (row) => row.health.state === "starting" },
      { label: "ok", look: "ready", accepts: (row) => row.health.state === "ok" },
      { label: "idle", look: "stopped", accepts: (row) => row.health.state === "idle" },
    ],
    noMatch: "No endpoint matches.",
  });
  #earlyRefusals = new KeyErrorsTable(findPart(this.element, "early-refusals"));

  /** @param {Status} status */
  draw({ gateway, endpoints }) {
    const rows = endpoints.map(toRow);
    /** @type {(valueOf: (row: Row) => number) => number} */
    const sum = (valueOf) => rows.reduce((total, row) => total + valueOf(row), 0);
    const errors = sum((row) => row.errors);
    const ready = formats.count(sum((row) => row.ready));
    this.element.hidden = rows.length === 0;
    setTexts(this.element, {
      scope: gateway.peers.length > 0 ? "the queues and the requests are this gateway's" : "",
      totalWorkers: `${ready} of ${formats.count(sum((row) => row.workerCount))}`,
      totalQueue: formats.count(sum((row) => row.queue_depth)),
      totalRequests: formats.count(sum((row) => row.recent.requests)),
      totalErrors: formats.count(errors),
      totalPrice: formats.dollars(sum((row) => row.price_per_hour)),
    });
    findPart(this.element, "total-errors").classList.toggle("bad", errors > 0);
    this.#table.show(rows);
    this.#earlyRefusals.show(gateway.early_refusals);
  }
}

/** @param {Endpoint} endpoint */
function toRow(endpoint) {
  const workers = workerRows(endpoint);
  return {
    ...endpoint,
    health: healthOf(endpoint),
    ready: rowsInState(workers, "ready").length,
    workerCount: workers.length,
    // The other errors are the clients' own, and say nothing about the endpoint.
    errors: endpoint.recent.failed + endpoint.recent.refused,
  };
}

/** @type {(element: HTMLElement, row: Row) => void} */
function drawRow(element, row) {
  const { health, recent, latency, errors } = row;
  /** @type {(ms: number | null) => string} */
  const p95Text = (ms) => formatIfKnown(ms, (known) => `p95 ${formats.millis(known)}`);
  element.dataset.state = health.look;
  drawLink(findPart(element, "link"), row.name, linkToEndpoint(row.name));
  setTexts(element, {
    split: splitText(row),
    health: health.state,
    reason: health.reason,
    ready: `${formats.count(row.ready)} of ${formats.count(row.workerCount)}`,
    queue: formats.count(row.queue_depth),
    requests: formats.count(recent.requests),
    errors: formats.count(errors),
    errorShare: errors > 0 ? `${formats.short((100 * errors) / recent.requests)}%` : "",
    duration: formatIfKnown(latency.duration_p50_ms, formats.millis, "–"),
    durationP95: p95Text(latency.duration_p95_ms),
    firstToken: formatIfKnown(latency.ttft_p50_ms, formats.millis, "–"),
    firstTokenP95: p95Text(latency.ttft_p95_ms),
    price: formats.dollars(row.price_per_hour),
  });
  findPart(element, "errors").classList.toggle("bad", errors > 0);
  drawLastError(findPart(element, "error"), errors > 0 ? recent.last_error : null);
}
