// Keeps every <time data-style> current, in the viewer's zone and by the server's clock.
const times = (() => {
  let skew = 0;
  const day = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
  const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
  const withYear = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
  const exact = new Intl.DateTimeFormat(undefined, { dateStyle: "full", timeStyle: "long" });

  const now = () => Date.now() + skew;
  const date = (moment) =>
    Math.abs(moment - now()) > 180 * 86400e3 ? withYear.format(moment) : `${day.format(moment)}, ${clock.format(moment)}`;

  function duration(seconds, most = 2) {
    const left = Math.max(0, Math.floor(seconds));
    if (left < 60) return `${left} s`;
    const parts = [[left / 86400, "d"], [(left % 86400) / 3600, "h"], [(left % 3600) / 60, "min"]];
    const first = left >= 86400 ? 0 : 1;
    const shown = parts.slice(first, first + most).filter(([count]) => count >= 1);
    return shown.map(([count, unit]) => `${Math.floor(count)} ${unit}`).join(" ");
  }

  const styles = {
    ago: (elapsed) => `${duration(elapsed)} ago`,
    relative: (elapsed) => (elapsed >= 0 ? `${duration(elapsed)} ago` : `in ${duration(-elapsed)}`),
    since: (elapsed) => duration(elapsed),
    left: (elapsed) => duration(-elapsed),
    clock: (_, moment) => clock.format(moment),
    near: (_, moment) => (new Date(moment).toDateString() === new Date(now()).toDateString() ? clock.format(moment) : date(moment)),
    date: (_, moment) => date(moment),
  };

  function refresh() {
    for (const element of document.querySelectorAll("time[data-style][datetime]")) {
      const moment = Date.parse(element.dateTime);
      if (Number.isNaN(moment)) continue;
      const text = styles[element.dataset.style]((now() - moment) / 1000, moment);
      if (element.textContent !== text) element.textContent = text;
    }
  }

  document.addEventListener("mouseover", ({ target }) => {
    if (target.matches?.("time[datetime]")) target.title = exact.format(Date.parse(target.dateTime));
  });
  document.addEventListener("htmx:after:settle", refresh);
  setInterval(refresh, 1000);
  refresh();

  return { now, date, duration, refresh, setServerTime: (epoch) => (skew = epoch * 1000 - Date.now()) };
})();
