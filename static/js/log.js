// Keeps a log at its last line, unless its reader has scrolled up.
(() => {
  const lines = () => document.getElementById("log-lines");
  const isLog = (element) => element?.id === "log-text" || element?.id === "log";
  const atEnd = () => !lines() || lines().scrollHeight - lines().scrollTop - lines().clientHeight < 30;
  const selecting = () => !getSelection().isCollapsed && lines().contains(getSelection().anchorNode);
  let following = true;
  let version = "";

  function follow() {
    if (following && lines()) lines().scrollTop = lines().scrollHeight;
  }

  document.addEventListener("htmx:configRequest", ({ detail }) => {
    if (detail.elt.id === "log-text") detail.headers["X-Log-Version"] = version;
  });
  // New text would drop a selection. In a log that is cut, it would also move the lines that are being read.
  document.addEventListener("htmx:beforeRequest", (event) => {
    if (event.detail.elt.id !== "log-text" || !lines()) return;
    if (selecting() || (lines().hasAttribute("data-cut") && !atEnd())) event.preventDefault();
  });
  document.addEventListener("htmx:beforeSwap", ({ detail }) => {
    if (!isLog(detail.target) || !detail.shouldSwap) return;
    version = detail.xhr.getResponseHeader("X-Log-Version") ?? "";
    following = atEnd() || detail.requestConfig.elt.id === "log-form";
    lines()?.setAttribute("data-keep", ""); // only an error takes this up
  });
  document.addEventListener("htmx:afterRequest", ({ detail }) => isLog(detail.target) && detail.xhr.status !== 204 && follow());
  follow();
})();
