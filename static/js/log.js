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

  document.addEventListener("htmx:config:request", ({ detail: { ctx } }) => {
    if (ctx.sourceElement.id === "log-text") ctx.request.headers["X-Log-Version"] = version;
  });
  // New text would drop a selection. In a log that is cut, it would also move the lines that are being read.
  document.addEventListener("htmx:before:request", (event) => {
    if (event.detail.ctx.sourceElement.id !== "log-text" || !lines()) return;
    if (selecting() || (lines().hasAttribute("data-cut") && !atEnd())) event.preventDefault();
  });
  document.addEventListener("htmx:before:swap", ({ detail: { ctx, tasks } }) => {
    if (!isLog(ctx.target) || ctx.response.status !== 200) return;
    version = ctx.response.headers.get("X-Log-Version") ?? "";
    following = atEnd() || ctx.sourceElement.id === "log-form";
    // A failed read asks to keep the lines that are there.
    lines()?.toggleAttribute("data-keep", tasks[0].fragment.querySelector("#log-lines[data-keep]") !== null);
  });
  document.addEventListener("htmx:after:settle", ({ target }) => isLog(target) && follow());
  follow();
})();
