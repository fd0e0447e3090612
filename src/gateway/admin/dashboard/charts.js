// The SVG line charts of an endpoint's traffic.
//
// A chart's span of time is cut into 75 equal buckets, and the samples in a bucket are merged into
// one point. Over 5 minutes, for example, a point stands for 4 seconds. The SVG's coordinates run
// from 0 to 100 on both axes, with y = 0 at the top.

import { CHART_SPECS } from "./chart_specs.js";
import { findPart, fromTemplate, setTexts } from "./dom.js";
import { formatIfKnown, formats } from "./formats.js";

/**
 * @import {ChartSpec} from "./chart_specs.js"
 *
 * @typedef {object} Sample An endpoint at one moment, from `GET /api/history`.
 * @property {number} unix_ms
 * @property {number} queue_depth
 * @property {number} in_flight
 * @property {number} ready
 * @property {number | null} ttft_p50
 * @property {number | null} ttft_p95
 * @property {number | null} duration_p50
 * @property {number | null} duration_p95
 * @property {number} errors_per_second
 * @property {number} tokens_per_second
 * @property {number} requests_per_second
 * @property {number} price_per_hour
 *
 * @typedef {Exclude<keyof Sample, "unix_ms">} Metric
 *
 * @typedef {{endMs: number} & Record<Metric, number | null>} Point
 *   The merged samples of one bucket, which ends at the Unix time `endMs`.
 *
 * @typedef {{workers: number, slots: number | null} & Partial<Point>} LiveValues
 *   The values that come from the gateway's status, and so are newer than any sample.
 */

const MS_PER_MINUTE = 60_000;

/** The number of points across a chart. More points show more detail, and more noise. */
const POINT_COUNT = 75;

/** The number of recent samples that a headline number merges, because one sample is noisy. */
const HEADLINE_SAMPLES = 5;

/**
 * The charts of one endpoint. They share a cursor: when the user picks a moment in one chart, with
 * the pointer or the arrow keys, every chart shows its numbers for that moment.
 */
export class TrafficCharts {
  /** @type {Sample[]} */
  #samples = [];
  /** @type {LiveValues} */
  #liveValues = { workers: 0, slots: null };
  /** The span of time that the charts cover. It starts as the button that index.html presses. */
  #spanMs = 5 * MS_PER_MINUTE;
  /**
   * The index of the point under the cursor, or `null` to show the present.
   * @type {number | null}
   */
  #cursor = null;
  #charts = CHART_SPECS.map((spec) => new Chart(spec));

  /** @param {HTMLElement} section */
  constructor(section) {
    for (const chart of this.#charts) {
      findPart(section, "charts").append(chart.element);
      this.#listenForCursor(chart.plot);
    }

    const spanButtons = section.querySelectorAll("button");
    for (const button of spanButtons) {
      button.onclick = () => {
        for (const other of spanButtons) {
          other.setAttribute("aria-pressed", String(other === button));
        }
        this.#spanMs = Number(button.dataset.minutes) * MS_PER_MINUTE;
        this.#draw();
      };
    }
  }

  /**
   * Redraws the charts with new data.
   * @param {Sample[]} samples The endpoint's samples, oldest first.
   * @param {LiveValues} liveValues
   */
  show(samples, liveValues) {
    this.#samples = samples;
    this.#liveValues = liveValues;
    this.#draw();
  }

  /** @param {HTMLElement} plot */
  #listenForCursor(plot) {
    plot.onpointermove = ({ clientX }) => {
      const { left, width } = plot.getBoundingClientRect();
      const fraction = (clientX - left) / width;
      this.#moveCursor(Math.round(fraction * (POINT_COUNT - 1)));
    };
    plot.onkeydown = ({ key }) => {
      // A cursor that is not shown starts just past the last point.
      const index = this.#cursor ?? POINT_COUNT;
      if (key === "ArrowLeft") {
        this.#moveCursor(index - 1);
      } else if (key === "ArrowRight") {
        this.#moveCursor(index + 1);
      }
    };
    plot.onpointerleave = () => this.#moveCursor(null);
    plot.onblur = () => this.#moveCursor(null);
  }

  /**
   * Moves the cursor to the point nearest to `index`, or hides the cursor if `index` is `null`.
   * @param {number | null} index
   */
  #moveCursor(index) {
    const cursor = index === null ? null : Math.max(0, Math.min(index, POINT_COUNT - 1));
    if (cursor === this.#cursor) return;
    this.#cursor = cursor;
    this.#draw();
  }

  #draw() {
    const points = toPoints(this.#samples, this.#spanMs);
    const recent = mergeSamples(this.#samples.slice(-HEADLINE_SAMPLES), 0);
    const present = { ...recent, ...this.#liveValues };
    const headline = this.#cursor === null ? present : points[this.#cursor];
    for (const chart of this.#charts) {
      chart.drawLines(points, this.#spanMs);
      chart.drawHeadline(headline, this.#cursor);
    }
  }
}

/** One chart, with a headline number above its lines. */
class Chart {
  element = fromTemplate("chart");
  plot = findPart(this.element, "plot");
  #spec;

  /** @param {ChartSpec} spec */
  constructor(spec) {
    this.#spec = spec;
    setTexts(this.element, { title: spec.title, legend: spec.secondLine?.legend });
  }

  /**
   * Draws the lines and the axes.
   * @param {Point[]} points
   * @param {number} spanMs
   */
  drawLines(points, spanMs) {
    const { title, metric, secondLine, format, minAxisTop, isTrouble } = this.#spec;
    const values = points.map((point) => point[metric]);
    const secondValues = points.map((point) => (secondLine ? point[secondLine.metric] : null));
    const peak = Math.max(...[...values, ...secondValues].map((value) => value ?? 0));
    const axisTop = roundUpForAxis(Math.max(peak, minAxisTop));
    this.element.classList.toggle("shows-trouble", Boolean(isTrouble) && peak > 0);

    const segments = toSegments(values, axisTop);
    this.#setPath("line", segments.map(linePath).join(""));
    this.#setPath("area", segments.map(areaPath).join(""));
    this.#setPath("second", toSegments(secondValues, axisTop).map(linePath).join(""));

    const formatTick = this.#spec.formatTick ?? formats.short;
    const span = formats.duration(spanMs / 1000);
    setTexts(this.element, {
      top: formatTick(axisTop),
      middle: formatTick(axisTop / 2),
      start: `${span} ago`,
    });
    this.plot.setAttribute("aria-label", `${title} over the last ${span}: at most ${format(peak)}`);
  }

  /**
   * Shows the numbers of one point, and marks that point with the cursor.
   * @param {Point} point
   * @param {number | null} cursor The point's index, or `null` if the point is the present.
   */
  drawHeadline(point, cursor) {
    const { metric, format, note } = this.#spec;
    setTexts(this.element, {
      value: formatIfKnown(point[metric], format, "–"),
      note: note(point),
      end: cursor === null ? "now" : formats.clock(point.endMs),
    });
    this.#setPath("cursor", cursor === null ? "" : `M${xOfPoint(cursor)} 0V100`);
  }

  /** @type {(part: string, path: string) => void} */
  #setPath(part, path) {
    findPart(this.element, part).setAttribute("d", path);
  }
}

/**
 * Merges the samples of the last `spanMs` into `POINT_COUNT` points. The buckets start at multiples
 * of their width in Unix time, so that a line keeps its shape as it moves to the left.
 * @type {(samples: Sample[], spanMs: number) => Point[]}
 */
function toPoints(samples, spanMs) {
  const bucketMs = spanMs / POINT_COUNT;
  const lastBucket = Math.floor((samples.at(-1)?.unix_ms ?? Date.now()) / bucketMs);
  const firstBucket = lastBucket - (POINT_COUNT - 1);

  /** @type {Sample[][]} */
  const buckets = Array.from({ length: POINT_COUNT }, () => []);
  for (const sample of samples) {
    const index = Math.floor(sample.unix_ms / bucketMs) - firstBucket;
    if (index >= 0 && index < POINT_COUNT) {
      buckets[index].push(sample);
    }
  }
  return buckets.map((bucket, index) => {
    const bucketEndMs = (firstBucket + index + 1) * bucketMs;
    return mergeSamples(bucket, bucket.at(-1)?.unix_ms ?? bucketEndMs);
  });
}

/**
 * Merges samples into a point. A metric takes the mean, or the worst value where a mean would hide
 * trouble, or `null` if no sample has a value for it.
 * @type {(samples: Sample[], endMs: number) => Point}
 */
function mergeSamples(samples, endMs) {
  /** @type {(metric: Metric, combine: (...values: number[]) => number) => number | null} */
  const merge = (metric, combine) => {
    const values = samples.map((sample) => sample[metric]).filter((value) => value !== null);
    return values.length > 0 ? combine(...values) : null;
  };
  return {
    endMs,
    ready: merge("ready", Math.min),
    queue_depth: merge("queue_depth", Math.max),
    ttft_p95: merge("ttft_p95", Math.max),
    ttft_p50: merge("ttft_p50", mean),
    duration_p95: merge("duration_p95", Math.max),
    duration_p50: merge("duration_p50", mean),
    errors_per_second: merge("errors_per_second", mean),
    in_flight: merge("in_flight", mean),
    tokens_per_second: merge("tokens_per_second", mean),
    requests_per_second: merge("requests_per_second", mean),
    price_per_hour: merge("price_per_hour", mean),
  };
}

/** @param {number[]} values */
function mean(...values) {
  return values.reduce((sum, value) => sum + value) / values.length;
}

/** @typedef {[x: number, y: number][]} Segment An unbroken part of a line, in SVG coordinates. */

/**
 * Turns values into a line, which has a gap wherever a value is `null`.
 * @type {(values: (number | null)[], axisTop: number) => Segment[]}
 */
function toSegments(values, axisTop) {
  /** @type {Segment[]} */
  const segments = [];
  for (const [index, value] of values.entries()) {
    if (value === null) continue;
    if (index === 0 || values[index - 1] === null) {
      segments.push([]);
    }
    segments.at(-1)?.push([xOfPoint(index), 100 - (100 * value) / axisTop]);
  }
  return segments;
}

/**
 * Returns the SVG path of a segment. The closing `h0` makes a segment of one point show as a dot.
 * @param {Segment} segment
 */
function linePath(segment) {
  return `M${segment.join(" ")}h0`;
}

/**
 * Returns the SVG path of the area between a segment and the x axis.
 * @param {Segment} segment
 */
function areaPath(segment) {
  const [firstX] = segment[0];
  return `${linePath(segment)}V100H${firstX}Z`;
}

/** @param {number} index */
function xOfPoint(index) {
  return (100 * index) / (POINT_COUNT - 1);
}

/**
 * Rounds up to a number whose half is round too, since the axis labels both: 27 becomes 40.
 * @param {number} value
 */
function roundUpForAxis(value) {
  const powerOfTen = 10 ** Math.floor(Math.log10(value));
  const factor = [1, 2, 4, 6, 8].find((candidate) => candidate * powerOfTen >= value) ?? 10;
  return powerOfTen * factor;
}
