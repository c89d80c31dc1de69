// The browser's half of dashboard/pages/live.py: says which version it shows, how old the data is, and when it is cut off.
(() => {
  const page = document.getElementById("live");
  const offline = document.getElementById("offline");
  const isLive = (element) => element?.matches?.("[data-live]");

  function heardFromServer(asOf, serverTime) {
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
    times.refresh();
  }

  document.addEventListener("htmx:configRequest", ({ detail }) => {
    detail.headers["X-CSRFToken"] = document.querySelector('meta[name="csrf-token"]').content;
    if (!isLive(detail.target)) return;
    detail.timeout = 10000;
    if (detail.elt === detail.target) {
      detail.headers["X-Live-Version"] = detail.target.dataset.version ?? "";
      return;
    }
    // A filter: leave its empty fields out of the address.
    for (const [name, value] of [...detail.formData]) if (!value) detail.formData.delete(name);
  });

  document.addEventListener("htmx:beforeSwap", ({ detail }) => {
    if (!isLive(detail.target)) return;
    const header = (name) => detail.xhr.getResponseHeader(`X-Live-${name}`);
    const ours = header("Version") !== null; // not, say, a proxy's error page
    if (ours) detail.target.dataset.version = header("Version");
    else detail.shouldSwap = false;
    if (detail.target !== page) return;
    if (ours) heardFromServer(header("As-Of"), header("Now"));
    else setOffline(true);
  });

  for (const failure of ["htmx:sendError", "htmx:timeout"]) {
    document.addEventListener(failure, ({ detail }) => detail.target === page && setOffline(true));
  }
  document.addEventListener("visibilitychange", () => document.hidden || htmx.trigger(document.body, "changed"));
  if (page) heardFromServer(page.dataset.asOf, page.dataset.now);
})();
