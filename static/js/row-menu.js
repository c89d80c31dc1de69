// The menu of a row. There is one for the page, in the top layer and outside the live part, so that neither a table's
// scroll box nor a refresh touches it. Its content is personal, and is fetched each time that it opens.
(() => {
  const TIMEOUT_MS = 10000;
  const MARGIN = 8;

  const menu = Object.assign(document.createElement("div"), { id: "row-menu", popover: "manual", tabIndex: -1 });
  document.getElementById("main").append(menu);
  let opened; // { id } of the button; a new object for each opening
  const opener = () => opened && document.getElementById(opened.id);
  const items = () => [...menu.querySelectorAll("[role=menuitem]")];

  function say(text) {
    menu.replaceChildren(Object.assign(document.createElement("p"), { role: "status", textContent: text }));
  }

  // If its row has left the page, the menu stays where it is: it names what it is about.
  function place() {
    const button = opener();
    if (!button) return;
    button.ariaExpanded = "true";
    const { top, bottom, right } = button.getBoundingClientRect();
    const { offsetWidth: width, offsetHeight: height } = menu;
    const { clientWidth, clientHeight } = document.documentElement;
    const within = (wanted, most) => `${Math.max(MARGIN, Math.min(wanted, most - MARGIN))}px`;
    menu.style.left = within(right - width, clientWidth - width);
    menu.style.top = within(bottom + height + MARGIN > clientHeight ? top - height : bottom, clientHeight - height);
  }

  async function load(address) {
    const headers = { "HX-Request": "true", "HX-Current-URL": location.href };
    const response = await fetch(address, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.headers.has("HX-Redirect")) location.assign(response.headers.get("HX-Redirect"));
    return { gone: response.status === 404, html: response.headers.get("X-Fragment") === "menu" && (await response.text()) };
  }

  async function open(button) {
    close();
    const opening = (opened = { id: button.id });
    say("Loading…");
    menu.showPopover();
    place();
    menu.focus({ preventScroll: true });
    const { gone, html } = await load(button.dataset.menu).catch(() => ({}));
    if (opened !== opening) return;
    if (html) {
      menu.innerHTML = html;
      htmx.process(menu);
    } else say(gone ? "This is no longer there." : "gpudeck did not answer. Close this and try again.");
    place();
    items()[0]?.focus({ preventScroll: true });
  }

  // The content stays, since a request that one of its items has made may be under way.
  function close() {
    if (!opened) return;
    const button = opener();
    if (button) button.ariaExpanded = "false";
    if (menu.contains(document.activeElement)) (button ?? document.querySelector("[data-menu]"))?.focus({ preventScroll: true });
    opened = undefined;
    menu.hidePopover();
  }

  document.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-menu]");
    if (button && button !== opener()) open(button);
    else if (!menu.contains(target) || target.closest("[role=menuitem]:not([aria-disabled])")) close();
  });
  // iOS sends no click for a tap on plain text.
  document.addEventListener("pointerdown", ({ target }) => target.closest("#row-menu, [data-menu]") || close());
  document.addEventListener("focusin", ({ target }) => target.closest("#row-menu, [data-menu]") || close());

  document.addEventListener("keydown", (event) => {
    if (!opened) {
      if (event.key !== "ArrowDown" || !event.target.matches("[data-menu]")) return;
      event.preventDefault();
      open(event.target);
    } else if (event.key === "Escape" || event.key === "Tab") {
      close(); // Tab then goes on from the row
    } else {
      const all = items();
      const at = all.indexOf(document.activeElement);
      const next = { ArrowDown: (at + 1) % all.length, ArrowUp: Math.max(at, 0) - 1, Home: 0, End: -1 }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      all.at(next)?.focus();
    }
  });

  document.addEventListener("htmx:after:settle", place);
  document.addEventListener("scroll", place, { capture: true, passive: true });
  addEventListener("resize", place);
})();
