// The search box, the menu and the sidebar's button in the top bar, by keyboard as well as by pointer.
(() => {
  const form = document.getElementById("search");
  if (!form) return; // Django admin's pop-ups have no top bar
  const box = form.querySelector("input");
  const menu = document.getElementById("menu"); // nor has its top bar a menu

  document.addEventListener("keydown", (event) => {
    const typing = event.target.closest("input:not([type=checkbox]), textarea, select, dialog");
    if (event.key === "/" && !typing && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      box.focus();
      box.select();
    } else if (event.key === "Escape") {
      menu?.removeAttribute("open");
      if (form.contains(event.target)) event.target.blur();
    }
  });

  form.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const stops = [box, ...form.querySelectorAll("a")];
    stops.at((stops.indexOf(event.target) + step) % stops.length).focus();
  });
  // Safari gives a pressed link no focus, which would hide the results before the click.
  form.addEventListener("mousedown", (event) => event.target.closest("a") && event.preventDefault());
  document.addEventListener("click", ({ target }) => menu?.contains(target) || menu?.removeAttribute("open"));

  const sidebar = document.getElementById("navigation");
  const fold = document.getElementById("fold");
  if (!sidebar) return;
  const nameIcons = () => {
    for (const link of sidebar.querySelectorAll("a")) link.title = sidebar.matches(".folded") ? link.textContent : "";
  };
  nameIcons();
  fold.addEventListener("click", () => {
    const folded = sidebar.classList.toggle("folded");
    fold.setAttribute("aria-pressed", folded);
    nameIcons();
    // A cookie, so that the server draws the next page at its final width.
    const root = document.querySelector(".top .brand").pathname;
    document.cookie = `gpudeck_sidebar=folded; path=${root}; max-age=${folded ? 365 * 86400 : 0}; samesite=lax`;
  });
  matchMedia("(min-width: 1200px)").addEventListener("change", () => sidebar.togglePopover(false));
})();
