// A list's selection, focus and filters. The selection is kept by id, apart from the rows, which a refresh or a filter
// can take off the page.
(() => {
  const NAMED = 3;

  const bar = document.getElementById("selection");
  const selected = new Map(); // names by id
  const picks = () => [...document.querySelectorAll(".pick")];
  const groups = () => [...document.querySelectorAll(".pick-group")]; // each stands for rows that need not be drawn
  const membersOf = (group) => group.dataset.ids.split(",");
  let fromBar = false; // the open dialog is about the selection
  let focused; // the row that had the focus before a refresh

  function absent() {
    const here = new Set([...picks().map((box) => box.value), ...groups().flatMap(membersOf)]);
    return [...selected.keys()].filter((id) => !here.has(id));
  }

  function show() {
    if (!bar) return;
    const boxes = picks();
    for (const box of boxes) box.checked = selected.has(box.value);
    for (const group of groups()) {
      group.checked = membersOf(group).every((id) => selected.has(id));
      group.indeterminate = !group.checked && membersOf(group).some((id) => selected.has(id));
    }
    const all = document.getElementById("pick-all");
    if (all) {
      all.checked = boxes.every((box) => box.checked);
      all.indeterminate = !all.checked && boxes.some((box) => box.checked);
    }
    if (!selected.size && bar.contains(document.activeElement)) all?.focus({ preventScroll: true });
    bar.hidden = !selected.size;
    const names = absent().map((id) => selected.get(id));
    const distinct = [...new Set(names)];
    const listed = distinct.slice(0, NAMED).join(", ") + (distinct.length > NAMED ? ", …" : "");
    write("selection-count", `${selected.size} selected`);
    write("selection-absent", names.length ? `${names.length} no longer on this page: ${listed}` : "");
    // A group can have more rows than the dialog takes, and than an address can name.
    const verbs = [...bar.querySelectorAll("[hx-target='#dialog']")];
    const tooMany = selected.size > Number(bar.dataset.mostSelected);
    for (const verb of verbs) verb.disabled = tooMany;
    write("selection-limit", tooMany ? `${verbs.map((verb) => verb.textContent).join(" and ")} take ${bar.dataset.mostSelected} at a time.` : "");
    const drop = bar.querySelector("[data-drop-absent]");
    if (!names.length && drop === document.activeElement) bar.focus();
    drop.hidden = !names.length;
    const field = (value) => Object.assign(document.createElement("input"), { type: "hidden", name: "id", value });
    document.getElementById("selection-ids").replaceChildren(...[...selected.keys()].map(field));
  }

  // Only a change, or a screen reader would say it again after each refresh.
  function write(id, text) {
    const element = document.getElementById(id);
    if (element.textContent !== text) element.textContent = text;
  }

  function pick(boxes, checked) {
    for (const box of boxes) checked ? selected.set(box.value, box.dataset.name) : selected.delete(box.value);
    show();
  }

  // Never to another row's box or button, where the next key would act on something that the reader did not choose.
  function keepFocus() {
    const { row, position, box, part } = focused ?? {};
    if (!row || document.getElementById(row) || document.activeElement !== document.body) return;
    const rows = [...(document.getElementById(part)?.querySelectorAll("tbody tr[id]") ?? [])];
    const neighbour = (rows[position] ?? rows.at(-1))?.querySelector("a, [data-menu]");
    (selected.has(box) ? bar : (neighbour ?? document.querySelector(".filters input")))?.focus({ preventScroll: true });
  }

  document.addEventListener("change", ({ target }) => {
    if (target.id === "pick-all") pick(picks(), target.checked);
    else if (target.matches(".pick")) pick([target], target.checked);
    else if (target.matches(".pick-group")) pick(membersOf(target).map((value) => ({ value, dataset: target.dataset })), target.checked);
  });
  document.addEventListener("click", ({ target }) => {
    if (target.closest("[hx-target='#dialog']") && !target.closest("dialog")) fromBar = Boolean(bar?.contains(target));
    if (target.closest("[data-clear-selection]")) selected.clear();
    else if (target.closest("[data-drop-absent]")) absent().forEach((id) => selected.delete(id));
    else return;
    show();
  });
  document.addEventListener("htmx:before:swap", () => {
    const row = document.activeElement.closest("#live tbody tr[id]");
    const box = row?.querySelector(".pick")?.value;
    focused = row && { row: row.id, position: row.sectionRowIndex, box, part: row.closest("section[id], #live").id };
  });
  document.addEventListener("htmx:after:settle", ({ target }) => {
    if (fromBar && target.id === "dialog" && target.querySelector("[data-requested]")) selected.clear();
    show();
    keepFocus();
  });

  // As one field, since a request may have only a thousand.
  document.getElementById("selection-form")?.addEventListener("formdata", ({ formData }) => formData.set("id", [...selected.keys()].join()));

  // Most jobs of a past day have ended, so the first time that is set widens the usual state. Before htmx reads the form.
  let dated = [...document.querySelectorAll(".span input")].some((input) => input.value);
  document.addEventListener("input", ({ target }) => {
    if (dated || !target.matches(".span input") || !target.value) return;
    dated = true;
    if (target.form.elements.state.value === "active") target.form.elements.state.value = "all";
  }, true);

  addEventListener("pageshow", () => pick(picks().filter((box) => box.checked), true)); // ticks that the browser restores
})();
