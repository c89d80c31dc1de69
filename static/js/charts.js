// Shows a chart's values under the pointer. The charts themselves are drawn on the server.
(() => {
  const make = (tag, className, ...children) => {
    const element = Object.assign(document.createElement(tag), { className });
    element.append(...children);
    return element;
  };
  const readout = make("div", "readout");
  const crosshair = make("div", "crosshair");
  const hide = () => [readout, crosshair].forEach((element) => element.remove());

  function words(mean, peak, unit) {
    if (mean === null) return "no reading";
    return `${mean}${unit}` + (peak > mean ? ` (peak ${peak}${unit})` : "");
  }

  function show({ target, clientX }) {
    const plot = target.closest?.(".plot");
    if (!plot) return hide();
    const { start, step, steps, unit, lines } = JSON.parse(plot.dataset.hover);
    const box = plot.getBoundingClientRect();
    const last = lines[0][1].length - 1;
    const position = Math.min(last, Math.max(0, Math.round(((clientX - box.left) / box.width) * last)));
    const rows = lines.map(([label, means, peaks], number) =>
      make("p", "", make("i", `line-${number}`), label, make("b", "", words(means[position], peaks[position], unit))),
    );
    const where = steps ? `Step ${steps[position].toLocaleString("en")}` : times.date((start + position * step) * 1000);
    readout.replaceChildren(make("p", "muted", where), ...rows);
    document.body.append(crosshair, readout);
    const x = box.left + (position / Math.max(1, last)) * box.width;
    const fitsRight = x + readout.offsetWidth + 20 < innerWidth;
    Object.assign(crosshair.style, { left: `${x}px`, top: `${box.top}px`, height: `${box.height}px` });
    readout.style.left = `${Math.max(0, fitsRight ? x + 12 : x - readout.offsetWidth - 12)}px`;
    readout.style.top = `${Math.min(box.top, innerHeight - readout.offsetHeight - 8)}px`;
  }

  document.addEventListener("pointermove", show);
  document.addEventListener("pointerdown", show);
  document.addEventListener("scroll", hide);
})();
