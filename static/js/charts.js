// Charts are drawn on the server. This adds what depends on the reader: an axis in their time zone that fits their
// screen, and the values at a point that they choose by pointer, touch or keyboard.
(() => {
  const make = (tag, className, ...children) => {
    const element = Object.assign(document.createElement(tag), { className });
    element.append(...children);
    return element;
  };
  const format = (options) => new Intl.DateTimeFormat(undefined, options).format;
  const clock = format({ timeStyle: "short" });
  const day = format({ month: "short", day: "numeric" });
  const month = format({ month: "short" });
  const [MINUTE, DAY] = [60e3, 86400e3];

  // Axes

  const LABEL_ROOM = 68; // pixels from tick to tick
  const OVERHANG = 14; // how far a label may reach past the plot's right edge
  const MINUTE_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720];
  // The shortest time between two ticks in days, whether they are months, and which dates get one.
  const DATE_STEPS = [
    [1, false, () => true],
    [2, false, (date) => date.getDate() % 2 && date.getDate() < 31 && !(date.getMonth() === 1 && date.getDate() > 27)],
    [7, false, (date) => [1, 8, 15, 22].includes(date.getDate())],
    [14, false, (date) => [1, 15].includes(date.getDate())],
    ...[1, 2, 3, 6, 12, 24, 60, 120].map((months) => [
      28 * months,
      true,
      (date) => date.getDate() === 1 && (12 * date.getFullYear() + date.getMonth()) % months === 0,
    ]),
  ];

  // It steps through real time, so an hour that a change of clocks skips or repeats is skipped or repeated here too.
  function clockTicks(from, to, minutes) {
    const grain = (minutes % 15 ? Math.min(minutes, 5) : 15) * MINUTE; // zones differ by quarters of an hour
    const ticks = [];
    for (let at = Math.ceil(from / grain) * grain; at <= to; at += grain) {
      const date = new Date(at);
      if ((60 * date.getHours() + date.getMinutes()) % minutes === 0) ticks.push([date, clock(date), day(date)]);
    }
    return ticks;
  }

  function dateTicks(from, to, [, byMonth, chosen]) {
    const first = new Date(from);
    const ticks = [];
    for (let ahead = 0; ; ahead++) {
      const date = new Date(first.getFullYear(), first.getMonth(), first.getDate() + ahead);
      if (date > to) return ticks;
      if (date >= from && chosen(date)) ticks.push([date, (byMonth ? month : day)(date), `${date.getFullYear()}`]);
    }
  }

  // Each tick is its place from 0 to 1, its label, and the day or year that it is in.
  function ticksOf({ start, step, count, first, each }, width) {
    const most = Math.max(2, width / LABEL_ROOM);
    const dateStep = (days, byMonth) =>
      DATE_STEPS.find((it) => it[0] * most >= days && (it[1] || !byMonth)) ?? DATE_STEPS.at(-1);
    if (start) {
      const [from, span] = [start * 1000, Math.max(1, count - 1) * step * 1000];
      const minutes = MINUTE_STEPS.find((it) => it * MINUTE * most >= span);
      const ticks = minutes ? clockTicks(from, from + span, minutes) : dateTicks(from, from + span, dateStep(span / DAY));
      return ticks.map(([date, ...labels]) => [(date - from) / span, ...labels]);
    }
    // Columns are the ledger's days or months, which are the same for every reader.
    const from = new Date(`${first}T00:00`);
    const [year, firstMonth, byMonth] = [from.getFullYear(), from.getMonth(), each === "month"];
    const to = byMonth ? new Date(year, firstMonth + count - 1) : new Date(year, firstMonth, from.getDate() + count - 1);
    const column = (date) =>
      byMonth ? 12 * (date.getFullYear() - year) + date.getMonth() - firstMonth : Math.round((date - from) / DAY);
    const ticks = dateTicks(from, to, dateStep(count * (byMonth ? 28 : 1), byMonth));
    return ticks.map(([date, ...labels]) => [(column(date) + 0.5) / count, ...labels]);
  }

  const drawnFor = new WeakMap();

  function drawAxes() {
    const axes = [...document.querySelectorAll(".time-axis")].map((axis) => [axis, axis.clientWidth]);
    for (const [axis, width] of axes) {
      const { start, step, count, first, each } = axis.previousElementSibling.dataset;
      const key = [start, step, count, first, each, width].join();
      if (!width || drawnFor.get(axis) === key) continue;
      drawnFor.set(axis, key);
      let before;
      const ticks = ticksOf({ start, step, count: Number(count), first, each }, width).map(([place, label, within]) => {
        const tick = make("span", "", label, make("b", "", within === before ? "" : within));
        tick.style.left = `${100 * place}%`;
        before = within;
        return tick;
      });
      axis.replaceChildren(...ticks);
      const last = ticks.at(-1);
      const over = last && last.getBoundingClientRect().right - axis.getBoundingClientRect().right;
      if (over > OVERHANG) last.classList.add("unlabelled");
    }
  }

  // Values

  function words(mean, peak, unit) {
    if (mean === undefined) return "no reading";
    const figure = (value) => Number(value).toLocaleString("en", { maximumFractionDigits: 2 }) + unit;
    return figure(mean) + (Number(peak) > Number(mean) ? ` (peak ${figure(peak)})` : "");
  }

  // A chart's points have a `key` that a refresh keeps, a name, a place from 0 to 1, and a row for each line.
  function pointsOf(plot) {
    const { start, step, count, unit, values } = plot.dataset;
    if (values) {
      const { names, places, lines } = JSON.parse(values);
      return names.map((name, at) => ({
        key: name,
        name: () => name,
        place: places[at],
        rows: () => lines.map(([css, label, texts]) => [css, label, texts[at]]),
        known: true,
      }));
    }
    // These paths are in the readings' own units, so the values need not be sent a second time.
    const lines = [...plot.querySelectorAll("path[data-label]")].map((path) => {
      const pairs = [...path.getAttribute("d").matchAll(/[ML](\d+) ([^MLh]+)/g)].map(([, at, mean]) => [Number(at), mean]);
      return [path.getAttribute("class"), path.dataset.label, new Map(pairs), path.dataset.peaks.split(",")];
    });
    return Array.from({ length: Number(count) }, (_, at) => {
      const key = (Number(start) + at * step) * 1000;
      return {
        key,
        name: () => times.date(key),
        place: at / Math.max(1, count - 1),
        rows: () => lines.map(([css, label, means, peaks]) => [css, label, words(means.get(at), peaks[at], unit)]),
        known: lines.some(([, , means]) => means.has(at)),
      };
    });
  }

  const readout = make("div", "readout");
  const crosshair = make("div", "crosshair");
  const announcer = make("p", "unseen");
  readout.ariaHidden = "true";
  Object.assign(announcer, { id: "chart-values", ariaLive: "polite", ariaAtomic: "true" });
  document.body.append(announcer);

  let shown; // the plot's id, its points, the chosen one's index, and by what it was chosen

  function hide() {
    shown = undefined;
    readout.remove();
    crosshair.remove();
  }

  function show(plot, points, index, by) {
    shown = { id: plot.id, points, index: Math.min(points.length - 1, Math.max(0, index)), by };
    const { name, place, rows } = points[shown.index];
    const lines = rows().map(([css, label, text]) => make("p", "", make("i", css), label, make("b", "", text)));
    readout.replaceChildren(make("p", "muted", name()), ...lines);
    document.body.append(crosshair, readout);
    const box = plot.getBoundingClientRect();
    const { offsetWidth: width, offsetHeight: height } = readout;
    const x = box.left + place * box.width;
    // A finger covers the plot, and on a narrow screen there is no room beside the point.
    const beside = by === "touch" ? undefined : [x + 12, x - width - 12].find((it) => it >= 0 && it + width + 8 < innerWidth);
    const apart = box.top - height - 8 >= 0 ? box.top - height - 8 : box.bottom + 36;
    Object.assign(crosshair.style, { left: `${x}px`, top: `${box.top}px`, height: `${box.height}px` });
    readout.style.left = `${beside ?? Math.max(4, Math.min(x - width / 2, innerWidth - width - 4))}px`;
    readout.style.top = `${Math.min(beside === undefined ? apart : box.top, innerHeight - height - 8)}px`;
  }

  function announce() {
    const { name, rows } = shown.points[shown.index];
    announcer.textContent = `${name()}: ${rows().map(([, label, text]) => `${label} ${text}`).join(", ")}`;
  }

  const plotOf = (target) => target.closest?.(".plot, .column-plot");
  const pointsNow = (plot) => (shown?.id === plot.id ? shown.points : pointsOf(plot));

  function showLatest(plot) {
    const points = pointsNow(plot);
    show(plot, points, points.findLastIndex((point) => point.known), "keyboard");
    announce();
  }

  function point({ target, clientX, pointerType, type }) {
    const plot = plotOf(target);
    if (!plot) return (type === "pointerdown" || shown?.by === "mouse") && hide();
    const points = pointsNow(plot);
    const box = plot.getBoundingClientRect();
    const distances = points.map(({ place }) => Math.abs(box.left + place * box.width - clientX));
    show(plot, points, distances.indexOf(Math.min(...distances)), pointerType === "touch" ? "touch" : "mouse");
    if (type === "pointerdown") announce();
  }

  // After a refresh or a scroll, the same moment stays chosen, though the chart has moved on.
  function showAgain() {
    if (!shown) return;
    const plot = document.getElementById(shown.id);
    const box = plot?.getBoundingClientRect();
    if (!plot || (shown.by !== "keyboard" && (box.bottom < 0 || box.top > innerHeight))) return hide();
    const points = pointsOf(plot);
    const { key } = shown.points[shown.index];
    const same = points.findIndex((it) => (typeof key === "number" ? it.key >= key : it.key === key));
    show(plot, points, same < 0 ? shown.index : same, shown.by);
  }

  const MOVES = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };

  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") return hide();
    const plot = plotOf(event.target);
    if (!plot || !(event.key in MOVES) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    if (shown?.id !== plot.id) showLatest(plot);
    show(plot, shown.points, shown.index + MOVES[event.key], "keyboard");
    announce();
  });
  document.addEventListener("focusin", ({ target }) => {
    const plot = plotOf(target);
    if (!plot) hide();
    else if (shown?.id !== plot.id) showLatest(plot);
  });
  document.addEventListener("pointermove", point);
  document.addEventListener("pointerdown", point);
  document.addEventListener("pointercancel", hide); // the touch became a scroll
  document.addEventListener("scroll", () => (shown?.by === "mouse" ? hide() : showAgain()));

  function redraw() {
    drawAxes();
    showAgain();
  }

  document.addEventListener("htmx:after:settle", redraw);
  new ResizeObserver(redraw).observe(document.body);
  drawAxes();
})();
