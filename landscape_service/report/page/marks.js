// Paths, checkpoints and minima on a plane, flat or solid.

const PATH_STEPS = 400; // A path is cut into about this many steps, so that it follows a surface.
const MARK_COLOUR = "#f03e3e";
const OPTIMUM_COLOUR = "#ff8c1a";

/** A trace through points of the plane. With `heightAt` it is in three dimensions. */
function pointsTrace(name, points, heightAt, style) {
  const solid = heightAt ? { type: "scatter3d", z: points.map(heightAt) } : { type: "scatter" };
  return {
    ...solid,
    name: plain(name),
    x: points.map(([x]) => x),
    y: points.map(([, y]) => y),
    mode: "markers",
    showlegend: true,
    ...style,
  };
}

/** A path with more points between its own. */
function subdivided(path) {
  const steps = Math.ceil(PATH_STEPS / path.length);
  const between = (from, to) =>
    Array.from({ length: steps }, (_, step) =>
      from.map((at, axis) => at + ((to[axis] - at) * step) / steps),
    );
  return [...path.slice(1).flatMap((point, index) => between(path[index], point)), path.at(-1)];
}

/** The hover label of a mark. It has a value only if it lies on a point of the grid. */
function markLabel(plane, name, [x, y]) {
  const [row, column] = [nearest(plane.y, y), nearest(plane.x, x)];
  const isAt = (axis, index, at) =>
    Math.abs(axis[index] - at) <= (1e-6 * (axis.at(-1) - axis[0])) / axis.length;
  const isOnGrid = isAt(plane.x, column, x) && isAt(plane.y, row, y);
  return (
    `${plain(name)}<br>` +
    (isOnGrid
      ? pointLabel(plane, row, column)
      : `x = ${shownCoordinate(x)}<br>y = ${shownCoordinate(y)}`)
  );
}

/**
 * Paths, checkpoints, the model's weights and minima. `solid` places them in three dimensions, where
 * a named point stands on a pin, so that no hill hides it.
 */
function markTraces(marks, plane, solid) {
  if (!marks) return [];
  const traces = Object.entries(marks.paths).map(([name, path]) => {
    const line = {
      color: MARK_COLOUR,
      width: solid ? 6 : 2.5,
      dash: name === "segment" ? "dash" : "solid",
    };
    const hover = solid ? { hoverinfo: "text", hovertext: plain(name) } : { hoverinfo: "skip" };
    return pointsTrace(name, solid ? subdivided(path) : path, solid?.heightAt, {
      mode: "lines",
      line,
      ...hover,
    });
  });
  const add = (name, points, names, shownNames, marker) => {
    if (!points.length) return;
    const hovertext = points.map((point, index) => markLabel(plane, names?.[index] ?? name, point));
    const isPinned = (index) => !shownNames || shownNames[index] !== "";
    const text = shownNames?.map(solid ? plainInSolid : plain);
    const textfont = solid
      ? { color: "#222" }
      : { color: "white", shadow: "1px 1px 2px black, -1px -1px 2px black" };
    const style = {
      mode: text ? "markers+text" : "markers",
      text,
      textfont,
      textposition: "top center",
      cliponaxis: !isInside(plane, points),
      hovertext,
      hoverinfo: "text",
      marker,
      legendgroup: name,
    };
    traces.push(
      pointsTrace(
        name,
        points,
        solid && ((point, index) => (isPinned(index) ? solid.pinTop : solid.heightAt(point))),
        style,
      ),
    );
    if (!solid) return;
    const pins = points
      .filter((_, index) => isPinned(index))
      .flatMap((point) => [point, point, [null, null]]);
    const pinHeight = (point, index) =>
      [solid.heightAt, () => solid.pinTop, () => null][index % 3](point);
    traces.push(
      pointsTrace(name, pins, pinHeight, {
        mode: "lines",
        line: { color: marker.color, width: 3 },
        hoverinfo: "skip",
        showlegend: false,
        legendgroup: name,
      }),
    );
  };
  add("checkpoints", marks.points, marks.names, marks.shownNames, {
    color: MARK_COLOUR,
    size: solid ? 5 : 8,
  });
  add("model's weights", marks.centre, null, null, {
    color: MARK_COLOUR,
    size: solid ? 7 : 10,
    symbol: "cross",
  });
  add(marks.optimum, marks.minima, null, null, {
    color: OPTIMUM_COLOUR,
    size: solid ? 6 : 15,
    symbol: solid ? "diamond" : "circle-open",
    line: { width: solid ? 0 : 2 },
  });
  return traces;
}

function isInside(plane, points) {
  const covers = (axis, at) => axis[0] - 1e-9 <= at && at <= axis.at(-1) + 1e-9;
  return points.every(([x, y]) => covers(plane.x, x) && covers(plane.y, y));
}
