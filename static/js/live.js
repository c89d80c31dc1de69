// The browser's half of dashboard/live: says which version it shows, how old the data is, and when it is cut off.
// htmx morphs each refresh into the page. base.html has it match elements by id and otherwise in order, and leave
// alone those marked data-keep, which load their own content or are opened by the reader.
(() => {
  const REFRESH_TIMEOUT_MS = 15000;
  const HIDDEN_REFRESH_MS = 60000;
  const READ_TIMEOUT_MS = 60000; // a search or a log: the next request queues behind it

  const page = document.getElementById("live");
  const offline = document.getElementById("offline");
  const isLive = (element) => element?.matches?.("[data-live]");
  const polledAt = new WeakMap();
  let shownQuery = location.search;
  let focused;

  function showStatus(asOf, serverTime) {
    times.setServerTime(Number(serverTime));
    const age = document.getElementById("age");
    age.hidden = !asOf;
    age.querySelector("time").dateTime = asOf;
    offline.querySelector("time").dateTime = new Date(times.now()).toISOString();
    setOffline(false);
  }

  function setOffline(lost) {
    offline.hidden = !lost;
    document.body.classList.toggle("is-offline", lost);
    // Results for other filters than those in the form would be a false answer.
    page.classList.toggle("is-outdated", shownQuery !== location.search);
    page.hidden = lost && shownQuery !== location.search;
    document.getElementById("unanswered").hidden = !page.hidden;
    times.refresh();
  }

  document.addEventListener("htmx:config:request", (event) => {
    const { ctx } = event.detail;
    const { request, target, sourceElement, sourceEvent } = ctx;
    request.headers["X-CSRFToken"] = document.querySelector('meta[name="csrf-token"]').content;
    if (request.method === "GET") request.timeout = READ_TIMEOUT_MS;
    if (sourceEvent?.type === "every") {
      if (document.hidden && performance.now() - (polledAt.get(sourceElement) ?? 0) < HIDDEN_REFRESH_MS) event.preventDefault();
      else polledAt.set(sourceElement, performance.now());
    }
    if (!isLive(target)) return;
    request.timeout = REFRESH_TIMEOUT_MS;
    if (sourceElement === target) {
      request.headers["X-Live-Version"] = target.dataset.version ?? "";
    } else {
      // A filter. The address changes at once, so that if this request is lost, the refreshes ask in its place.
      for (const [name, value] of [...request.body]) if (!value) request.body.delete(name);
      const query = String(new URLSearchParams(request.body));
      history.replaceState(history.state, "", location.pathname + (query && `?${query}`));
      page.classList.toggle("is-outdated", shownQuery !== location.search);
    }
    ctx.query = location.search;
  });

  // Cancelling this event discards the reply. An error page is never swapped in, unless it is made for the dialog.
  document.addEventListener("htmx:after:request", (event) => {
    const { response, target, hx, query } = event.detail.ctx;
    if (hx.redirect) return;
    if (response.status >= 400 && !response.headers.has("X-Fragment")) event.preventDefault();
    if (!isLive(target)) return;
    const header = (name) => response.headers.get(`X-Live-${name}`);
    const ours = header("Version") !== null; // not, say, a proxy's error page
    if (ours) target.dataset.version = header("Version");
    else event.preventDefault();
    if (target !== page) return;
    if (ours) shownQuery = query;
    if (ours) showStatus(header("As-Of"), header("Now"));
    else setOffline(true);
  });
  document.addEventListener("htmx:error", ({ detail }) => page && detail.ctx?.target === page && setOffline(true));

  // In a browser without Element.moveBefore, a row that moves loses the focus.
  document.addEventListener("htmx:before:swap", () => (focused = document.activeElement));
  document.addEventListener("htmx:after:settle", ({ target }) => {
    if (isLive(target) && focused !== document.activeElement) focused?.focus({ preventScroll: true });
  });

  document.addEventListener("visibilitychange", () => document.hidden || document.dispatchEvent(new Event("changed")));
  if (page) showStatus(page.dataset.asOf, page.dataset.now);
})();
