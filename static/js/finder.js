// A number field sends nothing for text that it cannot read, and the finder would answer as if it were empty.
function markUnreadable({ detail: { ctx } }) {
  if (ctx.sourceElement.id !== "finder") return;
  for (const field of ctx.sourceElement.elements) if (field.validity.badInput) ctx.request.body.set(field.name, "?");
}

document.addEventListener("htmx:config:request", markUnreadable, { capture: true }); // before live.js reads the query

// Without HTTPS there is no navigator.clipboard, and only a selection can be copied.
async function copy(text) {
  getSelection().selectAllChildren(text);
  try {
    await navigator.clipboard.writeText(text.textContent);
    return true;
  } catch {
    return document.execCommand("copy");
  }
}

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("[data-copy]");
  if (!button) return;
  const label = button.firstChild;
  label.data = (await copy(button.previousElementSibling)) ? "Copied" : "Press Ctrl+C to copy";
  setTimeout(() => (label.data = "Copy"), 3000);
});
