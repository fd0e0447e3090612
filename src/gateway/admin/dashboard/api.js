// Calls the gateway's admin API, and keeps the latest answers.

/** A call that takes longer than this counts as a gateway that does not answer. */
const CALL_TIMEOUT_MS = 10_000;

/**
 * Data from the gateway, which can be loaded again. After a failure the old data stays.
 * @template T
 */
export class Resource {
  /**
   * The latest data, or `null` before the first answer.
   * @type {T | null}
   */
  value = null;
  /**
   * Why the last load failed, or `null` if it succeeded.
   * @type {string | null}
   */
  error = null;
  /** When `value` was loaded, in Unix milliseconds. */
  loadedAt = 0;
  #triedAt = -Infinity;
  #isLoading = false;
  #load;
  #onLoad;

  /**
   * @param {(earlier: T | null) => Promise<T>} load Fetches the data.
   * @param {() => void} onLoad Is called after each load, whether or not it has succeeded.
   */
  constructor(load, onLoad) {
    this.#load = load;
    this.#onLoad = onLoad;
  }

  /** Loads the data, unless a load is under way or one has ended in the last `maxAgeMs`. */
  async refresh(maxAgeMs = 0) {
    if (this.#isLoading || performance.now() - this.#triedAt < maxAgeMs) return;
    this.#isLoading = true;
    try {
      this.value = await this.#load(this.value);
      this.loadedAt = Date.now();
      this.error = null;
    } catch (error) {
      this.error = /** @type {Error} */ (error).message;
    }
    this.#isLoading = false;
    this.#triedAt = performance.now();
    this.#onLoad();
  }
}

/**
 * Calls the admin API and returns the parsed answer. The message of an error that it throws is fit
 * to show to the operator.
 * @type {(path: string, method?: string) => Promise<any>}
 */
export async function callApi(path, method = "GET") {
  // The base is not the page's own URL, because that may hold a password, which `fetch` refuses.
  const url = new URL(path, location.origin + location.pathname);
  /** @type {RequestInit} */
  const options = { method, cache: "no-store", signal: AbortSignal.timeout(CALL_TIMEOUT_MS) };
  const reply = await fetch(url, options).catch(() => null);
  if (!reply) {
    throw new Error("The gateway does not answer.");
  }
  if (reply.status === 401) {
    throw new Error("The gateway wants its admin token. Reload the page to sign in.");
  }
  const body = await reply.json().catch(() => null);
  if (!reply.ok || !body) {
    const message = body?.error?.message ?? "not with the admin API's JSON";
    throw new Error(`${url.pathname} answered ${reply.status}: ${message}.`);
  }
  return body;
}
