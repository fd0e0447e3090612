// Formats numbers and times as text.

const WHOLE = new Intl.NumberFormat("en");
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const DOLLARS = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });
const CENTS = new Intl.NumberFormat("en", {
  style: "currency",
  currency: "USD",
  maximumSignificantDigits: 2,
});
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DATE_AND_CLOCK = new Intl.DateTimeFormat(undefined, {
  dateStyle: "medium",
  timeStyle: "medium",
  hourCycle: "h23",
});

const SECONDS_PER_MINUTE = 60;
const SECONDS_PER_HOUR = 3600;
const SECONDS_PER_DAY = 86_400;

/** @type {Record<string, (value: number) => string>} */
export const formats = {
  /** Formats a whole number, such as "1,234". */
  count: (value) => WHOLE.format(Math.round(value)),
  /** Formats a number in few characters, such as "1.23K" or "0.05". */
  short: (value) => COMPACT.format(value >= 1 ? value : Number(value.toFixed(2))),
  dollars: (value) => DOLLARS.format(value),
  /** Formats dollars, with more digits for an amount that would otherwise show as nothing. */
  spend: (value) => (value > 0 && value < 0.01 ? CENTS : DOLLARS).format(value),
  /** Formats the local time of day. */
  clock: (unixMs) => CLOCK.format(unixMs),
  /** Formats the local time of day, with the date unless that is today. */
  moment(unixMs) {
    const isToday = new Date(unixMs).toDateString() === new Date().toDateString();
    return (isToday ? CLOCK : DATE_AND_CLOCK).format(unixMs);
  },
  /** Formats a short time, such as "250 ms" or "1.25 s". */
  latency(seconds) {
    // From 0.9995 s on, the milliseconds would be rounded to "1000 ms".
    if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
    return `${COMPACT.format(seconds)} s`;
  },
  /** Formats a short time that is given in milliseconds. */
  millis: (ms) => formats.latency(ms / 1000),
  /** Formats a long time in one unit, such as "45 s" or "3 h". */
  duration(seconds) {
    if (seconds < 90) return `${Math.round(seconds)} s`;
    if (seconds < 90 * SECONDS_PER_MINUTE) return `${Math.round(seconds / SECONDS_PER_MINUTE)} min`;
    if (seconds < 48 * SECONDS_PER_HOUR) return `${Math.round(seconds / SECONDS_PER_HOUR)} h`;
    return `${Math.round(seconds / SECONDS_PER_DAY)} d`;
  },
};

/**
 * Formats a value, or returns `fallback` if the value is missing.
 * @param {number | null | undefined} value
 * @param {(value: number) => string} format
 */
export function formatIfKnown(value, format, fallback = "") {
  return value === null || value === undefined ? fallback : format(value);
}

/**
 * Joins the parts of a line with dots, and leaves out those that are empty, false or missing.
 * @param {unknown[]} parts
 */
export function joinParts(...parts) {
  return parts.filter(Boolean).join(" · ");
}
