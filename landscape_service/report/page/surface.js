// A plane, drawn as a surface in three dimensions.

const MOST_SURFACE_SIDE = 257;
const OPENING_CAMERA = { eye: { x: 0.75, y: -1.35, z: 0.95 }, center: { x: 0, y: 0, z: -0.15 } };

function drawSurface({ view, scene, plane, scale, kind, zoom, camera }) {
  const { min, max, ...colours } = coloursOf(view, scale);
  const part = partOf(plane, zoom, MOST_SURFACE_SIDE);
  const heights = plane.heights(scale.log);
  const span = scale.top - scale.bottom;
  // Values beyond the limits leave the box, since a plateau there would pass for data.
  const z = part.map((row, column) =>
    clamped(heights[row][column], scale.bottom - 9 * span, scale.top + 9 * span),
  );
  const noLines = { highlight: false };
  // Plotly transposes `text` in a surface's hovertemplate, so each point has its whole label.
  const text = part.map((row, column) => pointLabel(plane, row, column));
  const surface = {
    type: "surface",
    x: part.x,
    y: part.y,
    z,
    cmin: min,
    cmax: max,
    ...colours,
    text,
    hoverinfo: "text",
    contours: { x: noLines, y: noLines, z: noLines },
  };
  surface.colorbar.len = 0.7;
  if (options.hasOwnLevels) {
    surface.contours.z = {
      ...noLines,
      show: true,
      color: "white",
      start: scale.bottom,
      end: scale.top,
      size: span / options.levels,
    };
  }
  const heightAt = ([x, y]) => {
    const height = interpolated(part.y, y, (row) =>
      interpolated(part.x, x, (column) => z[row][column]),
    );
    return (
      clamped(Number.isNaN(height) ? scale.bottom : height, scale.bottom, scale.top) + 0.025 * span
    );
  };
  const flat = (height, color, opacity, cells) => ({
    type: "surface",
    x: part.x,
    y: part.y,
    z: part.map(() => height),
    colorscale: [
      [0, color],
      [1, color],
    ],
    showscale: false,
    opacity,
    hoverinfo: "skip",
    ...cells,
  });
  const guides = view.guides.map(({ value, label }) =>
    flat(heightOf(value, scale.log), "#888", 0.35, {
      name: plain(label || shown(value, 7)),
      showlegend: true,
    }),
  );
  const traces = [
    surface,
    ...guides,
    ...floorTraces(plane, part, scale.bottom),
    ...dotTraces(plane, zoom, "heatmap", heightAt),
    ...markTraces(scene.marks, plane, { heightAt, pinTop: scale.top + 0.04 * span }),
  ];
  const axis = (label, range) => ({
    title: { text: wrapped(label, 220, plainInSolid).join("<br>"), font: { size: 11 } },
    range,
    tickfont: { size: 10 },
    nticks: 6,
    showspikes: false,
  });
  const [width, depth] = [part.x, part.y].map((values) => values.at(-1) - values[0]);
  const shape = (scene.isometric && depth / width) || 1;
  const size = Math.min(1, (plotWidth() - 100) / plotHeight()) / Math.sqrt(Math.max(1, shape));
  const layout = {
    scene: {
      xaxis: axis(scene.labels[0], extent(part.x)),
      yaxis: axis(scene.labels[1], extent(part.y)),
      zaxis: {
        ...axis(view.quantity, [scale.bottom - 0.01 * span, scale.top + 0.06 * span]),
        ...ticksOf(scale),
      },
      aspectratio: { x: size, y: size * shape, z: size * 0.6 },
      camera: structuredClone(camera ?? OPENING_CAMERA),
    },
  };
  const whole = partOf(plane, zoom);
  const isThinned = part.x.length < whole.x.length || part.y.length < whole.y.length;
  const thinned = isThinned
    ? [`The surface is drawn from ${part.x.length} x ${part.y.length} of the points in view`]
    : [];
  return { traces, layout, remarks: [...scale.remarks, ...thinned] };
}

/** The points that have no number, on the floor of the box, below the holes that they leave. */
function floorTraces(plane, part, floor) {
  if (!plane.hasGaps) return [];
  const gaps = gapsOf(plane, part);
  const points = gaps.flatMap((row, j) =>
    row.flatMap((gap, i) => (gap === null ? [] : [[part.x[i], part.y[j], gap]])),
  );
  const color = points.map(([, , gap]) =>
    gap ? options.colours.unmeasured : options.colours.notFinite,
  );
  const dots = pointsTrace("gaps", points, () => floor, {
    marker: { color, size: 3 },
    hoverinfo: "skip",
    showlegend: false,
  });
  return [dots, ...gapEntries(gaps, "scatter3d")];
}
