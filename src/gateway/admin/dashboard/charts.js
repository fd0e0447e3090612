// Figures, as text and as charts over time.

import { fill, fromTemplate, part } from "./dom.js";

/**
 * @typedef {object} Sample An endpoint at one moment, as `api/history` tells it.
 * @property {number} unix_ms
 * @property {number} queue_depth
 * @property {number} in_flight
 * @property {number} ready
 * @property {number | null} ttft_p50
 * @property {number | null} ttft_p95
 * @property {number} tokens_per_second
 * @property {number} requests_per_second
 * @property {number} price_per_hour
 *
 * @typedef {Exclude<keyof Sample, "unix_ms">} Measure
 * @typedef {{end: number} & Record<Measure, number | null>} Point Samples of a stretch of time, taken together.
 * @typedef {{workers: number, slots: number | null} & Partial<Point>} Present What is known without the history.
 *
 * @typedef {object} Chart
 * @property {string} title
 * @property {Measure} line
 * @property {{line: Measure, name: string}} [second]
 * @property {(value: number) => string} format
 * @property {(value: number) => string} [tick] For the axis, if a short number will not do.
 * @property {number} leastTop The axis reaches at least this, so that noise does not fill the chart.
 * @property {(point: Partial<Point & Present>) => string} note
 */

const WHOLE = new Intl.NumberFormat("en");
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const CENTS = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

/** @satisfies {Record<string, (value: number) => string>} */
export const formats = {
  count: (value) => WHOLE.format(Math.round(value)),
  short: (value) => SHORT.format(value >= 1 ? value : Number(value.toFixed(2))),
  dollars: (value) => CENTS.format(value),
  clock: (unixMs) => CLOCK.format(unixMs),
  latency: (seconds) => (seconds < 0.9995 ? `${Math.round(seconds * 1000)} ms` : `${SHORT.format(seconds)} s`),
  duration(seconds) {
    if (seconds < 90) return `${Math.round(seconds)} s`;
    if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
    return seconds < 48 * 3600 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} d`;
  },
};

/** @type {(value: number | null | undefined, format: (value: number) => string, otherwise?: string) => string} */
export const ifKnown = (value, format, otherwise = "") => (value == null ? otherwise : format(value));

/** @type {Chart[]} */
const CHARTS = [
  {
    title: "Ready workers",
    line: "ready",
    format: formats.count,
    leastTop: 2,
    note: ({ workers }) => ifKnown(workers, (count) => `of ${formats.count(count)}`),
  },
  {
    title: "Requests in flight",
    line: "in_flight",
    format: formats.count,
    leastTop: 4,
    note: ({ slots }) => (slots ? `on ${formats.count(slots)} slots` : ""),
  },
  { title: "Queue", line: "queue_depth", format: formats.count, leastTop: 4, note: () => "waiting for a slot" },
  {
    title: "Time to first token",
    line: "ttft_p50",
    second: { line: "ttft_p95", name: "p95" },
    format: formats.latency,
    tick: formats.latency,
    leastTop: 0.1,
    note: ({ ttft_p95 }) => ifKnown(ttft_p95, (seconds) => `median, p95 ${formats.latency(seconds)}`),
  },
  {
    title: "Tokens per second",
    line: "tokens_per_second",
    format: formats.count,
    leastTop: 10,
    note: ({ requests_per_second }) => ifKnown(requests_per_second, (rate) => `in ${formats.short(rate)} requests/s`),
  },
  {
    title: "Spend per hour",
    line: "price_per_hour",
    format: formats.dollars,
    tick: (price) => `$${formats.short(price)}`,
    leastTop: 2,
    note: ({ price_per_hour }) => ifKnown(price_per_hour, (price) => `${formats.dollars(price * 24)} a day`),
  },
];

/** The points across a chart. */
const POINTS = 75;

/** Single samples are noisy, so the large figures take this many together. */
const RECENT_SAMPLES = 5;

/** The charts of one endpoint. Pointing at a moment in one, or going there by arrow keys, shows its figures in all. */
export class Charts {
  /** @type {Sample[]} */
  #samples = [];
  /** @type {Present} */
  #present = { workers: 0, slots: null };
  #spanMs = 5 * 60_000;
  /** @type {number | null} The index of the point that is pointed at. */
  #cursor = null;
  #figures;

  /** @param {HTMLElement} section */
  constructor(section) {
    this.#figures = CHARTS.map((chart) => new Figure(chart));
    for (const { element, plot } of this.#figures) {
      part(section, "charts").append(element);
      plot.onpointermove = ({ clientX }) => {
        const { left, width } = plot.getBoundingClientRect();
        this.#pointAt(Math.round(((clientX - left) / width) * (POINTS - 1)));
      };
      plot.onkeydown = ({ key }) => {
        const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
        if (step) this.#pointAt((this.#cursor ?? POINTS) + step);
      };
      plot.onpointerleave = plot.onblur = () => this.#pointAt(null);
    }

    const choices = section.querySelectorAll("button");
    for (const choice of choices) {
      choice.onclick = () => {
        choices.forEach((other) => other.setAttribute("aria-pressed", String(other === choice)));
        this.#spanMs = Number(choice.dataset.minutes) * 60_000;
        this.#draw();
      };
    }
  }

  /**
   * @param {Sample[]} samples Oldest first.
   * @param {Present} present
   */
  show(samples, present) {
    this.#samples = samples;
    this.#present = present;
    this.#draw();
  }

  /** @param {number | null} index */
  #pointAt(index) {
    const cursor = index === null ? null : Math.max(0, Math.min(index, POINTS - 1));
    if (cursor === this.#cursor) return;
    this.#cursor = cursor;
    this.#draw();
  }

  #draw() {
    const points = toPoints(this.#samples, this.#spanMs);
    const present = { ...merge(this.#samples.slice(-RECENT_SAMPLES), 0), ...this.#present };
    for (const figure of this.#figures) {
      figure.draw(points, this.#spanMs);
      figure.tell(this.#cursor === null ? present : points[this.#cursor], this.#cursor);
    }
  }
}

class Figure {
  element = fromTemplate("chart");
  plot = part(this.element, "plot");
  #chart;

  /** @param {Chart} chart */
  constructor(chart) {
    this.#chart = chart;
    fill(this.element, { title: chart.title, legend: chart.second?.name });
  }

  /**
   * @param {Point[]} points
   * @param {number} spanMs
   */
  draw(points, spanMs) {
    const { title, line, second, format, tick = formats.short, leastTop } = this.#chart;
    const values = points.map((point) => point[line]);
    const secondValues = points.map((point) => (second ? point[second.line] : null));
    const peak = Math.max(...[...values, ...secondValues].map((value) => value ?? 0));
    const top = roundUp(Math.max(peak, leastTop));

    const runs = toRuns(values, top);
    /** @type {(run: number[][]) => string} `h0` makes a dot of a run of one point. */
    const stroke = (run) => `M${run.join(" ")}h0`;
    part(this.element, "line").setAttribute("d", runs.map(stroke).join(""));
    part(this.element, "area").setAttribute("d", runs.map((run) => `${stroke(run)}V100H${run[0][0]}Z`).join(""));
    part(this.element, "second").setAttribute("d", toRuns(secondValues, top).map(stroke).join(""));

    const span = formats.duration(spanMs / 1000);
    fill(this.element, { top: tick(top), middle: tick(top / 2), start: `${span} ago` });
    this.plot.setAttribute("aria-label", `${title} over the last ${span}: at most ${format(peak)}`);
  }

  /**
   * @param {Point} point
   * @param {number | null} cursor Its index, unless it is the present.
   */
  tell(point, cursor) {
    const { line, format, note } = this.#chart;
    const end = cursor === null ? "now" : formats.clock(point.end);
    fill(this.element, { value: ifKnown(point[line], format, "–"), note: note(point), end });
    part(this.element, "cursor").setAttribute("d", cursor === null ? "" : `M${xOf(cursor)} 0V100`);
  }
}

/**
 * Cuts the latest samples into even stretches. These lie on the clock's grid, so lines keep their shape as they move.
 * @type {(samples: Sample[], spanMs: number) => Point[]}
 */
function toPoints(samples, spanMs) {
  const width = spanMs / POINTS;
  const first = Math.floor((samples.at(-1)?.unix_ms ?? Date.now()) / width) - (POINTS - 1);
  const stretches = Array.from({ length: POINTS }, () => /** @type {Sample[]} */ ([]));
  for (const sample of samples) stretches[Math.floor(sample.unix_ms / width) - first]?.push(sample);
  return stretches.map((stretch, index) => merge(stretch, stretch.at(-1)?.unix_ms ?? (first + index + 1) * width));
}

/**
 * Takes samples together by their mean, or by the worst where a mean would hide trouble.
 * @type {(samples: Sample[], end: number) => Point}
 */
function merge(samples, end) {
  /** @type {(...values: number[]) => number} */
  const mean = (...values) => values.reduce((sum, value) => sum + value) / values.length;
  /** @type {(measure: Measure, combine: typeof mean) => number | null} */
  const take = (measure, combine) => {
    const values = samples.flatMap((sample) => sample[measure] ?? []);
    return values.length ? combine(...values) : null;
  };
  return {
    end,
    ready: take("ready", Math.min),
    queue_depth: take("queue_depth", Math.max),
    ttft_p95: take("ttft_p95", Math.max),
    ttft_p50: take("ttft_p50", mean),
    in_flight: take("in_flight", mean),
    tokens_per_second: take("tokens_per_second", mean),
    requests_per_second: take("requests_per_second", mean),
    price_per_hour: take("price_per_hour", mean),
  };
}

/**
 * The unbroken parts of a line, as coordinates from 0 to 100.
 * @type {(values: (number | null)[], top: number) => number[][][]}
 */
function toRuns(values, top) {
  /** @type {number[][][]} */
  const runs = [];
  values.forEach((value, index) => {
    if (value === null) return;
    if (values[index - 1] == null) runs.push([]);
    runs.at(-1)?.push([xOf(index), 100 - (100 * value) / top]);
  });
  return runs;
}

/** @param {number} index */
function xOf(index) {
  return (100 * index) / (POINTS - 1);
}

/**
 * The next round number whose half is round too.
 * @param {number} value
 */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 4, 6, 8].find((factor) => factor * unit >= value) ?? 10);
}
