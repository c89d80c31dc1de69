// The browser's half of dashboard/wall: refreshes, rotates, and fits the picture to the screen, for months on end.
// It trusts neither the network nor this machine's clock: times are the server's, plus a monotonic count.
(() => {
  const REFRESH_MS = 1500;
  const TIMEOUT_MS = 10000;
  const SILENCE_MS = 15000;
  const RELOAD_GAP_MS = 60000;
  const ZOOMS = [1.7, 1.45, 1.2, 1];

  const wall = document.getElementById("wall");
  const frame = document.getElementById("frame");
  const outage = document.getElementById("outage");
  const gone = document.getElementById("gone");
  const state = wall.dataset; // version, release, data (the time of the oldest) and now, from the last reply
  if (!state.release) return; // the link was not valid to begin with

  let repliedAt = performance.now();
  let failures = 0;
  let refreshing = false;
  let timer;
  let screen = 0;
  let screenSince = performance.now();

  const now = () => state.now * 1000 + performance.now() - repliedAt;

  // Times

  const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
  const day = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

  function duration(milliseconds) {
    const seconds = Math.max(0, Math.floor(milliseconds / 1000));
    if (seconds < 60) return `${seconds} s`;
    if (seconds < 2 * 3600) return `${Math.floor(seconds / 60)} min`;
    return seconds < 2 * 86400 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} d`;
  }

  const styles = {
    ago: (moment) => `${duration(now() - moment)} ago`,
    since: (moment) => duration(now() - moment),
    clock: () => clock.format(now()),
    date: (moment) => (day.format(moment) === day.format(now()) ? "" : `${day.format(moment)}, `) + clock.format(moment),
  };

  function showTimes() {
    const age = document.getElementById("age");
    if (age) {
      age.hidden = !state.data;
      age.querySelector("time").dateTime = state.data;
    }
    for (const time of outage.querySelectorAll("time")) time.dateTime = new Date(state.now * 1000).toISOString();
    for (const time of wall.querySelectorAll("time[data-style]")) {
      const text = styles[time.dataset.style](Date.parse(time.dateTime) || now());
      if (time.textContent !== text) time.textContent = text;
    }
  }

  // Fitting

  const overflows = (box) => box.scrollHeight > box.clientHeight || box.scrollWidth > box.clientWidth;

  function fitRows(list) {
    const rows = [...list.children];
    const more = list.nextElementSibling;
    let left = Number(more.dataset.total);
    for (const row of rows) {
      row.hidden = false;
      left -= Number(row.dataset.count ?? 1);
    }
    more.hidden = true;
    const texts = [...list.querySelectorAll(".name, .about")];
    for (const zoom of left > 0 || list.matches(".pools") ? [1] : ZOOMS) {
      list.style.setProperty("--zoom", zoom);
      if (!overflows(list) && !texts.some((text) => text.scrollWidth > text.clientWidth) && !rows.some(overflows)) break;
    }
    for (;;) {
      more.hidden = left <= 0;
      more.textContent = left > 0 ? `and ${left.toLocaleString("en")} more` : "";
      if (!rows.length || list.scrollHeight <= list.clientHeight) return;
      const last = rows.pop();
      last.hidden = true;
      left += Number(last.dataset.count ?? 1);
    }
  }

  // The largest whole number of pixels at which every cell fits.
  function fitGrid(bands) {
    let [fits, tooLarge] = [1, bands.clientHeight + 1];
    while (tooLarge - fits > 1) {
      const size = Math.floor((fits + tooLarge) / 2);
      bands.style.setProperty("--cell", `${size}px`);
      if (overflows(bands)) tooLarge = size;
      else fits = size;
    }
    bands.style.setProperty("--cell", `${fits}px`);
  }

  function show() {
    const screens = [...frame.querySelectorAll(".screen")];
    screen %= screens.length || 1;
    screens.forEach((each, index) => (each.hidden = index !== screen));
    showTimes();
    screens[screen]?.querySelectorAll(".rows").forEach(fitRows);
    screens[screen]?.querySelectorAll(".bands").forEach(fitGrid);
  }

  function tick() {
    const lost = gone.hidden && (failures > 1 || performance.now() - repliedAt > SILENCE_MS);
    const seconds = Number(frame.firstElementChild?.dataset.rotate);
    const rotating = seconds > 0 && performance.now() - screenSince >= seconds * 1000;
    if (rotating) [screen, screenSince] = [screen + 1, performance.now()];
    const changed = outage.hidden === lost;
    outage.hidden = !lost;
    if (rotating || changed) show();
    else showTimes();
  }

  // Refreshing

  async function get(address, options = {}) {
    const controller = new AbortController();
    const timeout = setTimeout(() => controller.abort(), TIMEOUT_MS);
    try {
      const response = await fetch(address, { ...options, redirect: "error", signal: controller.signal });
      return { ok: response.ok, status: response.status, headers: response.headers, text: await response.text() };
    } finally {
      clearTimeout(timeout);
    }
  }

  // A reload that fails leaves the browser's error page up for good. So the new page and its files are fetched
  // first, and the reload finds them in the cache.
  async function reloadFor(release) {
    if (location.search && performance.now() < RELOAD_GAP_MS) return; // servers of two releases may alternate
    const address = `${location.pathname}?release=${encodeURIComponent(release)}`;
    const page = await get(address, { cache: "reload" });
    if (!page.ok || page.headers.get("X-Wall-Release") !== release) return;
    const files = new DOMParser().parseFromString(page.text, "text/html").querySelectorAll("link, script");
    for (const file of files) {
      const reply = await get(file.getAttribute("href") ?? file.getAttribute("src"), { cache: "reload" });
      if (!reply.ok || reply.headers.get("Content-Type")?.startsWith("text/html")) return;
    }
    location.replace(address);
  }

  // False for whatever is not our server's answer, such as a proxy's error page.
  async function fetchPicture() {
    const reply = await get(location.pathname, { cache: "no-store", headers: { "X-Wall-Version": state.version } });
    const header = (name) => reply.headers.get(`X-Wall-${name}`);
    if (header("Gone")) {
      frame.replaceChildren();
      [gone.hidden, state.version] = [false, "gone"];
      return true;
    }
    if (!reply.ok || !header("Version")) return false;
    if (header("Release") !== state.release) {
      await reloadFor(header("Release")); // its picture may not suit our style sheet
      return false;
    }
    if (reply.status === 200 && !reply.text.trimEnd().endsWith("</div>")) return false; // cut short
    repliedAt = performance.now();
    Object.assign(state, { version: header("Version"), data: header("Data") ?? "", now: header("Now") });
    if (reply.status === 200) {
      gone.hidden = true;
      frame.innerHTML = reply.text;
      show();
    }
    return true;
  }

  async function refresh() {
    if (refreshing) return;
    refreshing = true;
    clearTimeout(timer);
    failures = (await fetchPicture().catch(() => false)) ? 0 : failures + 1;
    refreshing = false;
    timer = setTimeout(refresh, REFRESH_MS);
    tick();
  }

  addEventListener("resize", show);
  document.fonts.addEventListener("loadingdone", show); // the rows were fitted in the fallback's sizes
  addEventListener("online", refresh);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  setInterval(tick, 1000);
  timer = setTimeout(refresh, REFRESH_MS);
  show();
})();
