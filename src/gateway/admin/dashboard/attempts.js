// The cards of one request's attempts. Each has the gateway's forecast beside the outcome.

import { findPart, renderList, setTexts } from "./dom.js";
import { formatIfKnown, formats, joinParts } from "./formats.js";

/**
 * These types are the parts of `GET /api/requests/ID` that the cards use. `/openapi.json` explains
 * each field.
 *
 * @typedef {object} Decision One attempt, or a refusal.
 * @property {string} endpoint
 * @property {string} key
 * @property {string} policy
 * @property {number} unix_ms
 * @property {number} queued_ms
 * @property {number} prompt_tokens
 * @property {number} output_tokens
 * @property {string | null} worker
 * @property {string} reason
 * @property {Candidate[]} candidates The chosen worker comes first.
 * @property {string | null} failure
 * @property {string} outcome
 * @property {number | null} ttft_ms
 * @property {number | null} duration_ms
 * @property {Usage | null} usage
 *
 * @typedef {object} Candidate
 * @property {string} worker
 * @property {string} tier
 * @property {number} score
 * @property {number} wait
 * @property {number} finish
 * @property {number} in_flight
 * @property {number} warm_tokens
 *
 * @typedef {object} Usage
 * @property {number} prompt_tokens
 * @property {number} completion_tokens
 * @property {number | null} cached_tokens
 * @property {boolean} estimated
 */

/** The `data-state` that gives each outcome its colour and its mark, worst first. */
export const OUTCOME_LOOKS = new Map([
  ["failed", "unhealthy"],
  ["stalled", "unhealthy"],
  ["refused", "degraded"],
  ["invalid", "degraded"],
  ["cancelled", "stopped"],
  ["unused", "stopped"],
  ["open", "starting"],
  ["completed", "ready"],
]);

/** @type {(parent: HTMLElement, decisions: Decision[], nameOf: (id: string) => string) => void} */
export function drawAttempts(parent, decisions, nameOf) {
  const byNumber = new Map(decisions.map((decision, index) => [String(index + 1), decision]));
  renderList(parent, "attempt", byNumber, (card, decision, number) => {
    const { worker, reason, failure, endpoint, key } = decision;
    card.dataset.state = OUTCOME_LOOKS.get(decision.outcome) ?? "degraded";
    setTexts(card, {
      title: worker ? `Attempt ${number} on ${nameOf(worker)}` : "Reached no worker",
      outcome: decision.outcome,
      context: joinParts(
        formats.moment(decision.unix_ms),
        endpoint && `endpoint ${endpoint}`,
        key ? `key ${key}` : "no valid key",
        !worker && `${formats.millis(decision.queued_ms)} in the queue`,
        worker && nameOf(worker) !== worker && `worker ${worker}`,
      ),
      failure,
      // A refusal's failure may only repeat its reason.
      reason: worker ? `${decision.policy} chose it: ${reason}` : reason === failure ? "" : reason,
    });
    findPart(card, "figures").hidden = !worker;
    drawComparison(findPart(card, "comparison"), decision);
    drawCandidates(findPart(card, "candidates"), decision.candidates, nameOf);
  });
}

/** @type {(body: HTMLElement, decision: Decision) => void} */
function drawComparison(body, decision) {
  const { usage } = decision;
  const chosen = decision.candidates.at(0);
  /** @type {(tokens: number) => string} */
  const counted = (tokens) => (usage?.estimated ? "~" : "") + formats.count(tokens);
  const { count, latency, millis } = formats;
  const known = formatIfKnown;
  // Each measure has its forecast, and then its outcome.
  const rows = new Map([
    ["Time in the queue", ["", millis(decision.queued_ms)]],
    ["First token", ["", known(decision.ttft_ms, millis)]],
    ["Duration", [known(chosen?.finish, latency), known(decision.duration_ms, millis)]],
    ["Prompt tokens", [count(decision.prompt_tokens), known(usage?.prompt_tokens, counted)]],
    ["Cached tokens", [known(chosen?.warm_tokens, count), known(usage?.cached_tokens, count)]],
    ["Output tokens", [count(decision.output_tokens), known(usage?.completion_tokens, counted)]],
  ]);
  renderList(body, "comparison-row", rows, (row, [forecast, actual], measure) => {
    setTexts(row, { measure, forecast: forecast || "–", actual: actual || "–" });
  });
}

/** @type {(body: HTMLElement, candidates: Candidate[], nameOf: (id: string) => string) => void} */
function drawCandidates(body, candidates, nameOf) {
  const byWorker = new Map(candidates.map((candidate) => [candidate.worker, candidate]));
  renderList(body, "candidate-row", byWorker, (row, candidate) => {
    setTexts(row, {
      worker: nameOf(candidate.worker),
      tier: candidate.tier,
      load: formats.count(candidate.in_flight),
      wait: formats.latency(candidate.wait),
      finish: formats.latency(candidate.finish),
      score: formats.short(candidate.score),
    });
  });
}
