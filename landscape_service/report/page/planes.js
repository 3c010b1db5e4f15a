// A plane: its arrays, its colours, and its flat picture.

const MOST_CONTOUR_SIDE = 161; // Points an axis, of those in view.
const MOST_DOTS_SIDE = 400;
const CUT_OFF_SHARE = 0.05; // Of the colour bar, for the values beyond a limit.
const CUT_OFF_COLOURS = { below: "#000000", above: "#f3ece2" };

/** A scene's arrays, as rows that are indexed [y][x]. */
const planeOf = cached(async (scene) => {
  const [x, y, values, statuses] = await Promise.all([
    ...[...scene.axes, scene.values].map(unpacked),
    inflated(scene.statuses),
  ]);
  const rows = (flat) =>
    Array.from(y, (_, row) => flat.subarray(row * x.length, (row + 1) * x.length));
  return {
    x,
    y,
    values: rows(values),
    statuses: rows(statuses),
    words: rows(statuses).map((row) => Array.from(row, (status) => STATUSES[status])),
    heights: cached((log) => rows(values.map((value) => heightOf(value, log)))),
    digits: scene.values.digits,
    hasGaps: !values.every(Number.isFinite),
    isAllMeasured: statuses.every((status) => status === MEASURED),
  };
});

/** The part of a plane that is in view, at up to `most` points an axis. */
function partOf(plane, zoom, most) {
  const columns = indicesIn(plane.x, zoom?.x, most);
  const rows = indicesIn(plane.y, zoom?.y, most);
  return {
    x: columns.map((column) => plane.x[column]),
    y: rows.map((row) => plane.y[row]),
    map: (valueAt) => rows.map((row) => columns.map((column) => valueAt(row, column))),
    slices: (arrays) => rows.map((row) => arrays[row].subarray(columns[0], columns.at(-1) + 1)),
  };
}

/** The hover label of one point of the grid. */
function pointLabel(plane, row, column) {
  const where = `x = ${shownCoordinate(plane.x[column])}<br>y = ${shownCoordinate(plane.y[row])}`;
  return `${where}<br>value = ${shown(plane.values[row][column], plane.digits)}<br>${plane.words[row][column]}`;
}

/** The traces, layout and remarks of a plane. */
async function drawPlane(view, scene, { kind, log, zoom, camera }) {
  const plane = await planeOf(scene);
  const scale = scaleFor(
    view,
    log,
    partOf(plane, zoom).slices(plane.values),
    plane.digits,
    Boolean(zoom),
  );
  const hasArea = plane.x.length > 1 && plane.y.length > 1;
  const draw = kind === "surface" && hasArea ? drawSurface : drawFlat;
  return draw({ view, scene, plane, scale, kind, zoom, camera });
}

/** The colours of a scale, and its colour bar. Values that are cut off get a colour of their own. */
function coloursOf(view, scale) {
  const margin = CUT_OFF_SHARE * (scale.top - scale.bottom);
  const [lowest, highest] = scale.loose.map((limit) => heightOf(limit, scale.log));
  const min = scale.bottom - (scale.cutsBelow ? margin : 0);
  const max = scale.top + (scale.cutsAbove ? margin : 0);
  const share = (height) => clamped((height - min) / (max - min), 0, 1);
  const [start, end] = [
    share(Math.max(lowest, scale.bottom - margin / 4)),
    share(Math.min(highest, scale.top + margin / 4)),
  ];
  const colorscale = options.palette.map(([at, colour]) => [
    at === 1 ? end : start + at * (end - start),
    colour,
  ]);
  const { tickvals, ticktext } = ticksOf(scale);
  const addEnd = (height, text) => {
    const crowded = tickvals.findIndex((tick) => Math.abs(tick - height) < margin * 0.7);
    if (crowded >= 0) ticktext[crowded] = "";
    tickvals.push(height);
    ticktext.push(text);
  };
  if (scale.cutsBelow) {
    colorscale.unshift([0, CUT_OFF_COLOURS.below], [start, CUT_OFF_COLOURS.below]);
    addEnd(min + margin / 2, `&lt; ${shown(scale.low, 3)}`);
  }
  if (scale.cutsAbove) {
    colorscale.push([end, CUT_OFF_COLOURS.above], [1, CUT_OFF_COLOURS.above]);
    addEnd(max - margin / 2, `> ${shown(scale.high, 3)}`);
  }
  const text = plain(view.quantity) + (scale.log ? " (log scale)" : "");
  const colorbar = {
    title: { text, side: "right" },
    thickness: 14,
    xpad: 4,
    ypad: 0,
    ticks: "outside",
    tickvals,
    ticktext,
  };
  return { min, max, colorscale, colorbar, showscale: scale.hasValues };
}

function drawFlat({ view, scene, plane, scale, kind, zoom }) {
  const { min, max, ...colours } = coloursOf(view, scale);
  const heights = plane.heights(scale.log);
  const traces = [
    {
      type: "heatmap",
      x: plane.x,
      y: plane.y,
      z: heights,
      zmin: min,
      zmax: max,
      zsmooth: kind === "contour" ? "best" : false,
      ...colours,
      customdata: plane.values,
      text: plane.words,
      hovertemplate: `x = %{x:.7~g}<br>y = %{y:.7~g}<br>value = %{customdata:.${plane.digits}~g}<br>%{text}<extra></extra>`,
    },
  ];
  const coarse = partOf(plane, zoom, MOST_CONTOUR_SIDE);
  const span = scale.top - scale.bottom;
  const z = coarse.map((row, column) =>
    clamped(heights[row][column], scale.bottom - span, scale.top + span),
  );
  const contours = (start, end, size, line) => ({
    type: "contour",
    x: coarse.x,
    y: coarse.y,
    z,
    contours: { coloring: "none", start, end, size },
    line,
    hoverinfo: "skip",
    showlegend: false,
  });
  const hasContours =
    Math.min(coarse.x.length, coarse.y.length) > 1 && z.some((row) => row.some(Number.isFinite));
  if (hasContours && kind === "contour") {
    const step = scale.log ? span / options.levels : roundStep(span, options.levels * 1.4);
    traces.push(
      contours(Math.ceil(scale.bottom / step) * step, scale.top, step, {
        color: "rgba(255,255,255,0.55)",
        width: 0.7,
      }),
    );
  }
  for (const { value, label } of hasContours ? view.guides : []) {
    const height = heightOf(value, scale.log);
    const guide = contours(height, height, span, { color: "#222", width: 2, dash: "dash" });
    traces.push({ ...guide, name: plain(label || shown(value, 7)), showlegend: true });
  }
  traces.push(
    ...gapTraces(plane, zoom),
    ...dotTraces(plane, zoom, kind),
    ...markTraces(scene.marks, plane),
  );
  const axis = (name, label, pixels) => ({
    ...titled(label, pixels),
    range:
      zoom?.[name] ??
      (plane[name].length > 1 ? extent(plane[name]) : [plane[name][0] - 0.5, plane[name][0] + 0.5]),
    constrain: "domain",
    showgrid: false,
    zeroline: false,
    ticks: "outside",
  });
  const layout = {
    xaxis: axis("x", scene.labels[0], plotWidth() - 120),
    yaxis: {
      ...axis("y", scene.labels[1], plotHeight() - 200),
      scaleanchor: scene.isometric ? "x" : false,
    },
    hoverdistance: 6,
  };
  return { traces, layout, remarks: scale.remarks };
}

/** The legend's entry for each kind of gap, by its number in `gapsOf`. */
function gapEntries(gaps, type) {
  const kinds = [
    ["NaN or infinite", options.colours.notFinite],
    ["not measured", options.colours.unmeasured],
  ];
  const present = kinds.filter((_, number) => gaps.some((row) => row.includes(number)));
  return present.map(([name, color]) =>
    legendEntry(name, { marker: { color, symbol: "square", size: 12 } }, type),
  );
}

/** For each point, 0 if its value is not finite, 1 if it has none, and otherwise null. */
function gapsOf(plane, part) {
  return part.map((row, column) =>
    Number.isFinite(plane.values[row][column])
      ? null
      : Number(plane.statuses[row][column] === NOT_MEASURED),
  );
}

function gapTraces(plane, zoom) {
  if (!plane.hasGaps) return [];
  const part = partOf(plane, zoom);
  const z = gapsOf(plane, part);
  const colorscale = [
    [0, options.colours.notFinite],
    [1, options.colours.unmeasured],
  ];
  const cells = {
    type: "heatmap",
    x: part.x,
    y: part.y,
    z,
    zmin: 0,
    zmax: 1,
    colorscale,
    showscale: false,
    hoverinfo: "skip",
  };
  return [cells, ...gapEntries(z, "scatter")];
}

/** The measured points, if they were asked for, or if so few are in view that colours could pass for data. */
function dotTraces(plane, zoom, kind, heightAt) {
  const part = partOf(plane, zoom);
  const areFew = kind !== "heatmap" && Math.min(part.x.length, part.y.length) <= options.fewPoints;
  if (!areFew && !options.showMeasured) return [];
  const block = Math.ceil(Math.max(part.x.length, part.y.length) / MOST_DOTS_SIDE);
  const stride = plane.isAllMeasured ? block * 4 - 3 : block;
  const dots = new Map(); // One for each block of points that would overlap.
  part.map((row, column) => {
    if (plane.statuses[row][column] !== MEASURED) return;
    const key = Math.floor(row / stride) * plane.x.length + Math.floor(column / stride);
    if (!dots.has(key)) dots.set(key, [plane.x[column], plane.y[row]]);
  });
  const marker = { color: "#111", size: areFew && !heightAt ? 4 : 2 };
  return dots.size
    ? [pointsTrace("measured", [...dots.values()], heightAt, { marker, hoverinfo: "skip" })]
    : [];
}
