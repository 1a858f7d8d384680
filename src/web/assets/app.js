// @ts-check
// Refreshes the page in place, and adds keyboard shortcuts. Every page and action also works without this file.
"use strict";

const REFRESH_MS = 3000;
const TIMEOUT_MS = 20000;

const main = /** @type {HTMLElement} */ (document.getElementById("main"));
const liveButton = document.getElementById("live");
let isLive = true;
let isPointerDown = false;
let isGoingOn = false;
let isStopped = false;
/** Whether the last refresh left something as it was, because its text is selected. */
let isHeld = false;
let updatedAt = new Date();

/** Whether the user has selected text in a node, or has ticked it as a row.
 * @param {Node} node
 * @returns {boolean} */
function isSelected(node) {
  const selection = getSelection();
  if (selection && !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node)) return (isHeld = true);
  return node instanceof HTMLTableRowElement && node.querySelector("input:checked") !== null;
}

/** Nodes with the same key stand for the same thing. Those without an id are paired in order.
 * @param {Node} node
 * @returns {string} */
function keyOf(node) {
  return `${node.nodeName}#${node instanceof Element ? node.getAttribute("id") : ""}`;
}

/** Makes `old` look like `fresh` with few changes. Elements that stay keep their focus, scroll position and input.
 * @param {Node} old
 * @param {Node} fresh
 * @returns {void} */
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (!isSelected(old)) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

/** @param {Element} old
 * @param {Element} fresh
 * @returns {void} */
function morphChildren(old, fresh) {
  /** @type {Map<string, ChildNode[]>} */
  const unpaired = new Map();
  for (const node of [...old.childNodes].reverse()) {
    const sameKey = unpaired.get(keyOf(node)) ?? [];
    sameKey.push(node);
    unpaired.set(keyOf(node), sameKey);
  }
  const pairs = [...fresh.childNodes].map((node) => ({ node, partner: unpaired.get(keyOf(node))?.pop() }));
  // A row that the user has selected stays, even after it has left the list.
  const leftOver = new Set([...unpaired.values()].flat());
  for (const node of leftOver) if (!isSelected(node)) node.remove();

  let position = old.firstChild;
  for (const { node, partner } of pairs) {
    if (partner) morph(partner, node);
    while (position && leftOver.has(position)) position = position.nextSibling;
    // Moving an element would take its focus and its selection away, so the others move instead.
    if (partner && (partner === position || partner.contains(document.activeElement) || isSelected(partner))) {
      position = partner.nextSibling;
    } else {
      old.insertBefore(partner ?? node, position);
    }
  }
}

/** @param {string | null} problem
 * @returns {void} */
function showProblem(problem) {
  const banner = document.getElementById("stale");
  if (!banner) return;
  const text = problem ? `${problem} This is the page as of ${updatedAt.toLocaleTimeString()}.` : "";
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !problem;
  liveButton?.classList.toggle("failing", Boolean(problem));
}

/** @returns {Promise<void>} */
async function refresh() {
  const options = { headers: { "Pgwake-Refresh": "1" }, signal: AbortSignal.timeout(TIMEOUT_MS) };
  const response = await fetch(location.href, options);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.getElementById("main");
  if (response.status === 401) return showProblem("You are signed out. Reload to sign in.");
  if (!fresh) return showProblem("The dashboard is unreachable.");
  // The last good page is more useful than an error, so it stays. That a task is gone is news, and no error.
  if (!response.ok && response.status !== 404 && !document.getElementById("problem")) {
    return showProblem(`${fresh.querySelector("h1")?.textContent}.`);
  }
  // A button must not move between the press and the release of a click.
  if (isPointerDown) isHeld = true;
  if (isPointerDown || !isLive) return showLive();
  const [sections, freshSections] = [document, page].map((root) => root.getElementById("sections"));
  if (sections && freshSections) morph(sections, freshSections);
  show(page, fresh);
}

/** @param {Document} page
 * @param {HTMLElement} fresh
 * @returns {void} */
function show(page, fresh) {
  isHeld = false;
  morph(main, fresh);
  document.title = page.title;
  updatedAt = new Date();
  showProblem(null);
  showLive();
  countSelected();
}

/** Follows the link of a search or a count that has not ended, until it ends or the user stops it.
 * @returns {Promise<void>} */
async function goOn() {
  isStopped = false;
  if (isGoingOn) return;
  isGoingOn = true;
  document.body.classList.add("going-on");
  try {
    for (let link; !isStopped && (link = document.querySelector("a#go-on")) instanceof HTMLAnchorElement; ) {
      const response = await fetch(link.href, { headers: { "Pgwake-Refresh": "1" }, signal: AbortSignal.timeout(TIMEOUT_MS) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      const fresh = page.getElementById("main");
      if (!response.ok || !fresh) return showProblem(`${fresh?.querySelector("h1")?.textContent ?? "The dashboard is unreachable"}.`);
      while (isPointerDown) await new Promise((resolve) => setTimeout(resolve, 50));
      show(page, fresh);
    }
  } catch {
    showProblem("The dashboard is unreachable.");
  } finally {
    isGoingOn = false;
    document.body.classList.remove("going-on");
  }
}

/** Waits for each refresh to end before it schedules the next, so a slow database is not asked more often.
 * @returns {Promise<void>} */
async function keepRefreshing() {
  if (isLive && !document.hidden && main.hasAttribute("data-refresh")) {
    await refresh().catch(() => showProblem("The dashboard is unreachable."));
  }
  setTimeout(keepRefreshing, REFRESH_MS);
}

/** @returns {HTMLInputElement[]} */
function rowBoxes() {
  return [...main.querySelectorAll("input")].filter((input) => input.type === "checkbox" && input.name === "id");
}

/** @returns {void} */
function countSelected() {
  const [label, all] = ["selected-count", "select-all"].map((id) => document.getElementById(id));
  if (!label || !(all instanceof HTMLInputElement)) return;
  const count = rowBoxes().filter((box) => box.checked).length;
  label.textContent = `${count} selected`;
  all.checked = count > 0 && count === rowBoxes().length;
  all.indeterminate = count > 0 && !all.checked;
}

/** @returns {void} */
function toggleLive() {
  if (!liveButton || liveButton.hidden) return;
  isLive = !isLive;
  showLive();
}

/** @returns {void} */
function showLive() {
  if (!liveButton) return;
  liveButton.hidden = !main.hasAttribute("data-refresh");
  liveButton.textContent = !isLive ? "Paused" : isHeld ? "Selection held" : "Live";
  liveButton.setAttribute("aria-pressed", String(isLive));
}

/** @param {number} step
 * @returns {void} */
function focusRow(step) {
  const rows = [...main.querySelectorAll("tbody tr")];
  const current = rows.findIndex((row) => row.contains(document.activeElement));
  const target = rows[current < 0 ? 0 : current + step]?.querySelector("a, button");
  if (target instanceof HTMLElement) target.focus();
}

/** @type {Record<string, () => void>} */
const SHORTCUTS = {
  "/": () => /** @type {HTMLElement | null} */ (main.querySelector("[data-search]") ?? document.querySelector(".jump input"))?.focus(),
  j: () => focusRow(1),
  k: () => focusRow(-1),
  x: () => document.activeElement?.closest("tr")?.querySelector("input")?.click(),
  p: toggleLive,
};

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target instanceof HTMLInputElement && event.target.type !== "checkbox") {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const link = [...document.querySelectorAll("a")].find((link) => link.dataset.key === event.key);
  const shortcut = link ? () => link.click() : SHORTCUTS[event.key];
  if (!shortcut) return;
  event.preventDefault();
  shortcut();
});

// A refresh must not update the values that a form was shown with once it is edited, or saving would undo another's change.
document.addEventListener("input", ({ target }) => {
  if (target instanceof Element) target.closest("form.settings")?.setAttribute("data-keep", "");
});

document.addEventListener("change", ({ target }) => {
  if (target instanceof HTMLInputElement && target.id === "select-all") {
    for (const box of rowBoxes()) box.checked = target.checked;
  }
  countSelected();
});

// Stray spaces are removed only from what was typed, because a name that came from a link is exact.
document.addEventListener("formdata", (event) => {
  if (!(event.target instanceof HTMLFormElement)) return;
  for (const input of event.target.querySelectorAll("input")) {
    if (input.type !== "text" && input.type !== "search") continue;
    const value = input.value === input.defaultValue ? input.value : input.value.trim();
    if (value) event.formData.set(input.name, value);
    // An emptied setting must be sent, since that is what removes it.
    else if (event.target.method === "get") event.formData.delete(input.name);
  }
});

// Going back through the history restores what was typed into the form that was refused.
document.addEventListener("click", (event) => {
  if (event.target instanceof Element && event.target.matches("[data-back]") && document.referrer && history.length > 1) {
    event.preventDefault();
    history.back();
  }
  if (event.target instanceof Element && event.target.id === "stop") isStopped = true;
  if (event.target instanceof Element && event.target.id === "go-on") {
    event.preventDefault();
    goOn();
  }
});

for (const type of ["pointerdown", "pointerup", "pointercancel", "contextmenu", "dragend"]) {
  document.addEventListener(type, () => (isPointerDown = type === "pointerdown"));
}

// A page that comes back from the history must not show ticks, or values in a filter, that are not in force.
addEventListener("pageshow", (event) => {
  if (event.persisted) {
    for (const form of document.forms) if (form.method === "get") form.reset();
    isPointerDown = false;
    if (main.hasAttribute("data-refresh")) refresh().catch(() => showProblem("The dashboard is unreachable."));
  }
  countSelected();
});

liveButton?.addEventListener("click", toggleLive);
showLive();
goOn();
setTimeout(keepRefreshing, REFRESH_MS);
