/* Draws the chart descriptions of chart.py with uPlot. Text reaches the page only as text nodes. */
"use strict";

const Charts = (() => {
  const HEIGHT = 190;
  const { colour, printing } = Marks;
  const TIME_STEPS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400, 604800];
  const shown = new Map(); // by figure element: its plot, its description, and the range zoomed into

  function element(tag, className, text) {
    return Object.assign(document.createElement(tag), { className, textContent: text ?? "" });
  }

  const precise = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 4 });
  const compact = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 4, notation: "compact" });

  function clock(seconds, longest) {
    const two = (part) => String(Math.floor(part)).padStart(2, "0");
    if (longest <= 180) return `${precise.format(seconds)} s`;
    if (longest < 3600) return `${Math.floor(seconds / 60)}:${two(seconds % 60)}`;
    return `${Math.floor(seconds / 3600)}:${two((seconds / 60) % 60)}:${two(seconds % 60)}`;
  }

  const tick = (value) => (value == null ? "" : (value >= 10000 ? compact : precise).format(value));

  /* Round numbers on a log scale, the fewer a decade the more decades there are. */
  const LOG_AXIS = {
    filter: (_, values) => values,
    splits(plot, index, least, most) {
      const decades = Math.log10(most / least);
      const steps = decades > 3 ? [1] : decades > 1.2 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
      const first = Math.floor(Math.log10(least));
      const powers = Array.from({ length: Math.ceil(decades) + 1 }, (_, i) => 10 ** (first + i));
      return powers.flatMap((power) => steps.map((step) => step * power)).filter((at) => at >= least && at <= most);
    },
  };

  /* From zero to above the data; the SLO is kept in view unless it would flatten the data. */
  function yRange(spec, least, most) {
    const near = spec.bounds.filter((bound) => bound.axis === "y" && bound.value <= 10 * most);
    const top = Math.max(most ?? 0, ...near.map((bound) => bound.value), ...spec.points.map((point) => Math.min(point.interval?.[1] ?? 0, 2 * most)));
    if (spec.y_log) return [Math.min(least, ...near.map((bound) => bound.value)) / 1.4, top * 1.6];
    return [0, spec.y_max ?? (top > 0 ? top * 1.12 : 1)];
  }

  function line(series, spec) {
    const stroke = () => colour(series.colour);
    const unit = spec.unit === "%" ? "%" : "";
    const options = {
      label: series.label,
      stroke,
      width: 1.6,
      value: (_, value) => (value == null ? "" : precise.format(value) + unit),
      points: { show: false, size: 4, width: 0, fill: stroke },
    };
    if (series.style === "dots") {
      return { ...options, paths: () => null, points: { show: true, size: 4, width: 0, fill: () => stroke() + "77" } };
    }
    if (series.style === "bars") {
      return { ...options, width: 1, fill: () => stroke() + "55", paths: uPlot.paths.stepped({ align: 1 }) };
    }
    if (series.path) {
      const paths = (plot, index) => {
        const path = new Path2D();
        for (const i of series.path) {
          path.lineTo(plot.valToPos(spec.x[i], "x", true), plot.valToPos(plot.data[index][i], "y", true));
        }
        return { stroke: path };
      };
      const band = series.style === "band" ? { width: 14, cap: "round", stroke: () => stroke() + "33", value: () => "" } : {};
      return { ...options, width: 2, paths, ...band };
    }
    if (series.style === "marked") return { ...options, width: 2, spanGaps: true, points: { ...options.points, show: true, size: 7 } };
    if (series.style === "area") options.fill = () => stroke() + "22";
    // A value with no neighbour makes no line, so it gets a dot.
    options.points.filter = (plot, index) => {
      const ys = plot.data[index];
      const known = ys.flatMap((y, i) => (y === undefined ? [] : [i]));
      const lone = known.filter((i, at) => ys[i] != null && ys[known[at - 1]] == null && ys[known[at + 1]] == null);
      return lone.length ? lone : null;
    };
    return options;
  }

  function options(state, width) {
    const { spec } = state;
    const time = spec.x_kind === "time";
    const when = (seconds) => clock(seconds, state.spec.x_range[1]);
    const axis = {
      font: Marks.font(1),
      stroke: () => colour("soft"),
      grid: { stroke: () => colour("grid"), width: 1 },
      ticks: { show: false },
      values: (_, values) => values.map(tick),
    };
    const x = { ...axis, size: 24, space: 64 };
    if (time) Object.assign(x, { incrs: TIME_STEPS, values: (_, values) => values.map(when) });
    else Object.assign(x, { label: spec.x_label, labelFont: axis.font, labelSize: 16 });
    if (spec.x_kind === "log") Object.assign(x, LOG_AXIS);
    const place = (value) => (spec.x_names ? (state.spec.x_names[value] ?? "") : `at ${precise.format(value)}`);
    if (spec.x_names) {
      const space = 24 + 7 * spec.x_names[0].length;
      Object.assign(x, { space, incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500], values: (_, values) => values.map(place) });
    }
    return {
      width,
      height: (spec.height ?? (time ? HEIGHT : HEIGHT + 40)) * (printing() ? 0.8 : 1),
      padding: [20, 18, 0, spec.streams ? 18 : 0],
      scales: {
        x: { time: false, distr: spec.x_kind === "log" ? 3 : 1, range: () => state.zoomed ?? state.spec.x_range },
        y: { distr: spec.y_log ? 3 : 1, range: (_, least, most) => yRange(state.spec, least, most) },
      },
      axes: [x, { ...axis, show: !spec.streams, size: 48, space: 30, ...(spec.y_log ? LOG_AXIS : {}) }],
      series: [
        { label: " ", value: (_, value) => (value == null ? "" : time ? when(value) : place(value)) },
        ...spec.series.map((series) => line(series, spec)),
      ],
      legend: { markers: { width: 0, fill: (_, index) => colour(spec.series[index - 1]?.colour) } },
      cursor: {
        y: false,
        sync: time ? { key: "time" } : undefined,
        drag: { setScale: false },
        bind: { dblclick: () => () => zoom(state, null) },
      },
      hooks: {
        drawAxes: [(plot) => Marks.under(plot, state.spec)],
        draw: [(plot) => Marks.over(plot, state.spec)],
        setSelect: [
          (plot) => {
            const { left, width } = plot.select;
            if (width > 4) zoom(state, [plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
            plot.setSelect({ width: 0, height: 0 }, false);
          },
        ],
      },
    };
  }

  /* Timelines zoom together. */
  function zoom(source, range) {
    for (const state of shown.values()) {
      if (state !== source && (state.spec.x_kind !== "time" || source.spec.x_kind !== "time")) continue;
      state.zoomed = range;
      const [min, max] = range ?? state.spec.x_range;
      state.plot.setScale("x", { min, max });
    }
  }

  /* uPlot breaks a line at null, and draws it across undefined. */
  const bridged = (values, idle = []) => values.map((value, i) => value ?? (idle.includes(i) ? undefined : null));
  const columns = (spec) => [spec.x, ...spec.series.map((series) => bridged(series.values, spec.idle))];
  const outline = (spec) => JSON.stringify([spec.title, spec.series.map((series) => series.label + series.colour)]);

  function build(figure, state) {
    state.plot?.destroy();
    const caption = element("figcaption", "", state.spec.title);
    caption.append(element("span", "", state.spec.unit));
    figure.replaceChildren(caption);
    state.plot = new uPlot(options(state, caption.clientWidth), columns(state.spec), figure);
  }

  const resizing = new ResizeObserver((entries) => {
    for (const { target, contentRect } of entries) {
      const plot = shown.get(target)?.plot;
      const width = Math.floor(contentRect.width);
      if (plot && !printing() && width !== plot.width) requestAnimationFrame(() => plot.setSize({ width, height: plot.height }));
    }
  });

  function rebuild() {
    for (const [figure, state] of shown) build(figure, state);
  }

  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", rebuild);
  /* A canvas cannot reflow, so the page takes the paper's width and colours first, and is drawn again. */
  for (const type of ["beforeprint", "afterprint"]) {
    addEventListener(type, () => {
      const paper = document.documentElement.classList.toggle("paper", type === "beforeprint");
      for (const details of document.querySelectorAll("details")) details.open = paper;
      for (const table of document.querySelectorAll(".table")) {
        table.style.removeProperty("--fit");
        table.style.setProperty("--fit", table.clientWidth / table.scrollWidth);
      }
      rebuild();
    });
  }

  /* Make `parent` show these charts, reusing the plots that are there. */
  function draw(parent, specs) {
    for (const figure of [...parent.children].slice(specs.length)) {
      shown.get(figure).plot.destroy();
      shown.delete(figure);
      resizing.unobserve(figure);
      figure.remove();
    }
    // All the figures come first, as the width of each depends on their number.
    while (parent.children.length < specs.length) parent.append(element("figure", "chart"));
    specs.forEach((spec, index) => {
      const figure = parent.children[index];
      const state = shown.get(figure) ?? {};
      const same = state.spec && outline(state.spec) === outline(spec);
      state.spec = spec;
      shown.set(figure, state);
      if (same) {
        state.plot.setData(columns(spec));
      } else {
        build(figure, state);
        resizing.observe(figure);
      }
    });
  }

  for (const data of document.querySelectorAll(".charts + script")) {
    draw(data.previousElementSibling, JSON.parse(data.textContent));
  }
  return { draw };
})();
