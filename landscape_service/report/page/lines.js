// Lines over each other, each with its band.

const LINE_MARGIN = 0.04; // Of the range of values, beyond a limit that the user did not set.

/** A line's arrays. */
const arraysOf = cached(async (line) => {
  const [x, values, ...band] = await Promise.all(
    [line.x, line.values, ...(line.band ?? [])].map(unpacked),
  );
  return { x, values, band, statuses: await inflated(line.statuses) };
});

const withGaps = (values) => Array.from(values, (value) => (Number.isFinite(value) ? value : null));

/** The traces, layout and remarks of a scene of lines. */
async function drawLines(view, scene, { log, zoom, hidden }) {
  const arrays = await Promise.all(scene.lines.map(arraysOf));
  const visible = scene.lines.filter((line) => !hidden.has(line.name));
  const inView = arrays.flatMap(({ x, values, band }, number) => {
    const indices = hidden.has(scene.lines[number].name) ? [] : indicesIn(x, zoom?.x);
    return [values, ...band].map((array) => indices.map((index) => array[index]));
  });
  const scale = scaleFor(view, log, inView, scene.lines[0].values.digits, Boolean(zoom));
  const valueRange = zoom?.y ?? valueRangeOf(view, scale);
  const [low, high] = valueRange.map((height) => (log ? 10 ** height : height));
  const ticks = roundValues({ low, high, log });
  const categories = scene.ticks && {
    tickvals: scene.ticks.map((_, index) => index),
    ticktext: scene.ticks.map(plain),
  };
  const landmarks = landmarksOf(visible, extent(arrays[0].x));
  const layout = {
    xaxis: {
      ...titled(scene.labels[0], plotWidth() - 80),
      ...categories,
      range: zoom?.x,
      autorange: !zoom?.x,
      zeroline: false,
    },
    yaxis: {
      ...titled(scene.labels[1], plotHeight() - 200),
      type: log ? "log" : "linear",
      range: valueRange,
      tickvals: ticks,
      ticktext: ticks.map((tick) => shown(tick, 10)),
      zeroline: false,
    },
    shapes: [...view.guides.map(guideShape), ...landmarks.shapes],
    annotations: landmarks.annotations,
  };
  const traces = scene.lines.flatMap((line, number) =>
    lineTraces(line, arrays[number], hidden.has(line.name), scene),
  );
  traces.push(...notFiniteTraces(arrays, log ? 10 ** valueRange[1] : valueRange[1]));
  return {
    traces,
    layout,
    remarks: zoom?.y ? [] : cutOffRemarks(survey(inView, [low, high], log), low, high),
  };
}

/** The heights that the y axis spans: the scale's and the guides', with a margin. */
function valueRangeOf(view, scale) {
  const guides = view.guides
    .filter(({ value }) => value > 0 || !scale.log)
    .map(({ value }) => heightOf(value, scale.log));
  const [bottom, top] = [Math.min(scale.bottom, ...guides), Math.max(scale.top, ...guides)];
  const margin = LINE_MARGIN * (top - bottom);
  return [
    view.isFixed[0] ? scale.bottom : bottom - margin,
    view.isFixed[1] ? scale.top : top + margin,
  ];
}

function lineTraces(line, { x, values, band, statuses }, isHidden, { ticks, hasBars }) {
  const common = {
    x,
    mode: "lines",
    legendgroup: line.name,
    visible: isHidden ? "legendonly" : true,
    showlegend: false,
    hoverinfo: "skip",
  };
  const edges = band.map((edge, isUpper) => ({
    ...common,
    y: withGaps(edge),
    line: { width: 0 },
    fill: isUpper ? "tonexty" : "none",
    fillcolor: line.colour + "33",
  }));
  const mean = {
    ...common,
    y: withGaps(values),
    name: plain(line.name),
    meta: { line: line.name },
    showlegend: line.name !== "",
    mode: ticks ? "markers" : line.showsPoints ? "lines+markers" : "lines",
    line: { color: line.colour },
    text: Array.from(statuses, (status) =>
      line.count > 1 ? `the mean of ${line.count}` : STATUSES[status],
    ),
    hoverinfo: "all",
    hovertemplate:
      `x = %{x:.7~g}<br>value = %{y:.${line.values.digits}~g}<br>%{text}` +
      (line.name ? "" : "<extra></extra>"),
  };
  if (hasBars) {
    const [arrayminus, array] = band.map((edge) =>
      withGaps(edge.map((value, index) => Math.abs(value - values[index]))),
    );
    return [
      {
        ...mean,
        type: "bar",
        marker: { color: line.colour },
        textposition: "none",
        error_y: { array, arrayminus, symmetric: false, visible: band.length > 0, thickness: 1 },
      },
    ];
  }
  const measured = withGaps(
    values.map((value, index) => (statuses[index] === MEASURED ? value : NaN)),
  );
  const dots = options.showMeasured
    ? [{ ...common, y: measured, mode: "markers", marker: { color: "#111", size: 4 } }]
    : [];
  return [...edges, mean, ...dots];
}

/** A cross at the top edge wherever a value is NaN or infinite. */
function notFiniteTraces(arrays, top) {
  const x = arrays.flatMap((line) =>
    [...line.x].filter(
      (_, index) => !Number.isFinite(line.values[index]) && line.statuses[index] !== NOT_MEASURED,
    ),
  );
  const marker = { color: options.colours.notFinite, symbol: "x" };
  return x.length
    ? [
        {
          x,
          y: x.map(() => top),
          name: "NaN or infinite",
          mode: "markers",
          marker,
          cliponaxis: false,
          hoverinfo: "x+name",
        },
      ]
    : [];
}

function guideShape({ value, label }) {
  const line = { color: "grey", width: 1, dash: "dash" };
  return {
    type: "line",
    xref: "paper",
    x0: 0,
    x1: 1,
    y0: value,
    y1: value,
    line,
    label: { text: plain(label), textposition: "start", yanchor: "bottom" },
  };
}

/** An upright line at each landmark of these lines, with its name if they all have the same. */
function landmarksOf(lines, [left, right]) {
  const owners = [...new Map(lines.map((line) => [JSON.stringify(line.landmarks), line])).values()];
  const shapes = owners.flatMap(({ landmarks, colour }) => {
    const line = { color: owners.length > 1 ? colour : "grey", width: 1, dash: "dot" };
    return landmarks.map(({ x }) => ({
      type: "line",
      yref: "paper",
      x0: x,
      x1: x,
      y0: 0,
      y1: 1,
      line,
    }));
  });
  const named = owners.length === 1 ? owners[0].landmarks : [];
  const annotations = named.map(({ name, x }) => {
    const xanchor = x > (left + right) / 2 ? "right" : "left";
    return {
      text: plain(name),
      x,
      xanchor,
      yref: "paper",
      y: 1,
      yanchor: "bottom",
      showarrow: false,
      font: { size: 11 },
    };
  });
  return { shapes, annotations };
}
