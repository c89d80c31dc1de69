// Says, beside the control, that a person's request has failed and what to do next. What they typed stays as it is.
// live.js speaks for live views and their filters, and actions.js for the dialog, except when a sign-in has ended.
(() => {
  const POST_TIMEOUT_MS = 60000; // well above the longest test of a provider's connection
  const BY_A_PERSON = ["click", "submit", "input", "change", "load"];
  const dialog = document.getElementById("dialog");
  const notices = new Map(); // by the target of the request that failed

  const posts = (ctx) => ctx.request.method === "POST";
  const isOurs = ({ target, sourceEvent }) =>
    target !== dialog && !target?.matches?.("[data-live]") && BY_A_PERSON.includes(sourceEvent?.type);

  function link(href, text) {
    return Object.assign(document.createElement("a"), { href, target: "_blank", textContent: text });
  }

  function unanswered(ctx, cause) {
    if (posts(ctx)) return [cause, "It may not have been done. Wait a moment, and try again."];
    return [cause, ctx.sourceEvent.type === "load" ? "Reload the page to try again." : "Wait a moment, and try again."];
  }

  function refusal(ctx) {
    const { status, headers } = ctx.response;
    if (status === 403) return ["You are not allowed to do this.", "Your role may have changed. Ask an admin."];
    if (status === 404) return ["This is no longer there.", "It may have been removed. Reload the page to see."];
    if (status >= 500) return unanswered(ctx, "gpudeck is restarting, or has met a fault.");
    if (status < 400) return unanswered(ctx, "Something other than gpudeck answered.");
    const plain = headers.get("Content-Type")?.startsWith("text/plain");
    return ["That was refused.", plain ? ctx.text.slice(0, 300) : "Check what you entered, and try again."];
  }

  function clear(target) {
    notices.get(target)?.remove();
    notices.delete(target);
  }

  // Outside the live view, whose next refresh would remove it.
  function float(notice, control) {
    const dismiss = Object.assign(document.createElement("button"), { textContent: "Dismiss" });
    dismiss.addEventListener("click", () => notice.remove());
    notice.append(dismiss);
    notice.popover = "auto";
    document.body.append(notice);
    notice.showPopover();
    const box = control.getBoundingClientRect();
    const within = (at, room) => `${Math.max(12, Math.min(at, room - 12))}px`;
    notice.style.left = within(box.right - notice.offsetWidth, innerWidth - notice.offsetWidth);
    const below = box.bottom + 8;
    const top = below + notice.offsetHeight < innerHeight ? below : box.top - 8 - notice.offsetHeight;
    notice.style.top = within(top, innerHeight - notice.offsetHeight);
  }

  function show(ctx, [cause, ...advice], form = ctx.request.form) {
    const key = dialog.contains(form) ? dialog : ctx.target;
    clear(key);
    const notice = Object.assign(document.createElement("p"), { className: "notice bad failure", role: "alert" });
    const buttons = form && [...form.querySelectorAll(".buttons")].at(-1);
    notice.append(Object.assign(document.createElement("strong"), { textContent: cause }), " ", ...advice);
    notices.set(key, notice);
    if (buttons) {
      form.querySelector(".failure")?.remove();
      notice.append(" What you typed is still here.");
      buttons.before(notice);
      notice.scrollIntoView({ block: "nearest" });
    } else if (posts(ctx)) {
      float(notice, ctx.sourceElement);
    } else {
      notice.classList.add("covers"); // what is below it answers an earlier question
      ctx.target.prepend(notice);
    }
  }

  // Signing in again, in any tab, replaces the token that this page came with.
  const csrfToken = () => [...document.cookie.matchAll(/(?:^|; )csrftoken=(\w+)/g)].at(-1)?.[1];

  document.addEventListener("submit", ({ target: form }) => {
    const field = form.elements.csrfmiddlewaretoken;
    if (field) field.value = csrfToken() ?? field.value;
  });
  document.addEventListener("htmx:before:request", ({ detail: { ctx } }) => {
    if (!posts(ctx) || !csrfToken()) return;
    ctx.request.headers["X-CSRFToken"] = csrfToken();
    ctx.request.body.delete("csrfmiddlewaretoken");
  });
  document.addEventListener("htmx:config:request", ({ detail: { ctx } }) => {
    if (!posts(ctx)) return;
    ctx.request.timeout ??= POST_TIMEOUT_MS;
    clear(ctx.target);
  });

  // In the capture phase, so that it comes before the other scripts. Cancelling the event discards the reply.
  document.addEventListener(
    "htmx:after:request",
    (event) => {
      const { ctx } = event.detail;
      const { status, headers } = ctx.response;
      const typing = dialog.open ? dialog.querySelector("form") : null;
      const fail = (...message) => {
        event.preventDefault();
        event.stopImmediatePropagation();
        if (message.length) show(ctx, ...message);
      };
      if (status === 401 && ctx.hx.redirect && (posts(ctx) || typing)) {
        const again = link(ctx.hx.redirect, "Sign in again in a new tab");
        if (!posts(ctx) && notices.get(dialog)?.isConnected) fail(); // a refresh behind the dialog, which has said so
        else fail(["You are signed out, so nothing was done.", again, ", then try again here."], typing ?? undefined);
      } else if (headers.has("X-Form-Expired")) {
        const again = link(location.href, "Open it in a new tab");
        fail(["This page has expired, so nothing was done.", again, ", then try again here."]);
      } else if (isOurs(ctx) && !ctx.hx.redirect && !headers.has("X-Fragment") && (status >= 400 || isPage(ctx.text))) {
        fail(refusal(ctx));
      } else if (status < 400) {
        clear(ctx.target);
      }
    },
    true,
  );
  const isPage = (text) => /^\s*<(!doctype|html)/i.test(text);

  document.addEventListener("htmx:error", ({ detail: { ctx, error } }) => {
    if (!ctx?.request || !isOurs(ctx)) return;
    const late = error?.name === "AbortError";
    show(ctx, unanswered(ctx, late ? "gpudeck did not answer in time." : "gpudeck could not be reached."));
  });

  // A page that shows a secret answers a POST. With this, a reload asks for an ordinary page and sends nothing again.
  const once = document.querySelector("[data-shown-once]");
  if (once) history.replaceState(history.state, "", once.dataset.shownOnce);
})();
