// The top of every page, and the browser's title. They show trouble on any endpoint.

import { byId, findPart, renderList, setTexts } from "./dom.js";
import { formats, joinParts } from "./formats.js";
import { healthOf, troubledEndpoints } from "./health.js";
import { drawLink, linkToEndpoint } from "./links.js";
import { budgetWarning } from "./spend.js";
import { rowsInState, workerRows } from "./workers.js";

/**
 * @import {Resource} from "./api.js"
 * @import {Endpoint} from "./endpoint.js"
 * @import {Status} from "./gateway.js"
 * @import {Route} from "./links.js"
 * @import {SpendReport} from "./spend.js"
 *
 * @typedef {ReturnType<typeof troubledEndpoints>} Troubled
 */

/** With more endpoints than this, only the one that is shown has a tab. The overview lists all. */
const MAX_TABS = 6;

/** How many endpoints the line about trouble names. It only counts the others. */
const MAX_NAMED = 4;

const PAGE_TITLES = { overview: "Overview", requests: "Requests", keys: "Keys and teams" };

/** @type {(status: Resource<Status>, spend: SpendReport | null, route: Route) => void} */
export function drawHeader(status, spend, route) {
  const endpoints = status.value?.endpoints ?? [];
  const troubled = troubledEndpoints(endpoints);
  const shown = route.page === "endpoint" ? route.subject : null;
  drawConnection(status.error !== null, troubled, route);
  drawPageLinks(route, spend);
  drawEndpointLinks(endpoints, shown);
  drawTrouble(troubled.filter(({ name }) => name !== shown));
}

/**
 * Shows in the title and the header whether the gateway answers and all is well. It greys the page
 * if the gateway does not answer.
 * @type {(isOffline: boolean, troubled: Troubled, route: Route) => void}
 */
function drawConnection(isOffline, troubled, { page, subject }) {
  const worst = troubled.at(0);
  const count = worst && `${formats.count(troubled.length)} in trouble`;
  const summary = worst && troubled.length === 1 ? `${worst.name} ${worst.health.state}` : count;
  const pageTitle = page === "endpoint" ? subject : PAGE_TITLES[page];
  document.title = joinParts(isOffline ? "offline" : summary && `⚠ ${summary}`, pageTitle, "usher");
  document.body.classList.toggle("stale", isOffline);
  byId("connection").dataset.state = isOffline ? "unhealthy" : (worst?.health.look ?? "ready");
  setTexts(document, { connection: isOffline ? "offline" : joinParts("live", count) });
}

/** @type {(route: Route, spend: SpendReport | null) => void} */
function drawPageLinks(route, spend) {
  const nav = byId("pages");
  for (const page of Object.keys(PAGE_TITLES)) {
    findPart(nav, page).setAttribute("aria-current", String(page === route.page));
  }
  const warning = spend && budgetWarning(spend);
  const badge = findPart(nav, "budgets");
  badge.hidden = !warning;
  badge.dataset.state = warning?.look ?? "";
  setTexts(nav, { budgets: warning?.text });
}

/** @type {(endpoints: Endpoint[], shown: string | null) => void} */
function drawEndpointLinks(endpoints, shown) {
  const listed = endpoints.filter(({ name }) => endpoints.length <= MAX_TABS || name === shown);
  const byName = new Map(listed.map((endpoint) => [endpoint.name, endpoint]));
  renderList(byId("endpoints"), "endpoint-link", byName, (link, endpoint, name) => {
    const health = healthOf(endpoint);
    const rows = workerRows(endpoint);
    const ready = rowsInState(rows, "ready").length;
    const readyOfAll = `${formats.count(ready)} of ${formats.count(rows.length)} ready`;
    setTexts(link, {
      name,
      verdict: health.isTrouble ? health.state : "",
      summary: rows.length > 0 ? readyOfAll : "no workers",
    });
    link.dataset.state = health.look;
    link.setAttribute("href", linkToEndpoint(name));
    link.setAttribute("aria-current", String(name === shown));
  });
}

/**
 * Draws the line that leads to the endpoints in trouble. It leaves out their reasons, whose numbers
 * change every second, because a screen reader reads the line out whenever it changes.
 * @param {Troubled} troubled
 */
function drawTrouble(troubled) {
  const line = byId("trouble");
  line.hidden = troubled.length === 0;
  line.dataset.state = troubled.at(0)?.health.look ?? "";
  const named = new Map(troubled.slice(0, MAX_NAMED).map(({ name, health }) => [name, health]));
  renderList(findPart(line, "links"), "trouble-link", named, (link, health, name) => {
    link.dataset.state = health.look;
    drawLink(link, `${name} is ${health.state}`, linkToEndpoint(name));
  });
  const others = troubled.length - named.size;
  setTexts(line, { more: others > 0 ? `and ${formats.count(others)} more` : "" });
}
