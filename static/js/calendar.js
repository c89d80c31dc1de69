// The calendar's time axis and its line for now, which only the browser can draw in the viewer's zone, and its buttons.
// They change the filter form's hidden fields, so the address follows and the selection stays.
(() => {
  const HOUR = 3600e3;
  const LEAST_ROOM = 76; // pixels for a label
  const STEPS = [1, 2, 3, 6, 12, 24, 48, 96, 168, 336]; // hours

  const form = document.querySelector("form.filters");
  const weekday = new Intl.DateTimeFormat(undefined, { weekday: "short" });
  const day = { format: (at) => `${weekday.format(at)} ${at.getDate()}` };
  const monthAndDay = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
  const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
  let drawn = "";

  function* ticks(since, until, hours) {
    const first = new Date(since);
    for (let passed = 0; ; passed += hours) {
      const at = new Date(first.getFullYear(), first.getMonth(), first.getDate(), passed); // by the wall clock
      if (at >= until) return;
      const midnight = passed % 24 === 0;
      // When the clocks go forward an hour is missing. Where that is midnight, the day still begins.
      if (at > since && (midnight || at.getHours() === passed % 24)) yield [at, midnight];
    }
  }

  function mark(className, percent, textContent = "") {
    const element = Object.assign(document.createElement("span"), { className, textContent });
    element.style.left = `${percent}%`;
    return element;
  }

  function draw() {
    const axis = document.getElementById("axis");
    if (!axis) return;
    const { dataset } = document.getElementById("calendar");
    const [since, until] = [dataset.since, dataset.until].map(Date.parse);
    const width = axis.clientWidth;
    const percent = (moment) => (100 * (moment - since)) / (until - since);
    const now = percent(times.now());
    const wanted = [since, until, width, now.toFixed(1)].join();
    if (wanted === drawn && axis.hasChildNodes()) return;
    drawn = wanted;

    const hours = STEPS.find((step) => (width * step * HOUR) / (until - since) >= LEAST_ROOM) ?? STEPS.at(-1);
    const [labels, rules] = [[], []];
    for (const [at, midnight] of ticks(since, until, hours)) {
      const words = (hours > 24 ? monthAndDay : midnight ? day : clock).format(at);
      const fits = ((100 - percent(at)) * width) / 100 > LEAST_ROOM * 0.7;
      if (fits) labels.push(mark(midnight ? "day" : "hour", percent(at), words));
      rules.push(mark(midnight ? "day" : "hour", percent(at)));
    }
    if (now >= 0 && now <= 100) {
      labels.push(mark("now", now, "Now"));
      rules.push(mark("now", now));
    }
    axis.replaceChildren(...labels);
    document.getElementById("rules").replaceChildren(...rules);
    document.getElementById("zone").textContent = `Times in ${clock.resolvedOptions().timeZone.replaceAll("_", " ")}`;
  }

  function toggle(key, open) {
    for (const [field, wanted] of [[form.elements.open, open], [form.elements.shut, !open]]) {
      const others = field.value.split(",").filter((other) => other && other !== key);
      field.value = (wanted ? [key, ...others] : others).join();
    }
  }

  document.addEventListener("click", ({ target }) => {
    const button = target.closest("#live :is([data-set], [data-group], [data-all]):not([aria-disabled])");
    if (!button) return;
    if (button.dataset.group) toggle(button.dataset.group, button.getAttribute("aria-expanded") === "false");
    else if (button.dataset.all) for (const name of ["open", "shut", "page"]) form.elements[name].value = name === button.dataset.all ? "all" : "";
    else form.elements[button.dataset.set].value = button.value;
    if (button.dataset.set === "page") document.getElementById("calendar").scrollIntoView();
    form.requestSubmit();
  });
  // Other nodes or groups begin on their first page. Before htmx reads the form.
  form.addEventListener("input", ({ target }) => target.name === "span" || (form.elements.page.value = ""), true);

  document.addEventListener("mouseover", ({ target }) => {
    const shape = target.closest?.(".track [data-to]");
    const title = shape?.querySelector("title");
    if (!title || title.textContent.includes("\n")) return;
    const [from, to] = [shape.dataset.from, shape.dataset.to].map((text) => text && times.date(Date.parse(text)));
    title.textContent += `\n${from ? `From ${from}${to && ` to ${to}`}` : `Until ${to}`}`;
  });

  document.addEventListener("htmx:after:settle", draw);
  new ResizeObserver(draw).observe(document.getElementById("live"));
  setInterval(draw, 10e3);
})();
