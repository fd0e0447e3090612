// The page of recent failed and slow requests, with a box to look one up by its id.

import { Resource, callApi } from "./api.js";
import { OUTCOME_LOOKS, drawAttempts } from "./attempts.js";
import { findPart, fromTemplate, setTexts } from "./dom.js";
import { formatIfKnown, formats, joinParts } from "./formats.js";
import { drawLink, linkToEndpoint, linkToRequest } from "./links.js";
import { PagedTable } from "./table.js";

/**
 * These types are those of `GET /api/requests`. `/openapi.json` explains each field.
 *
 * @import {Decision, Usage} from "./attempts.js"
 * @import {Status} from "./gateway.js"
 *
 * @typedef {object} Summary
 * @property {string} request_id
 * @property {number} unix_ms
 * @property {string} endpoint
 * @property {string} key
 * @property {string | null} worker
 * @property {string} outcome
 * @property {number} attempts
 * @property {number} queued_ms
 * @property {number | null} ttft_ms
 * @property {number} duration_ms
 * @property {Usage | null} usage
 * @property {string | null} error
 *
 * @typedef {Summary & {rowKey: string, workerName: string | null}} Row
 */

export class RequestsPage {
  element = fromTemplate("requests-page");
  #failed = this.#addTable("Failed requests", "and those that needed a retry, newest first");
  #slow = this.#addTable("Slowest requests", "of the last five minutes");
  #idBox = /** @type {HTMLInputElement} */ (findPart(this.element, "id"));
  /** Whether the lists stand still, so that a row can be read and clicked. */
  #isPaused = false;
  /** The id of the request that is opened, or "". */
  #openedId = "";
  /** @type {Resource<Decision[]> | null} */
  #opened = null;
  /** @type {Resource<{failed: Summary[], slow: Summary[]}>} */
  #recent;
  #redraw;

  /** @param {() => void} redraw Is called when the page has new data. */
  constructor(redraw) {
    this.#redraw = redraw;
    this.#recent = new Resource(() => callApi("api/requests"), redraw);
    findPart(this.element, "lookup").onsubmit = (event) => {
      event.preventDefault();
      const id = this.#idBox.value.trim();
      if (id === this.#openedId) {
        this.#opened?.refresh();
      } else {
        location.hash = linkToRequest(id);
      }
    };
    const pause = findPart(this.element, "pause");
    pause.onclick = () => {
      this.#isPaused = !this.#isPaused;
      pause.setAttribute("aria-pressed", String(this.#isPaused));
    };
  }

  refresh() {
    if (!this.#isPaused) {
      this.#recent.refresh();
    }
    // Only an open request can still change. An id that was not found is not asked for again.
    const opened = this.#opened;
    const mayChange = opened?.value?.some(({ outcome }) => outcome === "open") ?? true;
    if (opened && !opened.error && mayChange) {
      opened.refresh();
    }
  }

  /** @type {(status: Status, openedId: string) => void} */
  draw({ gateway, endpoints }, openedId) {
    const workers = endpoints.flatMap((endpoint) => endpoint.workers);
    const names = new Map(workers.map(({ id, name }) => [id, name]));
    /** @type {(workerId: string) => string} */
    const nameOf = (workerId) => names.get(workerId) ?? workerId;

    const { value, error } = this.#recent;
    setTexts(this.element, {
      scope: gateway.peers.length > 0 ? "of this gateway only" : "",
      loadError: error && `The lists are not current. ${error}`,
    });
    findPart(this.element, "tables").hidden = !value;
    this.#failed.show(toRows(value?.failed ?? [], nameOf));
    this.#slow.show(toRows(value?.slow ?? [], nameOf));
    this.#drawOpened(openedId, nameOf);
  }

  /** @type {(id: string, nameOf: (workerId: string) => string) => void} */
  #drawOpened(id, nameOf) {
    const section = findPart(this.element, "request");
    section.hidden = !id;
    if (id !== this.#openedId) {
      this.#openedId = id;
      this.#idBox.value = id;
      const load = () => callApi(`api/requests/${encodeURIComponent(id)}`);
      this.#opened = id ? new Resource(load, this.#redraw) : null;
      if (id) {
        scrollTo(0, 0);
        section.focus({ preventScroll: true });
      }
    }
    const attempts = this.#opened?.value ?? [];
    setTexts(section, { requestId: id, lookupError: this.#opened?.error });
    findPart(section, "legend").hidden = !attempts.some(({ worker }) => worker);
    drawAttempts(findPart(section, "attempts"), attempts, nameOf);
  }

  /** @type {(title: string, note: string) => PagedTable<Row>} */
  #addTable(title, note) {
    const section = fromTemplate("requests-table");
    setTexts(section, { title, note });
    section.setAttribute("aria-label", title);
    section.querySelector("table")?.setAttribute("aria-label", title);
    findPart(section, "search").setAttribute("aria-label", `Filter ${title.toLowerCase()}`);
    findPart(this.element, "tables").append(section);
    return new PagedTable(section, {
      rowTemplate: "request-row",
      keyOf: (row) => row.rowKey,
      drawRow,
      searchText: (row) => [
        row.request_id,
        row.endpoint,
        row.key,
        row.worker,
        row.workerName,
        row.outcome,
        row.error,
      ],
      filters: [...OUTCOME_LOOKS.keys()].map((outcome) => ({
        label: outcome,
        accepts: (/** @type {Row} */ row) => row.outcome === outcome,
      })),
      noMatch: "No request to show.",
    });
  }
}

/** @type {(summaries: Summary[], nameOf: (workerId: string) => string) => Row[]} */
function toRows(summaries, nameOf) {
  // Clients may choose their ids, so even an id and a time together need not be unique.
  const rowKeys = new Set();
  return summaries.map((summary) => {
    let rowKey = `${summary.request_id} ${summary.unix_ms}`;
    while (rowKeys.has(rowKey)) {
      rowKey += "'";
    }
    rowKeys.add(rowKey);
    return { ...summary, rowKey, workerName: summary.worker && nameOf(summary.worker) };
  });
}

/** @type {(element: HTMLElement, row: Row) => void} */
function drawRow(element, row) {
  const { usage, endpoint } = row;
  const wasRescued = row.outcome === "completed" && row.error;
  const look = wasRescued ? "degraded" : OUTCOME_LOOKS.get(row.outcome);
  findPart(element, "ending").dataset.state = look ?? "degraded";
  drawLink(findPart(element, "link"), row.request_id, linkToRequest(row.request_id));
  drawLink(findPart(element, "endpoint"), endpoint || "–", endpoint && linkToEndpoint(endpoint));
  const mark = usage?.estimated ? "~" : "";
  setTexts(element, {
    time: formats.moment(row.unix_ms),
    key: row.key ? `key ${row.key}` : "no valid key",
    outcome: row.outcome,
    attempts: row.attempts > 1 ? `${formats.count(row.attempts)} attempts` : "",
    queued: formats.millis(row.queued_ms),
    firstToken: formatIfKnown(row.ttft_ms, formats.millis, "–"),
    duration: formats.millis(row.duration_ms),
    error: row.error,
    details: joinParts(
      // After a retry, the error is that of an earlier attempt on another worker.
      row.workerName && `${wasRescued ? "then answered by" : "on"} ${row.workerName}`,
      usage && `${mark}${formats.count(usage.prompt_tokens)} tokens in`,
      usage && `${mark}${formats.count(usage.completion_tokens)} out`,
    ),
  });
}
