// The table of an endpoint's workers: filter, order, pages, and draining.

import { formats, ifKnown } from "./charts.js";
import { byId, fill, fillList, part } from "./dom.js";

/**
 * @typedef {"unhealthy" | "draining" | "starting" | "ready" | "stopped"} State
 *
 * @typedef {object} Worker
 * @property {string} id
 * @property {string} url
 * @property {string | null} launch
 * @property {boolean} relayed
 * @property {State} state
 * @property {string} reason
 * @property {{backend: string, model: string | null, slots: number | null} | null} engine
 * @property {number} price
 * @property {number} in_flight
 * @property {number} foreign
 * @property {boolean} easing_in
 * @property {boolean} drained
 * @property {number} completed
 * @property {number | null} tokens_per_second
 *
 * @typedef {object} Launch
 * @property {string} id
 * @property {string} group
 * @property {State} state
 * @property {string} reason
 * @property {number} seconds
 * @property {number} price
 * @property {boolean} outdated
 *
 * @typedef {object} Pool
 * @property {string} name
 * @property {string} policy
 * @property {number} ejections
 * @property {Worker[]} workers
 * @property {{launches: Launch[]} | null} scaling
 *
 * @typedef {Partial<Omit<Worker, "launch">> & Pick<Worker, "id" | "state" | "reason" | "price"> & Origin} Row
 *   A worker, or a launch that has not joined and so has no `url`.
 * @typedef {{isLaunched: boolean, launch?: Launch}} Origin
 *
 * @typedef {(id: string, drained: boolean) => Promise<void>} SetDrained
 */

const PAGE_ROWS = 25;

/** @type {State[]} Those that need a look come first. */
const STATES = ["unhealthy", "draining", "starting", "ready", "stopped"];

const alphabet = new Intl.Collator("en", { numeric: true });

/** @type {Record<string, (a: Row, b: Row) => number>} Ascending orders, by the `data-sort` of their column. */
const ORDERS = {
  name: (a, b) => alphabet.compare(a.id, b.id),
  state: (a, b) => STATES.indexOf(a.state) - STATES.indexOf(b.state),
  load: (a, b) => fullness(a) - fullness(b) || (a.in_flight ?? -1) - (b.in_flight ?? -1),
  speed: (a, b) => (a.tokens_per_second ?? -1) - (b.tokens_per_second ?? -1),
  completed: (a, b) => (a.completed ?? -1) - (b.completed ?? -1),
  price: (a, b) => a.price - b.price,
  engine: (a, b) => alphabet.compare(a.engine?.model ?? "", b.engine?.model ?? ""),
};
const HIGHEST_FIRST = ["load", "speed", "completed", "price"];

export class WorkerTable {
  /** @type {Row[]} */
  #rows = [];
  #endpoint = "";
  /** @type {State | "all"} */
  #state = "all";
  #order = { column: "state", sign: 1 };
  #page = 0;
  #section;
  #search;
  #setDrained;

  /**
   * @param {HTMLElement} section
   * @param {SetDrained} setDrained
   */
  constructor(section, setDrained) {
    this.#section = section;
    this.#setDrained = setDrained;
    this.#search = /** @type {HTMLInputElement} */ (part(section, "search"));
    this.#search.oninput = () => this.#turnTo(0);
    part(section, "previous").onclick = () => this.#turnTo(this.#page - 1);
    part(section, "next").onclick = () => this.#turnTo(this.#page + 1);
    for (const button of section.getElementsByTagName("thead")[0].querySelectorAll("button")) {
      button.onclick = () => this.#sortBy(button);
    }
  }

  /** @param {Pool} pool */
  show(pool) {
    if (pool.name !== this.#endpoint) {
      [this.#endpoint, this.#state, this.#search.value, this.#page] = [pool.name, "all", "", 0];
      fill(this.#section, { endpoint: pool.name, outcome: "" });
    }
    this.#rows = rowsOf(pool);
    const ejections = pool.ejections ? ` · ejections: ${formats.count(pool.ejections)}` : "";
    fill(this.#section, { policy: `policy: ${pool.policy}${ejections}` });

    const isEmpty = this.#rows.length === 0;
    part(this.#section, "tools").hidden = part(this.#section, "list").hidden = isEmpty;
    part(this.#section, "none-launched").hidden = !isEmpty || !pool.scaling;
    part(this.#section, "none-joined").hidden = !isEmpty || !!pool.scaling;
    this.#turnTo(this.#page);
  }

  /** @param {HTMLElement} button */
  #sortBy(button) {
    const column = button.dataset.sort ?? "";
    const firstSign = HIGHEST_FIRST.includes(column) ? -1 : 1;
    this.#order = { column, sign: column === this.#order.column ? -this.#order.sign : firstSign };
    this.#section.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    button.parentElement?.setAttribute("aria-sort", this.#order.sign > 0 ? "ascending" : "descending");
    this.#turnTo(0);
  }

  /** @param {number} page The nearest that exists is drawn. */
  #turnTo(page) {
    const words = this.#search.value.toLowerCase().match(/\S+/g);
    const found = words ? this.#rows.filter((row) => mentions(row, words)) : this.#rows;
    const { column, sign } = this.#order;
    const listed = inState(found, this.#state).sort((a, b) => sign * ORDERS[column](a, b) || ORDERS.name(a, b));
    const lastPage = Math.ceil(listed.length / PAGE_ROWS) - 1;
    this.#page = Math.max(0, Math.min(page, lastPage));

    const focused = document.activeElement;
    const first = this.#page * PAGE_ROWS;
    const shown = new Map(listed.slice(first, first + PAGE_ROWS).map((row) => [row.id, row]));
    fillList(part(this.#section, "rows"), "worker", shown, (element, row) => this.#drawRow(element, row));
    this.#drawStates(found);
    // If what had the focus has gone, the keyboard goes on from the table and not from the top of the page.
    if (focused?.checkVisibility() === false) part(this.#section, "list").focus({ preventScroll: true });

    const [from, to, total] = [first + 1, first + shown.size, listed.length].map(formats.count);
    fill(this.#section, { range: shown.size ? `${from}–${to} of ${total}` : "No worker matches." });
    part(this.#section, "pager").hidden = lastPage === 0;
    part(this.#section, "previous").setAttribute("aria-disabled", String(this.#page === 0));
    part(this.#section, "next").setAttribute("aria-disabled", String(this.#page >= lastPage));
  }

  /** @param {Row[]} rows */
  #drawStates(rows) {
    const states = /** @type {const} */ (["all", ...STATES]);
    const counts = states.map((state) => ({ state, count: inState(rows, state).length }));
    const offered = counts.filter(({ state, count }) => count > 0 || state === "all" || state === this.#state);
    const choices = new Map(offered.map((choice) => [choice.state, choice]));
    fillList(part(this.#section, "states"), "state-choice", choices, (button, { state, count }) => {
      fill(button, { state, count: formats.count(count) });
      button.dataset.state = state;
      button.classList.toggle("state", state !== "all");
      button.setAttribute("aria-pressed", String(state === this.#state));
      button.onclick = () => {
        this.#state = state;
        this.#turnTo(0);
      };
    });
  }

  /**
   * @param {HTMLElement} element
   * @param {Row} row
   */
  #drawRow(element, row) {
    const action = actionFor(row);
    const slots = row.engine?.slots;
    element.dataset.state = row.state;
    fill(element, {
      id: row.id,
      place: placeOf(row),
      state: row.state,
      reason: reasonOf(row),
      load: ifKnown(row.in_flight, (open) => `${formats.count(open)} / ${ifKnown(slots, formats.count, "∞")}`),
      foreign: row.foreign ? `+ ${formats.count(row.foreign)} from elsewhere` : "",
      speed: ifKnown(row.tokens_per_second, formats.short),
      completed: ifKnown(row.completed, formats.count),
      price: formats.dollars(row.price),
      model: row.engine?.model,
      backend: row.engine?.backend,
      action,
    });
    part(element, "meter").hidden = !slots;
    part(element, "meter").classList.toggle("full", fullness(row) >= 1);
    part(element, "level").style.width = `${100 * Math.min(fullness(row), 1)}%`;
    part(element, "action").setAttribute("aria-label", `${action === "Undo" ? "Undo the drain of" : action} ${row.id}`);
    part(element, "action").onclick = () => this.#confirm(row, action === "Drain");
  }

  /**
   * @param {Row} row
   * @param {boolean} drained
   */
  #confirm(row, drained) {
    const dialog = /** @type {HTMLDialogElement} */ (byId("confirm"));
    const isLast = row.state === "ready" && inState(this.#rows, "ready").length === 1;
    const fate = row.isLaunched
      ? "Then usher stops it for good, and starts another if one is needed."
      : "It keeps running, and you can undo this.";
    fill(dialog, {
      question: drained ? `Drain ${row.id}?` : `Put ${row.id} back to work?`,
      effect: drained ? `It finishes its open requests and gets no new ones. ${fate}` : "It will get requests again.",
      warning: isLast ? `It is the last ready worker of ${this.#endpoint}.` : "",
      verb: drained ? "Drain" : "Undo drain",
      failure: "",
    });
    part(dialog, "proceed").onclick = async () => {
      try {
        await this.#setDrained(row.id, drained);
        dialog.close();
        fill(this.#section, { outcome: drained ? `Drained ${row.id}.` : `Undid the drain of ${row.id}.` });
      } catch (error) {
        fill(dialog, { failure: `That failed. ${/** @type {Error} */ (error).message}` });
      }
    };
    dialog.showModal();
  }
}

/**
 * An endpoint's workers, and its launches that are not among them.
 * @type {(pool: Pool) => Row[]}
 */
export function rowsOf({ workers, scaling }) {
  const launches = new Map(scaling?.launches.map((launch) => [launch.id, launch]));
  const joined = workers.map((worker) => ({
    ...worker,
    isLaunched: worker.launch !== null,
    launch: launches.get(worker.launch ?? ""),
  }));
  // Not by `in_pool`: on a follower that is the leader's word, which can be ahead of this gateway's or behind it.
  for (const worker of workers) launches.delete(worker.launch ?? "");
  return [...joined, ...[...launches.values()].map((launch) => ({ ...launch, isLaunched: true, launch }))];
}

/** @type {(rows: Row[], state: State | "all") => Row[]} */
export function inState(rows, state) {
  return rows.filter((row) => state === "all" || row.state === state);
}

/** @type {(row: Row, words: string[]) => boolean} */
function mentions({ id, url, state, reason, engine }, words) {
  const text = [id, url, state, reason, engine?.model, engine?.backend].join(" ").toLowerCase();
  return words.every((word) => text.includes(word));
}

/** @param {Row} row */
function fullness({ in_flight = 0, foreign = 0, engine }) {
  return (in_flight + foreign) / (engine?.slots || Infinity);
}

/** @param {Row} row */
function placeOf({ url, relayed, launch }) {
  return [url, relayed && "relayed", launch && `group ${launch.group}`].filter(Boolean).join(" · ");
}

/** @param {Row} row */
function reasonOf({ url, reason, easing_in, launch }) {
  const remarks = [
    reason,
    !url && launch && `for ${formats.duration(launch.seconds)}`,
    easing_in && "easing in",
    launch?.outdated && "its group's definition has changed",
  ];
  return remarks.filter(Boolean).join(" · ");
}

/**
 * The scaler stops a launched worker that is drained, so that cannot be undone.
 * @param {Row} row
 */
function actionFor({ url, state, drained, isLaunched }) {
  if (!url || state === "stopped") return "";
  if (state !== "draining") return "Drain";
  return !isLaunched && drained ? "Undo" : "";
}
