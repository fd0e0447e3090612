// The dashboard's entry point. It polls the gateway's status, and shows the page that the URL's
// fragment names. A page fetches whatever else it needs, and only while it is shown.

import { Resource, callApi } from "./api.js";
import { byId } from "./dom.js";
import { EndpointPage } from "./endpoint.js";
import { drawGateway, drawNotices } from "./gateway.js";
import { drawHeader } from "./header.js";
import { routeOf } from "./links.js";
import { OverviewPage } from "./overview.js";
import { RequestsPage } from "./requests.js";
import { SpendPage } from "./spend.js";

/**
 * @import {Status} from "./gateway.js"
 * @import {Route} from "./links.js"
 * @import {SpendReport} from "./spend.js"
 *
 * @typedef {object} Page
 * @property {HTMLElement} element
 * @property {(status: Status, subject: string) => void} draw `subject` is that of the route.
 * @property {() => void} [refresh] Starts to load the page's own data. It follows a `draw`.
 */

/**
 * The pause between refreshes is this many times as long as the last refresh took, within the two
 * bounds below. The status of a large pool is costly to the gateway, and so is fetched less often.
 * The upper bound leaves time for a new failure to show within 5 seconds.
 */
const PAUSE_FACTOR = 8;
const MIN_PAUSE_MS = 1000;
const MAX_PAUSE_MS = 3000;

/** How old the spend may get on the pages where only the header's warning depends on it. */
const BACKGROUND_SPEND_AGE_MS = 30_000;

/** Ends the current pause between refreshes. Each pause replaces this function. */
let refreshNow = () => {};

/** @type {Resource<Status>} */
const status = new Resource(() => callApi("api/status"), drawAndRefreshPage);
/** @type {Resource<SpendReport>} */
const spend = new Resource(() => callApi("api/spend"), draw);

/** @type {Record<Route["page"], Page>} */
const pages = {
  overview: new OverviewPage(),
  endpoint: new EndpointPage(draw, setDrained),
  requests: new RequestsPage(draw),
  keys: new SpendPage(spend),
};

addEventListener("hashchange", drawAndRefreshPage);
document.addEventListener("visibilitychange", () => refreshNow());
pollForever();

/** Refreshes the status again and again. A hidden tab loads once, and then waits to be shown. */
async function pollForever() {
  while (true) {
    const startedAt = performance.now();
    if (!document.hidden || !status.value) {
      // A mistake in drawing one answer must not leave the page showing that answer for ever.
      await status.refresh().catch(reportError);
    }
    const elapsedMs = performance.now() - startedAt;
    const pauseMs = Math.max(MIN_PAUSE_MS, Math.min(PAUSE_FACTOR * elapsedMs, MAX_PAUSE_MS));
    await new Promise((resolve) => {
      refreshNow = () => resolve(null);
      setTimeout(resolve, pauseMs);
    });
  }
}

function currentRoute() {
  const names = status.value?.endpoints.map(({ name }) => name) ?? [];
  return routeOf(location.hash, names);
}

function drawAndRefreshPage() {
  draw();
  if (!status.value || status.error) return;
  pages[currentRoute().page].refresh?.();
  spend.refresh(BACKGROUND_SPEND_AGE_MS);
}

/** Draws everything from the data that has been loaded. */
function draw() {
  const route = currentRoute();
  drawHeader(status, spend.value, route);
  drawNotices(status);
  if (!status.value) return;

  byId("main").hidden = false;
  byId("no-endpoints").hidden = status.value.endpoints.length > 0;
  const page = pages[route.page];
  if (!page.element.isConnected) {
    byId("page").replaceChildren(page.element);
    scrollTo(0, 0);
  }
  page.draw(status.value, route.subject);
  drawGateway(status.value);
}

/**
 * Drains a worker or undoes its drain, and has the page refreshed to show the result.
 * @type {(workerId: string, drained: boolean) => Promise<void>}
 */
async function setDrained(workerId, drained) {
  await callApi(`api/workers/${encodeURIComponent(workerId)}/drain`, drained ? "PUT" : "DELETE");
  refreshNow();
}
