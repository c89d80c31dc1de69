// The confirmation dialog.
(() => {
  const dialog = document.getElementById("dialog");

  // An amount that would be refused cannot be sent. For an extension, the way on is to ask an operator, or to override.
  function gateAmount() {
    const pair = document.querySelector("[data-most]");
    if (!pair) return;
    const form = pair.closest("form");
    const { amount, unit, override } = form.elements;
    const added = Math.round(amount.value * unit.value);
    const tooMuch = added > Number(pair.dataset.most) && !override?.checked;
    document.getElementById("too-much").hidden = !tooMuch;
    form.querySelector(".go").disabled = tooMuch;
    const ask = document.getElementById("ask-operator");
    if (!ask) return;
    ask.classList.toggle("primary", tooMuch);
    ask.search = `?minutes=${added}`;
  }

  function previewShortening() {
    const table = document.getElementById("shortened");
    if (!table) return;
    const form = table.closest("form");
    const taken = Math.round(form.elements.amount.value * form.elements.unit.value);
    const possible = taken > 0 && !form.querySelector(".go").disabled;
    const limit = table.querySelector("[data-limit]");
    limit.textContent = possible ? times.duration((Number(limit.dataset.limit) - taken) * 60, 3) : "–";
    for (const cell of table.querySelectorAll("[data-deadline]")) {
      const end = Date.parse(cell.dataset.deadline);
      if ("before" in cell.dataset) cell.textContent = times.date(end);
      else cell.textContent = possible ? times.date(end - taken * 60000) : "–";
    }
  }

  function previewAmount() {
    gateAmount();
    previewShortening();
    previewExtension();
  }

  function previewExtension() {
    const preview = document.querySelector(".preview");
    if (!preview) return;
    const { amount, unit } = preview.closest("form").elements;
    const added = Math.round(amount.value * unit.value);
    const limit = times.duration((Number(preview.dataset.limit) + added) * 60, 3);
    const end = Date.parse(preview.dataset.deadline) + added * 60000;
    if (!(added > 0 && added < 1e7)) preview.textContent = "";
    else preview.textContent = end ? `New end: ${times.date(end)} (${limit} in all)` : `New time limit: ${limit}`;
  }

  function showFailure(posted) {
    const problem = dialog.querySelector(".failure") ?? document.createElement("p");
    problem.className = "notice bad failure";
    problem.role = "alert";
    problem.textContent = posted
      ? "No proper answer came from gpudeck, so your request may or may not have arrived. Send it again to find out: it never acts twice."
      : "gpudeck could not open this. Close this with Esc, and try again.";
    if (posted) dialog.querySelector(".buttons").before(problem);
    else dialog.replaceChildren(problem);
    if (!dialog.open) dialog.showModal();
  }

  document.addEventListener("htmx:after:request", (event) => {
    const { request, response, target, hx } = event.detail.ctx;
    if (target !== dialog || hx.redirect || response.headers.get("X-Fragment") === "dialog") return;
    event.preventDefault();
    showFailure(request.method === "POST");
  });
  document.addEventListener("htmx:error", ({ detail: { ctx } }) => {
    if (ctx?.target === dialog) showFailure(ctx.request.method === "POST");
  });
  document.addEventListener("htmx:after:settle", ({ target }) => {
    if (target === dialog) {
      if (!dialog.open) dialog.showModal();
      previewAmount();
    }
  });

  dialog.addEventListener("close", () => dialog.open || dialog.replaceChildren());
  document.addEventListener("input", previewAmount);
  document.addEventListener("click", ({ target }) => {
    if (target.closest("[data-close]")) dialog.close();
  });
  previewAmount();
})();
