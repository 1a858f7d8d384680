// @ts-check
// Makes a click act once, and puts the user back where they were after an action. It runs before the page is shown,
// because the second click of a double click can arrive on the next page.
"use strict";

{
  const DOUBLE_CLICK_MS = 500;
  const DOUBLE_CLICK_PIXELS = 6;
  const CONTROLS = "button, a.button";

  /** Storage may be forbidden, and the pages then work without it.
   * @param {string} name
   * @param {object} value */
  const remember = (name, value) => {
    try {
      sessionStorage.setItem(name, JSON.stringify(value));
    } catch {}
  };

  /** @param {string} name */
  const recall = (name) => {
    try {
      return JSON.parse(sessionStorage.getItem(name) ?? "null");
    } catch {
      return null;
    }
  };

  // The second click would press whatever has come to lie under the pointer, such as Resume after Pause.
  addEventListener("click", (event) => {
    if (!(event.target instanceof Element) || event.detail === 0) return;
    const click = { at: Date.now(), x: event.clientX, y: event.clientY };
    const last = recall("click");
    const isRepeat = last && Math.hypot(click.x - last.x, click.y - last.y) <= DOUBLE_CLICK_PIXELS
      && (event.detail > 1 || Math.abs(click.at - last.at) < DOUBLE_CLICK_MS);
    if (isRepeat) return event.preventDefault();
    remember("click", event.target.closest("form button, a.button[href*='back=']") ? click : {});
  }, true);

  // A key that is held down would press the button that gets the focus back.
  addEventListener("keydown", (event) => {
    const isPress = event.key === "Enter" || event.key === " ";
    if (event.repeat && isPress && event.target instanceof Element && event.target.matches(CONTROLS)) event.preventDefault();
  }, true);

  // Pressing Enter in a form clicks its button too.
  addEventListener("click", (event) => {
    const control = event.target instanceof Element && event.target.closest(CONTROLS);
    if (!control || event.defaultPrevented || control.closest(".dialog")) return;
    const holder = control.parentElement?.closest("[id]");
    const index = [...(holder?.querySelectorAll(CONTROLS) ?? [])].indexOf(control);
    remember("place", { page: pageKey(), scrollY, holder: holder?.id, index });
  });

  /** The server writes a query in its own way, so the URL's text would not compare equal. */
  const pageKey = () => {
    const query = new URLSearchParams(location.search);
    query.delete("ticket");
    return `${location.pathname}?${query}`;
  };

  addEventListener("DOMContentLoaded", () => {
    const place = recall("place");
    if (!document.getElementById("notice") || place?.page !== pageKey()) return;
    const control = document.getElementById(place.holder)?.querySelectorAll(CONTROLS)[place.index];
    if (control instanceof HTMLElement) control.focus({ preventScroll: true });
    scrollTo(0, place.scrollY);
  });
}
