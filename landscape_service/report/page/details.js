// What stands beside the plot: the cuts through a point, the command that saves it, and the facts.

const made = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** List a plane's facts, or those of the lines that are visible. What the lines share stands once. */
function showFacts(scene, hidden) {
  const owners = scene.lines?.filter((line) => !hidden.has(line.name)) ?? [scene];
  const keys = new Set(owners.flatMap((owner) => Object.keys(owner.facts)));
  const rows = [...keys].flatMap((key) => {
    const isShared = owners.every((owner) => owner.facts[key] === owners[0].facts[key]);
    const having = owners.filter((owner) => key in owner.facts);
    const texts = isShared
      ? [owners[0].facts[key]]
      : having.map((owner) => `${owner.name}: ${owner.facts[key]}`);
    return [made("dt", { textContent: key }), made("dd", { innerText: texts.join("\n") })];
  });
  element("facts").replaceChildren(...rows);
}

/** Show the command that saves the weights at these coordinates, if there is one. */
function showCommand(command, coordinates) {
  element("command").hidden = !command;
  element("command").textContent =
    command?.join(coordinates.map((at) => shown(at, 11)).join(",")) ?? "";
}

/** Show what belongs to the point that was clicked, or else say that one can be. */
async function showPoint(view, scene, { point, log }) {
  const cuts = [element("cut-x"), element("cut-y")];
  for (const cut of cuts) cut.hidden = !point || Boolean(scene.lines);
  if (scene.lines) {
    const canSave = scene.lines.some((line) => line.command);
    element("hint").textContent =
      canSave && !point ? "Click a line for the command that saves that point." : "";
    return showCommand(point && scene.lines.find((line) => line.name === point.line)?.command, [
      point?.x,
    ]);
  }
  if (!point) {
    element("hint").textContent =
      "Drag or scroll to zoom. Click a point for the cuts through it, and the command that saves it.";
    return showCommand(null);
  }
  const plane = await planeOf(scene);
  const [row, column] = [nearest(plane.y, point.y), nearest(plane.x, point.x)];
  element("hint").textContent = pointLabel(plane, row, column).replaceAll("<br>", ", ");
  showCommand(scene.command, [plane.x[column], plane.y[row]]);
  await drawCut(cuts[0], "x", plane.x, plane.values[row], column, plane.digits, log);
  await drawCut(
    cuts[1],
    "y",
    plane.y,
    plane.values.map((values) => values[column]),
    row,
    plane.digits,
    log,
  );
}

/** Draw the values along one axis, with a dot at the point that has this index. */
function drawCut(holder, name, axis, values, index, digits, log) {
  const y = withGaps(values);
  const hovertemplate = `${name} = %{x:.7~g}<br>value = %{y:.${digits}~g}<extra></extra>`;
  const traces = [
    {
      x: axis,
      y,
      mode: axis.length <= options.fewPoints ? "lines+markers" : "lines",
      hovertemplate,
    },
    {
      x: [axis[index]],
      y: [y[index]],
      mode: "markers",
      marker: { color: MARK_COLOUR, size: 8 },
      hoverinfo: "skip",
    },
  ];
  const layout = {
    width: holder.clientWidth,
    height: holder.clientHeight,
    margin: { t: 5, r: 5, b: 35, l: 50 },
    showlegend: false,
    xaxis: { title: { text: `along ${name}`, standoff: 4 }, zeroline: false },
    yaxis: {
      type: log ? "log" : "linear",
      minorloglabels: "complete",
      zeroline: false,
      automargin: true,
    },
  };
  return Plotly.react(holder, traces, layout, { displayModeBar: false, showTips: false });
}
