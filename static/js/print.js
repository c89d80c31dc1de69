// The content policy allows no inline handler.
document.addEventListener("click", ({ target }) => target.closest("[data-print]") && window.print());
