/* What charts.js draws on a plot besides its series: stages, bounds, named points and streams. */
"use strict";

const Marks = (() => {
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const printing = () => document.documentElement.classList.contains("paper");
  const font = (ratio = uPlot.pxRatio) => `${(printing() ? 9 : 11) * ratio}px system-ui, sans-serif`;

  function label({ ctx }, text, x, y, align, tone) {
    ctx.setLineDash([]);
    Object.assign(ctx, { font: font(), textAlign: align, textBaseline: "bottom", fillStyle: colour(tone) });
    Object.assign(ctx, { strokeStyle: colour("card"), lineWidth: 3 * uPlot.pxRatio, lineJoin: "round" });
    ctx.strokeText(text, x, y);
    ctx.fillText(text, x, y);
  }

  function dashed({ ctx }, tone, from, to) {
    ctx.beginPath();
    ctx.setLineDash([4 * uPlot.pxRatio, 4 * uPlot.pxRatio]);
    Object.assign(ctx, { lineWidth: uPlot.pxRatio, strokeStyle: colour(tone) });
    ctx.moveTo(...from);
    ctx.lineTo(...to);
    ctx.stroke();
  }

  const clamped = (plot, x) => Math.min(Math.max(plot.valToPos(x, "x", true), plot.bbox.left), plot.bbox.left + plot.bbox.width);

  /* The time that is not measured, the outages, and where each stage begins. */
  function spans(plot, spec) {
    const { ctx, bbox: box } = plot;
    for (const span of spec.spans) {
      const [left, right] = [clamped(plot, span.start), clamped(plot, span.end ?? plot.scales.x.max)];
      if (!(right > left)) continue;
      if (span.shaded || span.outage) {
        ctx.fillStyle = span.outage ? `${colour("bad")}26` : "rgb(128 128 128 / .13)";
        ctx.fillRect(left, box.top, right - left, box.height);
      } else if (left > box.left) {
        dashed(plot, "grey", [left, box.top], [left, box.top + box.height]);
      }
      const bare = span.label.replace(/ \D+$/, "");
      const spellings = [span.label.replace(" requests/s", "/s"), bare, bare >= 10 ? Math.round(bare) : bare];
      const text = spellings.find((spelling) => ctx.measureText(spelling).width < right - left - 4);
      if (text) label(plot, text, (left + right) / 2, box.top - 3 * uPlot.pxRatio, "center", "soft");
    }
  }

  /* A row for each stream: a bar while it waits for its first token, then a tick for each token. */
  function streams(plot, spec) {
    const { ctx, bbox: box } = plot;
    const height = box.height / (spec.streams?.length || 1);
    spec.streams?.forEach((stream, row) => {
      const middle = box.top + (row + 0.5) * height;
      if (stream.wait_ms) {
        const [left, right] = stream.wait_ms.map((ms) => clamped(plot, ms));
        ctx.fillStyle = stream.cause ? colour("amber") : `${colour("grey")}66`;
        ctx.fillRect(left, middle - height / 4, right - left, height / 2);
      }
      ctx.fillStyle = colour("blue");
      for (const ms of stream.tokens_ms) {
        if (ms < plot.scales.x.min || ms > plot.scales.x.max) continue;
        ctx.fillRect(clamped(plot, ms), middle - height / 3, 1.5 * uPlot.pxRatio, height / 1.5);
      }
    });
  }

  /* The SLO's bounds, and single points with their names. A point that missed the SLO is a ring. */
  function boundsAndPoints(plot, spec) {
    const { ctx, bbox: box } = plot;
    const [right, bottom, gap] = [box.left + box.width, box.top + box.height, 4 * uPlot.pxRatio];
    const points = spec.points
      .map((point) => [point, plot.valToPos(point.x, "x", true), plot.valToPos(point.y, "y", true)])
      .filter(([point, x]) => x >= box.left && x <= right && plot.series[point.series].show);
    const taken = points.map(([, x, y]) => [x - gap / 2, x + gap / 2, y + 1.5 * gap]);
    /* A name goes to the first of its places where it covers nothing, or is left out. */
    const name = (text, tone, ...places) => {
      const width = ctx.measureText(text).width;
      for (const [x, y, align] of places) {
        const start = Math.max(box.left + gap, Math.min(x - width * align, right - width));
        const covers = ([a, b, c]) => start < b + gap / 2 && a < start + width + gap / 2 && Math.abs(c - y) < 2.6 * gap;
        if (y > bottom || taken.some(covers)) continue;
        taken.push([start, start + width, y]);
        return label(plot, text, start, y, "left", tone);
      }
    };
    for (const bound of spec.bounds) {
      const at = plot.valToPos(bound.value, bound.axis, true);
      if (bound.axis === "y" && at >= box.top - 1 && at <= bottom) {
        dashed(plot, bound.colour, [box.left, at], [right, at]);
        const heights = at - box.top < 4 * gap ? [at + 4 * gap] : [at - gap / 2, at + 4 * gap];
        name(bound.label, bound.colour, ...heights.flatMap((y) => [[box.left, y, 0], [right, y, 1]]));
      } else if (bound.axis === "x" && at >= box.left && at <= right) {
        dashed(plot, bound.colour, [at, box.top], [at, bottom]);
        name(bound.label, bound.colour, [at, box.top - gap / 2, 0.5]);
      }
    }
    ctx.setLineDash([]);
    for (const [point, x] of points.filter(([point]) => point.interval)) {
      const [low, high] = point.interval.map((end) => Math.max(plot.valToPos(end, "y", true), box.top));
      ctx.fillStyle = `${colour(point.colour)}66`;
      ctx.fillRect(x - 0.4 * gap, high, 0.8 * gap, low - high);
    }
    // Past the server's limit, loads fall on one spot. Rings come first and are larger, so that they hide no dot.
    for (const [point, x, y] of [...points].sort(([a], [b]) => b.ring - a.ring)) {
      ctx.beginPath();
      ctx.arc(x, y, (point.ring ? 1.5 : 0.7) * gap, 0, 2 * Math.PI);
      Object.assign(ctx, { lineWidth: 0.4 * gap, strokeStyle: colour(point.colour), fillStyle: colour(point.ring ? "card" : point.colour) });
      ctx.fill();
      ctx.stroke();
    }
    for (const [point, x, y] of points.filter(([point]) => point.label)) {
      const [above, below] = [y - 1.4 * gap, y + 4.6 * gap];
      const [free, other] = spec.names_right ? [[x + gap, 0], [x - gap, 1]] : [[x - gap, 1], [x + gap, 0]];
      name(point.label, point.colour, [free[0], above, free[1]], [x, above - gap / 2, 0.5], [other[0], below, other[1]]);
    }
  }

  const layer = (...parts) => (plot, spec) => {
    plot.ctx.save();
    plot.ctx.font = font();
    for (const part of parts) part(plot, spec);
    plot.ctx.restore();
  };
  return { colour, font, printing, under: layer(spans), over: layer(streams, boundsAndPoints) };
})();
