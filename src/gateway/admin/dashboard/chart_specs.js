// What each of an endpoint's traffic charts shows. charts.js draws them.

import { formatIfKnown, formats } from "./formats.js";

/**
 * @import {LiveValues, Metric, Point} from "./charts.js"
 *
 * @typedef {object} ChartSpec What one chart shows.
 * @property {string} title
 * @property {Metric} metric The metric of the main line and of the headline number.
 * @property {{metric: Metric, legend: string}} [secondLine]
 * @property {(value: number) => string} format Formats the headline number.
 * @property {(value: number) => string} [formatTick] Formats the y axis. It defaults to `short`.
 * @property {boolean} [isTrouble] Whether any value above zero is bad, and is drawn in red.
 * @property {number} minAxisTop The y axis reaches at least this, so that noise stays small.
 * @property {(point: Partial<Point & LiveValues>) => string} note The text beside the headline.
 */

/** @type {ChartSpec[]} */
export const CHART_SPECS = [
  {
    title: "Ready workers",
    metric: "ready",
    format: formats.count,
    minAxisTop: 2,
    note: ({ workers }) => formatIfKnown(workers, (count) => `of ${formats.count(count)}`),
  },
  {
    title: "Requests in flight",
    metric: "in_flight",
    format: formats.count,
    minAxisTop: 4,
    note: ({ slots }) => (slots ? `on ${formats.count(slots)} slots` : ""),
  },
  {
    title: "Queue",
    metric: "queue_depth",
    format: formats.count,
    minAxisTop: 4,
    note: () => "waiting for a slot",
  },
  {
    title: "Errors per second",
    metric: "errors_per_second",
    format: formats.short,
    isTrouble: true,
    minAxisTop: 1,
    note: () => "failed or refused",
  },
  {
    title: "Request duration",
    metric: "duration_p50",
    secondLine: { metric: "duration_p95", legend: "p95" },
    format: formats.latency,
    formatTick: formats.latency,
    minAxisTop: 0.1,
    note: ({ duration_p95 }) =>
      formatIfKnown(duration_p95, (seconds) => `median, p95 ${formats.latency(seconds)}`),
  },
  {
    title: "Time to first token",
    metric: "ttft_p50",
    secondLine: { metric: "ttft_p95", legend: "p95" },
    format: formats.latency,
    formatTick: formats.latency,
    minAxisTop: 0.1,
    note: ({ ttft_p95 }) =>
      formatIfKnown(ttft_p95, (seconds) => `median, p95 ${formats.latency(seconds)}`),
  },
  {
    title: "Tokens per second",
    metric: "tokens_per_second",
    format: formats.count,
    minAxisTop: 10,
    note: ({ requests_per_second }) =>
      formatIfKnown(requests_per_second, (rate) => `in ${formats.short(rate)} requests/s`),
  },
  {
    title: "Spend per hour",
    metric: "price_per_hour",
    format: formats.dollars,
    formatTick: (price) => `$${formats.short(price)}`,
    minAxisTop: 2,
    note: ({ price_per_hour }) =>
      formatIfKnown(price_per_hour, (price) => `${formats.dollars(price * 24)} a day`),
  },
];
