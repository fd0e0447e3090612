// The table of an endpoint's models and adapters, with the number of workers that have each.

import { setTexts } from "./dom.js";
import { formatIfKnown, formats } from "./formats.js";
import { MISSING, PagedTable, compareNames } from "./table.js";

/**
 * @import {Pool, Worker} from "./workers.js"
 *
 * @typedef {object} Model One model or adapter of a worker, as `GET /api/status` has it.
 * @property {string} name
 * @property {string | null} base
 * @property {number | null} max_model_len
 * @property {boolean} loaded
 *
 * @typedef {object} Row How the workers of one pool have one model.
 * @property {string} name
 * @property {string} base The model that an adapter adapts, or "" for any other model.
 * @property {number} workers
 * @property {number} loaded The number of workers that have the model in memory.
 * @property {number | null} context The most tokens that any worker can hold with the model.
 */

/** Ollama's default tag. A name means the same with it and without it. */
const DEFAULT_TAG = /:latest$/;

/** @type {Record<string, (a: Row, b: Row) => number>} */
const COMPARATORS = {
  name: (a, b) => compareNames(a.name, b.name),
  workers: (a, b) => a.workers - b.workers,
  loaded: (a, b) => a.loaded - b.loaded,
  context: (a, b) => (a.context ?? MISSING) - (b.context ?? MISSING),
  base: (a, b) => compareNames(a.base, b.base),
};

export class ModelTable {
  #endpointName = "";
  #section;
  /** @type {PagedTable<Row>} */
  #table;

  /** @param {HTMLElement} section */
  constructor(section) {
    this.#section = section;
    this.#table = new PagedTable(section, {
      rowTemplate: "model",
      keyOf: (row) => row.name,
      drawRow,
      searchText: (row) => [row.name, row.base],
      comparators: COMPARATORS,
      descendingFirst: ["workers", "loaded", "context"],
      filters: [
        { label: "adapters", accepts: (row) => row.base !== "" },
        { label: "not loaded", accepts: (row) => row.loaded === 0 },
      ],
      noMatch: "No model matches.",
    });
  }

  /**
   * Redraws the table. It is hidden if no worker lists several models, because the table of workers
   * then names them all.
   * @param {Pool} pool
   */
  show({ name, workers }) {
    if (name !== this.#endpointName) {
      this.#endpointName = name;
      this.#table.clearFilters();
    }
    const isNeeded = workers.some((worker) => worker.models.length > 1);
    this.#section.hidden = !isNeeded;
    this.#table.show(isNeeded ? modelRows(workers) : []);
  }
}

/** @param {Worker[]} workers */
function modelRows(workers) {
  /** @type {Map<string, Row>} */
  const rows = new Map();
  for (const model of workers.flatMap((worker) => worker.models)) {
    const name = model.name.replace(DEFAULT_TAG, "");
    const row = rows.get(name) ?? { name, base: "", workers: 0, loaded: 0, context: null };
    row.base ||= model.base ?? "";
    row.workers += 1;
    row.loaded += Number(model.loaded);
    if (model.max_model_len !== null) {
      row.context = Math.max(row.context ?? 0, model.max_model_len);
    }
    rows.set(name, row);
  }
  return [...rows.values()];
}

/** @type {(element: HTMLElement, row: Row) => void} */
function drawRow(element, row) {
  setTexts(element, {
    name: row.name,
    workers: formats.count(row.workers),
    loaded: formats.count(row.loaded),
    context: formatIfKnown(row.context, formats.count),
    base: row.base,
  });
}
