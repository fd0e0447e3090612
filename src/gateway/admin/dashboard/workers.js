// The table of an endpoint's workers, with its drain buttons.

import { byId, drawMeter, findPart, setTexts } from "./dom.js";
import { formatIfKnown, formats, joinParts } from "./formats.js";
import { drawLastError } from "./links.js";
import { MISSING, PagedTable, compareNames } from "./table.js";

/**
 * These types are the parts of `GET /api/status` that the table uses. `/openapi.json` explains each
 * field.
 *
 * @import {LastError} from "./links.js"
 * @import {Model} from "./models.js"
 *
 * @typedef {"unhealthy" | "draining" | "starting" | "ready" | "stopped"} State
 *
 * @typedef {object} Worker
 * @property {string} id
 * @property {string} name
 * @property {string} url
 * @property {string | null} launch
 * @property {boolean} relayed
 * @property {boolean} tunnel
 * @property {number} round_trip_ms
 * @property {{name: string, memory_mib: number | null}[]} gpus
 * @property {State} state
 * @property {string} reason
 * @property {{backend: string, model: string | null, slots: number | null,
 *   warning: string | null} | null} engine
 * @property {number} price
 * @property {number} in_flight
 * @property {number} foreign
 * @property {boolean} easing_in
 * @property {boolean} drained
 * @property {number} completed
 * @property {number} failed
 * @property {number} failed_recently
 * @property {LastError | null} last_error
 * @property {number | null} tokens_per_second
 * @property {number | null} seconds_per_unit
 * @property {Model[]} models
 * @property {string[]} lacks
 *
 * @typedef {object} Launch A worker that the scaler has ordered. It may not have joined yet.
 * @property {string} id
 * @property {string} group
 * @property {State} state
 * @property {string} reason
 * @property {number} seconds
 * @property {number} price
 * @property {boolean} outdated
 *
 * @typedef {object} Pool An endpoint's workers and launches.
 * @property {string} name
 * @property {string} policy
 * @property {number} ejections
 * @property {Worker[]} workers
 * @property {string | null} join_command
 * @property {{launches: Launch[]} | null} scaling
 */

/**
 * @typedef {Pick<Worker, "id" | "name" | "state" | "reason" | "price">} SharedFields
 *   The fields that both a worker and a launch have.
 * @typedef {{isLaunched: boolean, launch?: Launch}} LaunchFields
 *   Whether usher started the worker, and the worker's launch if the scaler lists it.
 * @typedef {Partial<Omit<Worker, "launch">> & SharedFields & LaunchFields} Row
 *   A row of the table: a worker, or a launch that has not joined and so has no `url`.
 *
 * @typedef {(workerId: string, drained: boolean) => Promise<void>} SetDrained
 *   Asks the gateway to drain a worker or to undo the drain, and throws if that fails.
 */

/** A launch's id ends in a serial number of this many digits. */
const SERIAL_DIGITS = 6;

/** How many of the routes and models that a worker lacks its row names. */
const MAX_LACKS_SHOWN = 3;

/**
 * The states in the order of sorting, with those that need attention first.
 * @type {State[]}
 */
const STATES = ["unhealthy", "draining", "starting", "ready", "stopped"];

/**
 * The ascending order of each column, by the `data-sort` attribute of the column's button.
 * @type {Record<string, (a: Row, b: Row) => number>}
 */
const COMPARATORS = {
  name: (a, b) => compareNames(a.name, b.name),
  state: (a, b) =>
    STATES.indexOf(a.state) - STATES.indexOf(b.state) ||
    Number(hasErrors(b)) - Number(hasErrors(a)),
  load: (a, b) =>
    slotUsage(a) - slotUsage(b) || (a.in_flight ?? MISSING) - (b.in_flight ?? MISSING),
  speed: (a, b) => speedOf(a) - speedOf(b),
  completed: (a, b) => (a.completed ?? MISSING) - (b.completed ?? MISSING),
  failed: (a, b) => (a.failed ?? MISSING) - (b.failed ?? MISSING),
  price: (a, b) => a.price - b.price,
  engine: (a, b) => compareNames(a.engine?.model ?? "", b.engine?.model ?? ""),
};

export class WorkerTable {
  /**
   * All rows of the endpoint, before any filter.
   * @type {Row[]}
   */
  #rows = [];
  #endpointName = "";
  #section;
  #table;
  #setDrained;

  /**
   * @param {HTMLElement} section
   * @param {SetDrained} setDrained
   */
  constructor(section, setDrained) {
    this.#section = section;
    this.#setDrained = setDrained;
    this.#table = new PagedTable(section, {
      rowTemplate: "worker",
      keyOf: (row) => row.id,
      drawRow: (element, row) => this.#drawRow(element, row),
      searchText,
      comparators: COMPARATORS,
      descendingFirst: ["load", "speed", "completed", "failed", "price"],
      filters: [
        { label: "with errors", look: "degraded", accepts: hasErrors },
        ...STATES.map((state) => ({
          label: state,
          look: state,
          accepts: (/** @type {Row} */ row) => row.state === state,
        })),
      ],
      noMatch: "No worker matches.",
    });
  }

  /**
   * Redraws the table with new data. A change of endpoint clears the filters.
   * @param {Pool} pool
   */
  show(pool) {
    const section = this.#section;
    if (pool.name !== this.#endpointName) {
      this.#endpointName = pool.name;
      this.#table.clearFilters();
      setTexts(section, { endpoint: pool.name, outcome: "" });
    }
    this.#rows = workerRows(pool);
    const ejections = pool.ejections > 0 ? ` · ejections: ${formats.count(pool.ejections)}` : "";
    const hasUnits = pool.workers.some((worker) => worker.seconds_per_unit !== null);
    setTexts(section, {
      policy: `policy: ${pool.policy}${ejections}`,
      speedHeading: hasUnits ? "Speed" : "Tokens/s",
      joinCommand: pool.join_command,
    });

    const isEmpty = this.#rows.length === 0;
    const hasScaler = Boolean(pool.scaling);
    findPart(section, "tools").hidden = isEmpty;
    findPart(section, "list").hidden = isEmpty;
    findPart(section, "none-launched").hidden = !(isEmpty && hasScaler);
    findPart(section, "none-joined").hidden = !(isEmpty && !hasScaler);
    findPart(section, "join").hidden = !pool.join_command;
    this.#table.show(this.#rows);
  }

  /**
   * @param {HTMLElement} element
   * @param {Row} row
   */
  #drawRow(element, row) {
    const action = actionLabel(row);
    const slots = formatIfKnown(row.engine?.slots, formats.count, "∞");
    const isErring = hasRecentFailures(row);
    element.dataset.state = hasErrors(row) && row.state === "ready" ? "degraded" : row.state;
    setTexts(element, {
      name: row.name === row.id ? "" : row.name,
      id: row.id,
      location: locationText(row),
      state: row.state,
      reason: reasonText(row),
      load: formatIfKnown(row.in_flight, (open) => `${formats.count(open)} / ${slots}`),
      foreign: row.foreign ? `+ ${formats.count(row.foreign)} from elsewhere` : "",
      speed: speedText(row),
      completed: formatIfKnown(row.completed, formats.count),
      failed: formatIfKnown(row.failed, formats.count),
      price: formats.dollars(row.price),
      model: row.engine?.model,
      backend: joinParts(row.engine?.backend, modelCountText(row)),
      gpus: gpuText(row),
      action,
    });

    findPart(element, "speed").dataset.unit = row.seconds_per_unit ? "" : "tokens/s";
    drawLastError(findPart(element, "error"), row.last_error);
    findPart(element, "error").classList.toggle("bad", isErring);
    findPart(element, "failed").classList.toggle("bad", isErring);
    drawMeter(findPart(element, "meter"), slotUsage(row));
    findPart(element, "meter").hidden = !row.engine?.slots;

    const button = findPart(element, "action");
    const spokenAction = action === "Undo" ? "Undo the drain of" : action;
    button.setAttribute("aria-label", `${spokenAction} ${row.name}`);
    button.onclick = () => this.#confirmAction(row, action);
  }

  /**
   * Opens the dialog that asks before a drain or its undoing, and acts if the user agrees.
   * @param {Row} row
   * @param {ReturnType<typeof actionLabel>} action
   */
  #confirmAction(row, action) {
    const dialog = /** @type {HTMLDialogElement} */ (byId("confirm"));
    const isDrain = action === "Drain";
    const isLastReady = row.state === "ready" && rowsInState(this.#rows, "ready").length === 1;
    const afterDrain = row.isLaunched
      ? "Then usher stops it for good, and starts another if one is needed."
      : "It keeps running, and you can undo this.";
    setTexts(dialog, {
      question: isDrain ? `Drain ${row.name}?` : `Put ${row.name} back to work?`,
      effect: isDrain
        ? `It finishes its open requests and gets no new ones. ${afterDrain}`
        : "It will get requests again.",
      warning: isLastReady ? `It is the last ready worker of ${this.#endpointName}.` : "",
      verb: isDrain ? "Drain" : "Undo drain",
      failure: "",
    });
    findPart(dialog, "proceed").onclick = async () => {
      try {
        await this.#setDrained(row.id, isDrain);
        dialog.close();
        const outcome = isDrain ? `Drained ${row.name}.` : `Undid the drain of ${row.name}.`;
        setTexts(this.#section, { outcome });
      } catch (error) {
        setTexts(dialog, { failure: `That failed. ${/** @type {Error} */ (error).message}` });
      }
    };
    dialog.showModal();
  }
}

/**
 * Returns a row for each of an endpoint's workers, and for each launch that has no worker yet.
 * @type {(pool: Pool) => Row[]}
 */
export function workerRows({ workers, scaling }) {
  const launches = new Map(scaling?.launches.map((launch) => [launch.id, launch]));
  const joined = workers.map((worker) => ({
    ...worker,
    isLaunched: worker.launch !== null,
    launch: launches.get(worker.launch ?? ""),
  }));
  // A launch's `in_pool` cannot tell whether it has a row already. On a follower that field
  // describes the leader's pool, which can be ahead of this gateway's pool or behind it.
  const joinedLaunchIds = new Set(workers.map((worker) => worker.launch));
  const notJoined = [...launches.values()]
    .filter((launch) => !joinedLaunchIds.has(launch.id))
    .map((launch) => ({
      ...launch,
      // This is the name that the gateway will give the launch's worker.
      name: `${launch.group}-${launch.id.slice(-SERIAL_DIGITS)}`,
      isLaunched: true,
      launch,
    }));
  return [...joined, ...notJoined];
}

/**
 * Returns a new array of the rows that are in `state`.
 * @type {(rows: Row[], state: State) => Row[]}
 */
export function rowsInState(rows, state) {
  return rows.filter((row) => row.state === state);
}

/** @param {Row} row */
function hasRecentFailures({ failed_recently = 0 }) {
  return failed_recently > 0;
}

/**
 * Tells whether a worker has failed lately, or is flagged as lacking a route or a model.
 * @param {Row} row
 */
function hasErrors(row) {
  return hasRecentFailures(row) || Boolean(row.lacks?.length);
}

/** @param {Row} row */
function searchText({ id, name, url, state, reason, engine, last_error, models = [], lacks = [] }) {
  const texts = [id, name, url, state, reason, engine?.model, engine?.backend, last_error?.message];
  return [...texts, ...models.map((model) => model.name), ...lacks];
}

/**
 * Returns the tokens or the units that a worker makes in a second.
 * @param {Row} row
 */
function speedOf({ tokens_per_second, seconds_per_unit }) {
  return seconds_per_unit ? 1 / seconds_per_unit : (tokens_per_second ?? MISSING);
}

/**
 * Returns a worker's tokens a second, or a text such as "250 ms/unit" if it generates no text.
 * @param {Row} row
 */
function speedText({ tokens_per_second, seconds_per_unit }) {
  if (!seconds_per_unit) return formatIfKnown(tokens_per_second, formats.short);
  // A character of speech may take less than a millisecond, so the milliseconds are not rounded.
  if (seconds_per_unit < 1) return `${formats.short(1000 * seconds_per_unit)} ms/unit`;
  return `${formats.short(seconds_per_unit)} s/unit`;
}

/** @param {Row} row */
function modelCountText({ models = [] }) {
  return models.length > 1 ? `${formats.count(models.length)} models` : "";
}

/** @param {string[]} lacks */
function lacksText(lacks) {
  if (lacks.length === 0) return "";
  const leftOut = lacks.length - MAX_LACKS_SHOWN;
  const more = leftOut > 0 ? ` and ${leftOut} more` : "";
  return `keeps answering 404 for ${lacks.slice(0, MAX_LACKS_SHOWN).join(", ")}${more}`;
}

/**
 * Returns a worker's requests as a fraction of its slots, or 0 if the slots are not known.
 * @param {Row} row
 */
function slotUsage({ in_flight = 0, foreign = 0, engine }) {
  return (in_flight + foreign) / (engine?.slots || Infinity);
}

/**
 * Returns the line under a worker's id, which says where the worker runs.
 * @param {Row} row
 */
function locationText({ url, relayed, tunnel, round_trip_ms, launch }) {
  return joinParts(
    tunnel ? "tunnel" : url,
    relayed && !tunnel && "relayed",
    round_trip_ms && `${formats.count(round_trip_ms)} ms round trip`,
    launch && `group ${launch.group}`,
  );
}

/**
 * Returns a worker's GPUs by kind, as in "2 × NVIDIA L40S 45 GiB".
 * @param {Row} row
 */
function gpuText({ gpus = [] }) {
  const kinds = gpus.map(({ name, memory_mib }) =>
    memory_mib ? `${name} ${Math.round(memory_mib / 1024)} GiB` : name,
  );
  const countOf = (/** @type {string} */ kind) => kinds.filter((other) => other === kind).length;
  return joinParts(...[...new Set(kinds)].map((kind) => `${countOf(kind)} × ${kind}`));
}

/**
 * Returns the line under a worker's state, which explains that state.
 * @param {Row} row
 */
function reasonText({ url, reason, engine, easing_in, launch, failed_recently, lacks = [] }) {
  return joinParts(
    reason,
    failed_recently && `${formats.count(failed_recently)} failed in the last minute`,
    lacksText(lacks),
    engine?.warning,
    !url && launch && `for ${formats.duration(launch.seconds)}`,
    easing_in && "easing in",
    launch?.outdated && "its group's definition has changed",
  );
}

/**
 * Returns the label of a row's button, or "" if the row has no button.
 * @type {(row: Row) => "Drain" | "Undo" | ""}
 */
function actionLabel({ url, state, drained, isLaunched }) {
  if (!url || state === "stopped") return "";
  if (state !== "draining") return "Drain";
  // The scaler stops a launched worker once it is drained, so that drain cannot be undone.
  return drained && !isLaunched ? "Undo" : "";
}
