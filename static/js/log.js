// Keeps a log at its last line, unless its reader has scrolled up.
(() => {
  const lines = () => document.getElementById("log-lines");
  const isLog = (element) => element?.id === "log-text" || element?.id === "log";
  let following = true;
  let version = "";

  function follow() {
    if (following && lines()) lines().scrollTop = lines().scrollHeight;
  }

  document.addEventListener("htmx:configRequest", ({ detail }) => {
    if (detail.elt.id === "log-text") detail.headers["X-Log-Version"] = version;
  });
  document.addEventListener("htmx:beforeSwap", ({ detail }) => {
    if (!isLog(detail.target) || !detail.shouldSwap) return;
    version = detail.xhr.getResponseHeader("X-Log-Version") ?? "";
    following = !lines() || lines().scrollHeight - lines().scrollTop - lines().clientHeight < 30;
  });
  document.addEventListener("htmx:afterRequest", ({ detail }) => isLog(detail.target) && detail.xhr.status !== 204 && follow());
  follow();
})();
