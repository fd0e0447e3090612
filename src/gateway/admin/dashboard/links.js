// The URL fragments that name the pages, and the links that several pages draw.
//
// `#/NAME` is an endpoint. The other pages have no slash after the `#`, so that no endpoint's name
// can hide one: `#overview`, `#keys`, `#requests`, and `#requests/ID` with one request opened.

import { findPart, renderList, setTexts } from "./dom.js";
import { formats } from "./formats.js";

/**
 * @typedef {{page: "overview" | "keys" | "requests" | "endpoint", subject: string}} Route
 *   A page, with the name of its endpoint or the id of its opened request, or else "".
 * @typedef {{message: string, unix_ms: number, request_id: string | null}} LastError
 */

/** @param {string} name */
export function linkToEndpoint(name) {
  return `#/${encodeURIComponent(name)}`;
}

/** @param {string} id */
export function linkToRequest(id) {
  return `#requests/${encodeURIComponent(id)}`;
}

/**
 * Returns the page that a fragment names. If it names none, that is the page of the only endpoint,
 * or else the overview.
 * @type {(fragment: string, endpointNames: string[]) => Route}
 */
export function routeOf(fragment, endpointNames) {
  const [page, ...rest] = fragment.slice(1).split("/");
  const subject = decode(rest.join("/"));
  if (page === "overview" || page === "keys" || page === "requests") return { page, subject };
  if (page === "" && endpointNames.includes(subject)) return { page: "endpoint", subject };
  if (endpointNames.length === 1) return { page: "endpoint", subject: endpointNames[0] };
  return { page: "overview", subject: "" };
}

/** @param {string} text */
function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    // A stray `%` was typed by hand, and so stands for itself.
    return text;
  }
}

/**
 * Sets a link's text and its target. Without a target, the link is plain text.
 * @type {(link: HTMLElement, text: string, target: string | null) => void}
 */
export function drawLink(link, text, target) {
  if (link.textContent !== text) {
    link.textContent = text;
  }
  if (target) {
    link.setAttribute("href", target);
  } else {
    link.removeAttribute("href");
  }
}

/**
 * Shows an error's time and message in `parent`, or empties it if there is no error. The time is a
 * link to the request.
 * @type {(parent: HTMLElement, error: LastError | null | undefined, prefix?: string) => void}
 */
export function drawLastError(parent, error, prefix = "") {
  const errors = new Map(error ? [["latest", error]] : []);
  renderList(parent, "last-error", errors, (element, { message, unix_ms, request_id }) => {
    const target = request_id && linkToRequest(request_id);
    drawLink(findPart(element, "time"), prefix + formats.moment(unix_ms), target);
    setTexts(element, { message });
    // A table cuts a long message short.
    element.title = message;
  });
}
