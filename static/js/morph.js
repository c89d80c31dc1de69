// hx-swap="morph": changes the page in place, so that focus, ticks, selected text and scroll positions survive.
// Elements with an id are matched by it; the rest in order.
(() => {
  const idOf = (node) => node.getAttribute?.("id") || "";

  function morphChildren(current, wanted) {
    const wantedIds = new Set([...wanted.childNodes].map(idOf));
    const byId = new Map();
    for (const child of [...current.childNodes]) {
      if (!idOf(child)) continue;
      if (wantedIds.has(idOf(child))) byId.set(idOf(child), child);
      else child.remove();
    }
    let cursor = current.firstChild;
    for (const next of [...wanted.childNodes]) {
      const match = idOf(next) ? byId.get(idOf(next)) : cursor && !idOf(cursor) ? cursor : null;
      const reusable = match?.nodeName === next.nodeName;
      const node = reusable ? match : next;
      // Moving an element resets its scroll position, so what stands in its way goes instead.
      while (reusable && idOf(node) && cursor?.nextSibling && !idOf(cursor)) {
        cursor = cursor.nextSibling;
        cursor.previousSibling.remove();
      }
      if (node === cursor) cursor = cursor.nextSibling;
      else current.insertBefore(node, cursor);
      if (reusable) morph(match, next);
    }
    while (cursor) {
      const leftover = cursor;
      cursor = cursor.nextSibling;
      leftover.remove();
    }
  }

  function morph(current, wanted) {
    if (current.nodeType !== Node.ELEMENT_NODE) {
      if (current.nodeValue !== wanted.nodeValue) current.nodeValue = wanted.nodeValue;
      return;
    }
    if (current.hasAttribute("data-keep") && wanted.hasAttribute("data-keep")) return; // it loads its own content
    for (const { name, value } of wanted.attributes) {
      if (current.getAttribute(name) !== value) current.setAttribute(name, value);
    }
    for (const { name } of [...current.attributes]) {
      if (!wanted.hasAttribute(name)) current.removeAttribute(name);
    }
    morphChildren(current, wanted);
  }

  htmx.defineExtension("morph", {
    isInlineSwap: () => false,
    handleSwap(style, target, fragment) {
      if (style !== "morph") return false;
      const focused = document.activeElement;
      morphChildren(target, fragment);
      // Moving a row blurs what is in it.
      if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
      return [target];
    },
  });
})();
