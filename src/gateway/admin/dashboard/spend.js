// The page of keys and teams: what each has spent, and how much of each budget that is.

import { drawMeter, findPart, fromTemplate, renderList, setTexts } from "./dom.js";
import { formats } from "./formats.js";
import { MISSING, PagedTable, compareNames } from "./table.js";

/**
 * These types are those of `GET /api/spend`. `/openapi.json` explains each field.
 *
 * @import {Resource} from "./api.js"
 *
 * @typedef {{teams: Spending[], keys: Spending[]}} SpendReport
 * @typedef {{tokens: number, dollars: number}} Spend
 *
 * @typedef {object} Spending
 * @property {string} name
 * @property {string | null} team
 * @property {Spend} today
 * @property {Spend} this_month
 * @property {Budget[]} budgets
 *
 * @typedef {object} Budget
 * @property {`${"dollars" | "tokens"}_per_${"day" | "month"}`} budget
 * @property {number} limit
 * @property {number} used
 * @property {string} resets_at
 */

/** The share of a budget from which the page warns, as in src/protocol/budget.rs. */
const WARNING_SHARE = 0.8;

/** How old the figures may get. With thousands of keys they are too many to fetch every second. */
const MAX_AGE_MS = 2000;

const USED_UP = { label: "used up", look: "unhealthy" };
const NEARLY_USED = { label: "nearly used", look: "degraded" };

/** @type {Record<string, (a: Spending, b: Spending) => number>} */
const COMPARATORS = {
  name: (a, b) => compareNames(a.name, b.name),
  today: (a, b) => compareSpend(a.today, b.today),
  month: (a, b) => compareSpend(a.this_month, b.this_month),
  budgets: (a, b) => largestShare(a) - largestShare(b) || compareSpend(a.this_month, b.this_month),
};

export class SpendPage {
  element = fromTemplate("spend-page");
  #teams = this.#addTable("Teams", "Team", "No team to show. [[teams]] tables define them.");
  #keys = this.#addTable("Keys", "Key", "No key to show. Keys appear once they are used.");
  #report;

  /** @param {Resource<SpendReport>} report */
  constructor(report) {
    this.#report = report;
  }

  refresh() {
    this.#report.refresh(MAX_AGE_MS);
  }

  draw() {
    const { value, error } = this.#report;
    setTexts(this.element, { loadError: error && `The spend is not current. ${error}` });
    findPart(this.element, "tables").hidden = !value;
    this.#teams.show(value?.teams ?? []);
    this.#keys.show(value?.keys ?? []);
  }

  /** @type {(title: string, column: string, noMatch: string) => PagedTable<Spending>} */
  #addTable(title, column, noMatch) {
    const section = fromTemplate("spend-table");
    setTexts(section, { title, column });
    section.setAttribute("aria-label", title);
    section.querySelector("table")?.setAttribute("aria-label", title);
    findPart(section, "search").setAttribute("aria-label", `Filter ${title.toLowerCase()}`);
    findPart(this.element, "tables").append(section);
    return new PagedTable(section, {
      rowTemplate: "spend-row",
      keyOf: (row) => row.name,
      drawRow,
      searchText: (row) => [row.name, row.team],
      comparators: COMPARATORS,
      descendingFirst: ["today", "month", "budgets"],
      filters: [USED_UP, NEARLY_USED].map((level) => ({
        ...level,
        accepts: (/** @type {Spending} */ row) => levelOf(largestShare(row)) === level,
      })),
      noMatch,
    });
  }
}

/**
 * Counts the keys and teams at the worst level that any has reached, as in "2 used up". It returns
 * `null` if no budget is near its end.
 * @param {SpendReport} report
 */
export function budgetWarning({ teams, keys }) {
  const levels = [...teams, ...keys].map((spending) => levelOf(largestShare(spending)));
  for (const level of [USED_UP, NEARLY_USED]) {
    const count = levels.filter((other) => other === level).length;
    if (count > 0) return { look: level.look, text: `${formats.count(count)} ${level.label}` };
  }
  return null;
}

/** @param {number} share */
function levelOf(share) {
  if (share >= 1) return USED_UP;
  return share >= WARNING_SHARE ? NEARLY_USED : null;
}

/** @param {Spending} spending */
function largestShare({ budgets }) {
  return Math.max(MISSING, ...budgets.map(({ used, limit }) => used / limit));
}

/** @type {(a: Spend, b: Spend) => number} */
function compareSpend(a, b) {
  return a.dollars - b.dollars || a.tokens - b.tokens;
}

/** @type {(element: HTMLElement, row: Spending) => void} */
function drawRow(element, row) {
  setTexts(element, {
    name: row.name,
    team: row.team && `team ${row.team}`,
    today: formats.spend(row.today.dollars),
    todayTokens: `${formats.short(row.today.tokens)} tokens`,
    month: formats.spend(row.this_month.dollars),
    monthTokens: `${formats.short(row.this_month.tokens)} tokens`,
    noBudget: row.budgets.length > 0 ? "" : "no budget",
  });
  const budgets = new Map(row.budgets.map((budget) => [budget.budget, budget]));
  renderList(findPart(element, "budgets"), "budget", budgets, drawBudget);
}

/** @type {(element: HTMLElement, budget: Budget) => void} */
function drawBudget(element, { budget, limit, used, resets_at }) {
  const [unit, , period] = budget.split("_");
  const size = unit === "dollars" ? formats.spend(limit) : `${formats.short(limit)} tokens`;
  const level = levelOf(used / limit);
  const secondsLeft = Math.max(0, Date.parse(resets_at) - Date.now()) / 1000;
  element.dataset.state = level?.look ?? "";
  drawMeter(findPart(element, "meter"), used / limit);
  setTexts(element, {
    // Rounding down keeps a budget with something left from showing as 100%.
    use: `${formats.count(Math.floor((100 * used) / limit))}% of ${size} a ${period}`,
    level: level?.label,
    resets: `resets in ${formats.duration(secondsLeft)}`,
  });
  const amount = unit === "dollars" ? formats.spend(used) : `${formats.count(used)} tokens`;
  element.title = `${amount} used. It resets at ${resets_at}.`;
}
