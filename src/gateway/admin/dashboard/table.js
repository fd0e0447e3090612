// A table that can be searched, filtered and sorted. It draws one page of rows at a time, and so
// stays quick with thousands of them.

import { findPart, fromTemplate, renderList, setTexts } from "./dom.js";
import { formats } from "./formats.js";

/**
 * @template Row
 * @typedef {object} TableSpec
 * @property {string} rowTemplate The id of a row's template.
 * @property {(row: Row) => string} keyOf Returns what tells a row from all others.
 * @property {(element: HTMLElement, row: Row) => void} drawRow
 * @property {(row: Row) => unknown[]} searchText Returns the texts that the search looks through.
 * @property {Record<string, (a: Row, b: Row) => number>} [comparators] The ascending order of each
 *   column, by the `data-sort` attribute of its button. The one called `name` breaks ties. Without
 *   these, the rows keep their order.
 * @property {string[]} [descendingFirst] The columns that a first click sorts downwards.
 * @property {Filter<Row>[]} filters
 * @property {string} noMatch The text in place of the rows when there are none to show.
 */

/**
 * @template Row
 * @typedef {{label: string, look?: string, accepts: (row: Row) => boolean}} Filter
 *   A button that shows only some rows. `look` is the `data-state` of its mark.
 */

const ROWS_PER_PAGE = 25;

/** Stands in for a missing number, which then sorts below zero. */
export const MISSING = -1;

/** Compares names in natural order, in which "w2" comes before "w10". */
export const compareNames = new Intl.Collator("en", { numeric: true }).compare;

/** @type {Filter<unknown>} */
const ALL = { label: "all", accepts: () => true };

/** @template Row */
export class PagedTable {
  /**
   * All rows, before any filter.
   * @type {Row[]}
   */
  #rows = [];
  /** @type {Filter<Row>} */
  #filter = ALL;
  /** The page that is shown, counted from 0. */
  #page = 0;
  #pager = fromTemplate("pager");
  #section;
  #spec;
  #searchBox;

  /**
   * @param {HTMLElement} section It has the parts "search", "states", "list" and "rows". The
   *   `aria-sort` attribute of a heading says how the rows are sorted.
   * @param {TableSpec<Row>} spec
   */
  constructor(section, spec) {
    this.#section = section;
    this.#spec = spec;
    this.#searchBox = /** @type {HTMLInputElement} */ (findPart(section, "search"));
    this.#searchBox.oninput = () => this.#drawPage(0);
    findPart(section, "list").append(this.#pager);
    findPart(this.#pager, "previous").onclick = () => this.#drawPage(this.#page - 1);
    findPart(this.#pager, "next").onclick = () => this.#drawPage(this.#page + 1);
    for (const button of section.getElementsByTagName("thead")[0].querySelectorAll("button")) {
      button.onclick = () => this.#sortBy(button);
    }
  }

  /**
   * Redraws the table with new rows.
   * @param {Row[]} rows
   */
  show(rows) {
    this.#rows = rows;
    this.#drawPage(this.#page);
  }

  clearFilters() {
    this.#filter = ALL;
    this.#searchBox.value = "";
    this.#page = 0;
  }

  /**
   * Sorts by the column of a header button. A second click on the same column reverses the order.
   * @param {HTMLElement} button
   */
  #sortBy(button) {
    const heading = /** @type {HTMLElement} */ (button.parentElement);
    const earlier = heading.getAttribute("aria-sort");
    const isDescending = earlier
      ? earlier === "ascending"
      : this.#spec.descendingFirst?.includes(button.dataset.sort ?? "");
    this.#section.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
    this.#drawPage(0);
  }

  /** @param {Row[]} rows */
  #sort(rows) {
    const { comparators } = this.#spec;
    const heading = this.#section.querySelector("[aria-sort]");
    if (!comparators || !heading) return;
    const compare = comparators[heading.querySelector("button")?.dataset.sort ?? "name"];
    const sign = heading.getAttribute("aria-sort") === "descending" ? -1 : 1;
    rows.sort((a, b) => sign * compare(a, b) || comparators.name(a, b));
  }

  /** Returns the rows whose text has every word in the search box. */
  #searchResults() {
    const words = this.#searchBox.value.toLowerCase().match(/\S+/g);
    if (!words) return this.#rows;
    return this.#rows.filter((row) => {
      const text = this.#spec.searchText(row).join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    });
  }

  /**
   * Filters and sorts the rows, and draws the existing page that is nearest to `page`.
   * @param {number} page
   */
  #drawPage(page) {
    const { rowTemplate, keyOf, drawRow, noMatch } = this.#spec;
    const searchResults = this.#searchResults();
    const rows = searchResults.filter(this.#filter.accepts);
    this.#sort(rows);
    const lastPage = Math.ceil(rows.length / ROWS_PER_PAGE) - 1;
    this.#page = Math.max(0, Math.min(page, lastPage));

    const focused = document.activeElement;
    const offset = this.#page * ROWS_PER_PAGE;
    const pageRows = rows.slice(offset, offset + ROWS_PER_PAGE);
    const byKey = new Map(pageRows.map((row) => [keyOf(row), row]));
    renderList(findPart(this.#section, "rows"), rowTemplate, byKey, drawRow);
    this.#drawFilters(searchResults);
    // If the focused element has gone, the table takes the focus. Otherwise a keyboard user would
    // have to start again from the top of the page.
    if (focused?.checkVisibility() === false) {
      findPart(this.#section, "list").focus({ preventScroll: true });
    }

    const from = formats.count(offset + 1);
    const to = formats.count(offset + pageRows.length);
    const total = formats.count(rows.length);
    setTexts(this.#pager, { range: rows.length > 0 ? `${from}–${to} of ${total}` : noMatch });
    this.#pager.hidden = lastPage === 0;
    const previous = findPart(this.#pager, "previous");
    const next = findPart(this.#pager, "next");
    previous.setAttribute("aria-disabled", String(this.#page === 0));
    next.setAttribute("aria-disabled", String(this.#page >= lastPage));
    previous.hidden = rows.length === 0;
    next.hidden = rows.length === 0;
  }

  /**
   * Draws a button for "all", for the chosen filter, and for each filter that accepts a row.
   * @param {Row[]} rows
   */
  #drawFilters(rows) {
    /** @type {Map<string, {filter: Filter<Row>, count: number}>} */
    const choices = new Map();
    for (const filter of [ALL, ...this.#spec.filters]) {
      const count = rows.filter(filter.accepts).length;
      if (count > 0 || filter === ALL || filter === this.#filter) {
        choices.set(filter.label, { filter, count });
      }
    }
    const parent = findPart(this.#section, "states");
    renderList(parent, "state-choice", choices, (button, { filter, count }) => {
      setTexts(button, { state: filter.label, count: formats.count(count) });
      button.dataset.state = filter.look ?? "";
      button.classList.toggle("state", Boolean(filter.look));
      button.setAttribute("aria-pressed", String(filter === this.#filter));
      button.onclick = () => {
        this.#filter = filter;
        this.#drawPage(0);
      };
    });
  }
}
