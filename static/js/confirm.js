// Asks before what cannot be undone. A button, of htmx or of a plain form, gives the question in hx-confirm and what
// follows from it in data-consequence.
(() => {
  const make = (tag, properties, ...children) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  };
  let confirmed;

  function ask(button, answer) {
    const { consequence } = button.dataset;
    const tone = button.classList.contains("risky") ? "danger" : "primary";
    const cancel = make("button", { autofocus: true }, "Cancel");
    const go = make("button", { className: tone, value: "yes" }, button.textContent.trim());
    const form = make(
      "form",
      { method: "dialog", className: "stack" },
      make("h2", { id: "question-title" }, button.getAttribute("hx-confirm")),
      make("p", { id: "question-text", className: "notice warn", hidden: !consequence }, consequence ?? ""),
      make("div", { className: "buttons" }, cancel, go),
    );
    const dialog = make("dialog", { id: "question", role: "alertdialog" }, form);
    dialog.setAttribute("aria-labelledby", "question-title");
    dialog.setAttribute("aria-describedby", "question-text");
    // The second half of a double click can land on the dialog's button.
    go.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
    dialog.addEventListener("close", () => {
      dialog.remove();
      answer(dialog.returnValue === "yes");
    });
    document.body.append(dialog);
    dialog.showModal();
  }

  // htmx has built the request already, so a refresh behind the dialog cannot turn it on another row.
  document.addEventListener("htmx:confirm", (event) => {
    const { ctx, issueRequest, dropRequest } = event.detail;
    event.preventDefault();
    ask(ctx.sourceElement, (yes) => (yes ? issueRequest() : dropRequest()));
  });

  document.addEventListener("submit", (event) => {
    const { submitter, target: form } = event;
    if (!submitter?.hasAttribute("hx-confirm") || submitter === confirmed) return;
    event.preventDefault();
    ask(submitter, (yes) => {
      if (!yes) return;
      confirmed = submitter;
      form.requestSubmit(submitter);
      confirmed = undefined;
    });
  });
})();
