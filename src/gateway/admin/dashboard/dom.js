// Helpers that fill the elements and templates of the page. They insert everything as text, so
// that nothing a worker says can become markup.

/**
 * Finds the element under `root` whose `data-part` attribute is `name`.
 * @type {(root: ParentNode, name: string) => HTMLElement}
 */
export function findPart(root, name) {
  return /** @type {HTMLElement} */ (root.querySelector(`[data-part="${name}"]`));
}

/** @type {(id: string) => HTMLElement} */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * Returns a new copy of the element inside the `<template>` with this id.
 * @type {(id: string) => HTMLElement}
 */
export function fromTemplate(id) {
  const { content } = /** @type {HTMLTemplateElement} */ (byId(id));
  return /** @type {HTMLElement} */ (document.importNode(content, true).firstElementChild);
}

/**
 * Sets the text of the elements under `root` whose `data-text` attributes are the keys of `texts`.
 * Text that has not changed is left alone, so that the user's selection survives a redraw.
 * @type {(root: ParentNode, texts: Record<string, string | null | undefined>) => void}
 */
export function setTexts(root, texts) {
  for (const [name, value] of Object.entries(texts)) {
    const element = /** @type {HTMLElement} */ (root.querySelector(`[data-text="${name}"]`));
    const text = value ?? "";
    if (element.textContent !== text) {
      element.textContent = text;
    }
  }
}

/**
 * Gives `parent` one copy of a template for each item, in order. An item keeps its element from
 * call to call (keyed reconciliation).
 * @template T
 * @param {HTMLElement} parent
 * @param {string} templateId
 * @param {Map<string, T>} items The items, each under a key that is the same in every call.
 * @param {(element: HTMLElement, item: T, key: string) => void} update Draws one item.
 */
export function renderList(parent, templateId, items, update) {
  /** @type {Map<string, HTMLElement>} */
  const existing = new Map();
  for (const element of /** @type {HTMLElement[]} */ ([...parent.children])) {
    const key = element.dataset.key ?? "";
    if (items.has(key)) {
      existing.set(key, element);
    } else {
      element.remove();
    }
  }

  // Moving an element clears its focus and its selection. An element that has either therefore
  // stays where it is, and the other elements move around it.
  const nodesInUse = [document.activeElement, getSelection()?.anchorNode ?? null];
  let insertionPoint = parent.firstElementChild;
  for (const [key, item] of items) {
    const element = existing.get(key) ?? fromTemplate(templateId);
    element.dataset.key = key;
    update(element, item, key);
    if (element === insertionPoint || nodesInUse.some((node) => element.contains(node))) {
      insertionPoint = element.nextElementSibling;
    } else {
      parent.insertBefore(element, insertionPoint);
    }
  }
}

/**
 * Fills a `.meter` bar to a share of its length. A share of 1 or more marks it as full.
 * @type {(meter: HTMLElement, share: number) => void}
 */
export function drawMeter(meter, share) {
  meter.classList.toggle("full", share >= 1);
  findPart(meter, "level").style.width = `${100 * Math.min(share, 1)}%`;
}
