// Fills the templates of index.html. Everything goes in as text, so nothing can become markup.

/** @type {(root: ParentNode, name: string) => HTMLElement} */
export function part(root, name) {
  return /** @type {HTMLElement} */ (root.querySelector(`[data-part="${name}"]`));
}

/** @type {(id: string) => HTMLElement} */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @type {(id: string) => HTMLElement} */
export function fromTemplate(id) {
  const { content } = /** @type {HTMLTemplateElement} */ (byId(id));
  return /** @type {HTMLElement} */ (document.importNode(content, true).firstElementChild);
}

/**
 * Sets the text of `[data-text]` elements. Text that has not changed is left alone, and so stays selected.
 * @type {(root: ParentNode, texts: Record<string, string | null | undefined>) => void}
 */
export function fill(root, texts) {
  for (const [name, text] of Object.entries(texts)) {
    const element = /** @type {HTMLElement} */ (root.querySelector(`[data-text="${name}"]`));
    if (element.textContent !== (text ?? "")) element.textContent = text ?? "";
  }
}

/**
 * Gives `parent` one copy of a template for each item, in order. An item keeps its element from call to call.
 * @template T
 * @param {HTMLElement} parent
 * @param {string} template
 * @param {Map<string, T>} items By a key that lasts.
 * @param {(element: HTMLElement, item: T, key: string) => void} update
 */
export function fillList(parent, template, items, update) {
  /** @type {Map<string, HTMLElement>} */
  const kept = new Map();
  for (const element of /** @type {HTMLElement[]} */ ([...parent.children])) {
    const key = element.dataset.key ?? "";
    if (items.has(key)) kept.set(key, element);
    else element.remove();
  }

  // An element that is moved loses its focus and selection, so the others move around it.
  const inUse = [document.activeElement, getSelection()?.anchorNode ?? null];
  let next = parent.firstElementChild;
  for (const [key, item] of items) {
    const element = kept.get(key) ?? fromTemplate(template);
    element.dataset.key = key;
    update(element, item, key);
    if (element === next || inUse.some((node) => element.contains(node))) next = element.nextElementSibling;
    else parent.insertBefore(element, next);
  }
}
