// The counts of how the last minute's requests have ended, and the table of them by key.

import { findPart, fromTemplate, renderList, setTexts } from "./dom.js";
import { formats } from "./formats.js";
import { drawLastError } from "./links.js";

/**
 * @import {LastError} from "./links.js"
 *
 * @typedef {object} Outcomes How the requests of the last minute have ended.
 * @property {number} requests
 * @property {number} failed
 * @property {number} refused
 * @property {number} limited
 * @property {number} invalid
 * @property {LastError | null} last_error
 *
 * @typedef {Outcomes & {key: string}} KeyErrors
 */

export class KeyErrorsTable {
  #section;

  /** @param {HTMLElement} section Gets the table, and is hidden while that has no rows. */
  constructor(section) {
    this.#section = section;
    section.append(fromTemplate("key-errors-table"));
    findPart(section, "table").setAttribute("aria-labelledby", `${section.id}-title`);
  }

  /** @param {KeyErrors[]} keys */
  show(keys) {
    this.#section.hidden = keys.length === 0;
    const byKey = new Map(keys.map((errors) => [errors.key, errors]));
    renderList(findPart(this.#section, "rows"), "key-errors-row", byKey, (row, errors, key) => {
      setTexts(row, { key: key || "no valid key" });
      drawOutcomes(row, errors);
    });
  }
}

/** @type {(root: HTMLElement, outcomes: Outcomes, errorPrefix?: string) => void} */
export function drawOutcomes(root, outcomes, errorPrefix) {
  setTexts(root, {
    requests: formats.count(outcomes.requests),
    failed: formats.count(outcomes.failed),
    refused: formats.count(outcomes.refused),
    limited: formats.count(outcomes.limited),
    invalid: formats.count(outcomes.invalid),
  });
  findPart(root, "failed").classList.toggle("bad", outcomes.failed > 0);
  findPart(root, "refused").classList.toggle("bad", outcomes.refused > 0);
  drawLastError(findPart(root, "error"), outcomes.last_error, errorPrefix);
}
