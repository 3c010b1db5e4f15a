// A plane, drawn flat or as a surface.

const MOST_CONTOUR_SIDE = 161; // Points an axis, of those in view.
const MOST_SURFACE_SIDE = 257;
const MOST_DOTS_SIDE = 400;
const CUT_OFF_SHARE = 0.05; // Of the colour bar, for the values beyond a limit.
const CUT_OFF_COLOURS = { below: "#000000", above: "#f3ece2" };
const PATH_STEPS = 400; // A path is cut into about this many steps, so that it follows a surface.
const MARK_COLOUR = "#f03e3e";
const OPTIMUM_COLOUR = "#ff8c1a";
const OPENING_CAMERA = { eye: { x: 0.75, y: -1.35, z: 0.95 }, center: { x: 0, y: 0, z: -0.15 } };

/** A scene's arrays, as rows that are indexed [y][x]. */
const planeOf = cached(async (scene) => {
  const [x, y, values, statuses] = await Promise.all([...[...scene.axes, scene.values].map(unpacked), inflated(scene.statuses)]);
  const rows = (flat) => Array.from(y, (_, row) => flat.subarray(row * x.length, (row + 1) * x.length));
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
  const scale = scaleFor(view, log, partOf(plane, zoom).slices(plane.values), plane.digits, Boolean(zoom));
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
  const [start, end] = [share(Math.max(lowest, scale.bottom - margin / 4)), share(Math.min(highest, scale.top + margin / 4))];
  const colorscale = options.palette.map(([at, colour]) => [at === 1 ? end : start + at * (end - start), colour]);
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
  const colorbar = { title: { text, side: "right" }, thickness: 14, xpad: 4, ypad: 0, ticks: "outside", tickvals, ticktext };
  return { min, max, colorscale, colorbar };
}

function drawFlat({ view, scene, plane, scale, kind, zoom }) {
  const { min, max, ...colours } = coloursOf(view, scale);
  const heights = plane.heights(scale.log);
  const traces = [{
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
  }];
  const coarse = partOf(plane, zoom, MOST_CONTOUR_SIDE);
  const span = scale.top - scale.bottom;
  const z = coarse.map((row, column) => clamped(heights[row][column], scale.bottom - span, scale.top + span));
  const contours = (start, end, size, line) => ({ type: "contour", x: coarse.x, y: coarse.y, z, contours: { coloring: "none", start, end, size }, line, hoverinfo: "skip", showlegend: false });
  const hasContours = Math.min(coarse.x.length, coarse.y.length) > 1 && z.some((row) => row.some(Number.isFinite));
  if (hasContours && kind === "contour") {
    const step = scale.log ? span / options.levels : roundStep(span, options.levels * 1.4);
    traces.push(contours(Math.ceil(scale.bottom / step) * step, scale.top, step, { color: "rgba(255,255,255,0.55)", width: 0.7 }));
  }
  for (const { value, label } of hasContours ? view.guides : []) {
    const height = heightOf(value, scale.log);
    const guide = contours(height, height, span, { color: "#222", width: 2, dash: "dash" });
    traces.push({ ...guide, name: plain(label || shown(value, 7)), showlegend: true });
  }
  traces.push(...gapTraces(plane, zoom), ...dotTraces(plane, zoom, kind), ...markTraces(scene.marks, plane));
  const axis = (name, label, pixels) => ({
    ...titled(label, pixels),
    range: zoom?.[name] ?? (plane[name].length > 1 ? extent(plane[name]) : [plane[name][0] - 0.5, plane[name][0] + 0.5]),
    constrain: "domain",
    showgrid: false,
    zeroline: false,
    ticks: "outside",
  });
  const layout = {
    xaxis: axis("x", scene.labels[0], plotWidth() - 120),
    yaxis: { ...axis("y", scene.labels[1], plotHeight() - 200), scaleanchor: scene.isometric ? "x" : false },
    hoverdistance: 6,
  };
  return { traces, layout, remarks: scale.remarks };
}

/** The legend's entry for each kind of gap, by its number in `gapsOf`. */
function gapEntries(gaps, type) {
  const kinds = [["NaN or infinite", options.colours.notFinite], ["not measured", options.colours.unmeasured]];
  const present = kinds.filter((_, number) => gaps.some((row) => row.includes(number)));
  return present.map(([name, color]) => legendEntry(name, { marker: { color, symbol: "square", size: 12 } }, type));
}

/** For each point, 0 if its value is not finite, 1 if it has none, and otherwise null. */
function gapsOf(plane, part) {
  return part.map((row, column) => (Number.isFinite(plane.values[row][column]) ? null : Number(plane.statuses[row][column] === NOT_MEASURED)));
}

function gapTraces(plane, zoom) {
  if (!plane.hasGaps) return [];
  const part = partOf(plane, zoom);
  const z = gapsOf(plane, part);
  const colorscale = [[0, options.colours.notFinite], [1, options.colours.unmeasured]];
  const cells = { type: "heatmap", x: part.x, y: part.y, z, zmin: 0, zmax: 1, colorscale, showscale: false, hoverinfo: "skip" };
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
  return dots.size ? [pointsTrace("measured", [...dots.values()], heightAt, { marker, hoverinfo: "skip" })] : [];
}

/** A trace through points of the plane. With `heightAt` it is in three dimensions. */
function pointsTrace(name, points, heightAt, style) {
  const solid = heightAt ? { type: "scatter3d", z: points.map(heightAt) } : { type: "scatter" };
  return { ...solid, name: plain(name), x: points.map(([x]) => x), y: points.map(([, y]) => y), mode: "markers", showlegend: true, ...style };
}

/** A path with more points between its own. */
function subdivided(path) {
  const steps = Math.ceil(PATH_STEPS / path.length);
  const between = (from, to) => Array.from({ length: steps }, (_, step) => from.map((at, axis) => at + ((to[axis] - at) * step) / steps));
  return [...path.slice(1).flatMap((point, index) => between(path[index], point)), path.at(-1)];
}

/** The hover label of a mark. It has a value only if it lies on a point of the grid. */
function markLabel(plane, name, [x, y]) {
  const [row, column] = [nearest(plane.y, y), nearest(plane.x, x)];
  const isAt = (axis, index, at) => Math.abs(axis[index] - at) <= (1e-6 * (axis.at(-1) - axis[0])) / axis.length;
  const isOnGrid = isAt(plane.x, column, x) && isAt(plane.y, row, y);
  return `${plain(name)}<br>` + (isOnGrid ? pointLabel(plane, row, column) : `x = ${shownCoordinate(x)}<br>y = ${shownCoordinate(y)}`);
}

/**
 * Paths, checkpoints, the model's weights and minima. `solid` places them in three dimensions, where
 * a named point stands on a pin, so that no hill hides it.
 */
function markTraces(marks, plane, solid) {
  if (!marks) return [];
  const traces = Object.entries(marks.paths).map(([name, path]) => {
    const line = { color: MARK_COLOUR, width: solid ? 6 : 2.5, dash: name === "segment" ? "dash" : "solid" };
    const hover = solid ? { hoverinfo: "text", hovertext: plain(name) } : { hoverinfo: "skip" };
    return pointsTrace(name, solid ? subdivided(path) : path, solid?.heightAt, { mode: "lines", line, ...hover });
  });
  const add = (name, points, names, shownNames, marker) => {
    if (!points.length) return;
    const hovertext = points.map((point, index) => markLabel(plane, names?.[index] ?? name, point));
    const isPinned = (index) => !shownNames || shownNames[index] !== "";
    const text = shownNames?.map(solid ? plainInSolid : plain);
    const textfont = solid ? { color: "#222" } : { color: "white", shadow: "1px 1px 2px black, -1px -1px 2px black" };
    const style = { mode: text ? "markers+text" : "markers", text, textfont, textposition: "top center", cliponaxis: !isInside(plane, points), hovertext, hoverinfo: "text", marker, legendgroup: name };
    traces.push(pointsTrace(name, points, solid && ((point, index) => (isPinned(index) ? solid.pinTop : solid.heightAt(point))), style));
    if (!solid) return;
    const pins = points.filter((_, index) => isPinned(index)).flatMap((point) => [point, point, [null, null]]);
    const pinHeight = (point, index) => [solid.heightAt, () => solid.pinTop, () => null][index % 3](point);
    traces.push(pointsTrace(name, pins, pinHeight, { mode: "lines", line: { color: marker.color, width: 3 }, hoverinfo: "skip", showlegend: false, legendgroup: name }));
  };
  add("checkpoints", marks.points, marks.names, marks.shownNames, { color: MARK_COLOUR, size: solid ? 5 : 8 });
  add("model's weights", marks.centre, null, null, { color: MARK_COLOUR, size: solid ? 7 : 10, symbol: "cross" });
  add(marks.optimum, marks.minima, null, null, { color: OPTIMUM_COLOUR, size: solid ? 6 : 15, symbol: solid ? "diamond" : "circle-open", line: { width: solid ? 0 : 2 } });
  return traces;
}

function isInside(plane, points) {
  const covers = (axis, at) => axis[0] - 1e-9 <= at && at <= axis.at(-1) + 1e-9;
  return points.every(([x, y]) => covers(plane.x, x) && covers(plane.y, y));
}

function drawSurface({ view, scene, plane, scale, kind, zoom, camera }) {
  const { min, max, ...colours } = coloursOf(view, scale);
  const part = partOf(plane, zoom, MOST_SURFACE_SIDE);
  const heights = plane.heights(scale.log);
  const span = scale.top - scale.bottom;
  // Values beyond the limits leave the box, since a plateau there would pass for data.
  const z = part.map((row, column) => clamped(heights[row][column], scale.bottom - 9 * span, scale.top + 9 * span));
  const noLines = { highlight: false };
  // Plotly transposes `text` in a surface's hovertemplate, so each point has its whole label.
  const text = part.map((row, column) => pointLabel(plane, row, column));
  const surface = { type: "surface", x: part.x, y: part.y, z, cmin: min, cmax: max, ...colours, text, hoverinfo: "text", contours: { x: noLines, y: noLines, z: noLines } };
  surface.colorbar.len = 0.7;
  if (options.hasOwnLevels) {
    surface.contours.z = { ...noLines, show: true, color: "white", start: scale.bottom, end: scale.top, size: span / options.levels };
  }
  const heightAt = ([x, y]) => {
    const height = interpolated(part.y, y, (row) => interpolated(part.x, x, (column) => z[row][column]));
    return clamped(Number.isNaN(height) ? scale.bottom : height, scale.bottom, scale.top) + 0.025 * span;
  };
  const flat = (height, color, opacity, cells) => ({ type: "surface", x: part.x, y: part.y, z: part.map(() => height), colorscale: [[0, color], [1, color]], showscale: false, opacity, hoverinfo: "skip", ...cells });
  const guides = view.guides.map(({ value, label }) => flat(heightOf(value, scale.log), "#888", 0.35, { name: plain(label || shown(value, 7)), showlegend: true }));
  const traces = [
    surface,
    ...guides,
    ...floorTraces(plane, part, scale.bottom),
    ...dotTraces(plane, zoom, "heatmap", heightAt),
    ...markTraces(scene.marks, plane, { heightAt, pinTop: scale.top + 0.04 * span }),
  ];
  const axis = (label, range) => ({ title: { text: wrapped(label, 220, plainInSolid).join("<br>"), font: { size: 11 } }, range, tickfont: { size: 10 }, nticks: 6, showspikes: false });
  const [width, depth] = [part.x, part.y].map((values) => values.at(-1) - values[0]);
  const shape = (scene.isometric && depth / width) || 1;
  const size = Math.min(1, (plotWidth() - 100) / plotHeight()) / Math.sqrt(Math.max(1, shape));
  const layout = {
    scene: {
      xaxis: axis(scene.labels[0], extent(part.x)),
      yaxis: axis(scene.labels[1], extent(part.y)),
      zaxis: { ...axis(view.quantity, [scale.bottom - 0.01 * span, scale.top + 0.06 * span]), ...ticksOf(scale) },
      aspectratio: { x: size, y: size * shape, z: size * 0.6 },
      camera: structuredClone(camera ?? OPENING_CAMERA),
    },
  };
  const whole = partOf(plane, zoom);
  const isThinned = part.x.length < whole.x.length || part.y.length < whole.y.length;
  const thinned = isThinned ? [`The surface is drawn from ${part.x.length} x ${part.y.length} of the points in view`] : [];
  return { traces, layout, remarks: [...scale.remarks, ...thinned] };
}

/** The points that have no number, on the floor of the box, below the holes that they leave. */
function floorTraces(plane, part, floor) {
  if (!plane.hasGaps) return [];
  const gaps = gapsOf(plane, part);
  const points = gaps.flatMap((row, j) => row.flatMap((gap, i) => (gap === null ? [] : [[part.x[i], part.y[j], gap]])));
  const color = points.map(([, , gap]) => (gap ? options.colours.unmeasured : options.colours.notFinite));
  const dots = pointsTrace("gaps", points, () => floor, { marker: { color, size: 3 }, hoverinfo: "skip", showlegend: false });
  return [dots, ...gapEntries(gaps, "scatter3d")];
}
