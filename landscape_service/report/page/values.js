// The page's numbers: unpacking them, and choosing limits and ticks for those in view.

const element = (id) => document.getElementById(id);
const { title, options, views } = JSON.parse(element("content").textContent);

const STATUSES = ["measured", "estimated", "derived", "not measured"];
const MEASURED = 0;
const NOT_MEASURED = 3;
const MOST_OUTLIERS = 0.05; // Of the values in view. With more, a zoom widens the limits.

/** The bytes that `deflated` in packing.py compressed. */
async function inflated(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

/** The numbers that `packed` in packing.py compressed. */
async function unpacked({ text }) {
  const differences = await inflated(text);
  const bytes = new Uint8Array(differences.length);
  let read = 0;
  let current = 0;
  for (let place = 0; place < 8; place++) {
    for (let at = place; at < bytes.length; at += 8) {
      current = (current + differences[read++]) & 255;
      bytes[at] = current;
    }
  }
  return new Float64Array(bytes.buffer);
}

/** A function that computes its result only once for each argument. */
function cached(compute) {
  const results = new Map();
  return (key) => {
    if (!results.has(key)) results.set(key, compute(key));
    return results.get(key);
  };
}

const shown = (value, digits) => String(Number(value.toPrecision(digits)));
const shownCoordinate = (value) => shown(value, 7);
const clamped = (value, low, high) => Math.min(high, Math.max(low, value));
const extent = (axis) => [axis[0], axis.at(-1)];

/** The index of the axis's point that is nearest to `at`. */
function nearest(axis, at) {
  const after = axis.findIndex((value) => value >= at);
  if (after < 0) return axis.length - 1;
  return after > 0 && at - axis[after - 1] < axis[after] - at ? after - 1 : after;
}

/** The value at `at`, between those at the two points of the axis around it. */
function interpolated(axis, at, valueAt) {
  const index = nearest(axis, at);
  const other = clamped(index + Math.sign(at - axis[index]), 0, axis.length - 1);
  const share = other === index ? 0 : (at - axis[index]) / (axis[other] - axis[index]);
  return (1 - share) * valueAt(index) + share * valueAt(other);
}

/** The indices of an axis's points within a range: at least two, and at most about `most`. */
function indicesIn(axis, range, most = Infinity) {
  const [from, to] = (range ?? extent(axis)).map((at) => nearest(axis, at));
  const first = Math.max(0, Math.min(from, axis.length - 2));
  const last = Math.min(axis.length - 1, Math.max(to, first + 1));
  const stride = Math.max(1, Math.ceil((last - first) / (most - 1)));
  const indices = [];
  for (let index = first; index < last; index += stride) indices.push(index);
  return [...indices, last];
}

/** The extremes of the finite values in some arrays, and how many lie beyond two limits. */
function survey(arrays, [low, high], log) {
  const found = { least: Infinity, most: -Infinity, count: 0, below: 0, above: 0 };
  for (const array of arrays) {
    for (let i = 0; i < array.length; i++) {
      const value = array[i];
      if (!Number.isFinite(value)) continue;
      found.count++;
      if (value < low) found.below++;
      if (value > high) found.above++;
      if (value < found.least && (value > 0 || !log)) found.least = value;
      if (value > found.most) found.most = value;
    }
  }
  return found;
}

/**
 * The scale for the values in view: its limits, and whether it cuts values off at each end.
 * Unzoomed, the limits are the view's. A zoom fits them to the values, but still cuts off a few
 * outliers, and whatever lies beyond a limit that the user set.
 */
function scaleFor(view, log, arrays, digits, isZoomed) {
  let [low, high] = view.limits[log ? "log" : "linear"];
  const rounding = 10 ** (1 - digits);
  const loosely = () => [low - rounding * Math.abs(low), high + rounding * Math.abs(high)];
  let found = survey(arrays, loosely(), log);
  if (isZoomed && found.least < found.most) {
    const holds = (beyond, isFixed) =>
      beyond > 0 && beyond < found.count * (isFixed ? 1 : MOST_OUTLIERS);
    const bottom = holds(found.below, view.isFixed[0]) ? low : found.least;
    const top = holds(found.above, view.isFixed[1]) ? high : found.most;
    if (bottom < top) [low, high] = [bottom, top];
    found = survey(arrays, loosely(), log);
  }
  const [bottom, top] = [low, high].map((limit) => heightOf(limit, log));
  return {
    log,
    low,
    high,
    bottom,
    top,
    loose: loosely(),
    hasValues: found.count > 0,
    cutsBelow: found.below > 0,
    cutsAbove: found.above > 0,
    remarks: cutOffRemarks(found, low, high),
  };
}

/** Says which of the values that `survey` found lie beyond these limits. */
function cutOffRemarks(found, low, high) {
  const above = `Values above ${shown(high, 4)} are cut off; the largest is ${shown(found.most, 4)}`;
  return [found.above && above, found.below && `Values below ${shown(low, 4)} are cut off`].filter(
    Boolean,
  );
}

/** Where a value is drawn. On a log scale, one that is not positive lies below all others. */
function heightOf(value, log) {
  if (!Number.isFinite(value)) return NaN;
  if (!log) return value;
  return value > 0 ? Math.log10(value) : -400;
}

/** The round step that divides a span into at most about `count` parts. */
function roundStep(span, count) {
  const unit = 10 ** Math.floor(Math.log10(span / count));
  return unit * [1, 2, 5, 10].find((multiple) => multiple * unit * count >= span * 0.999);
}

/** Round values between a scale's limits. */
function roundValues({ low, high, log }) {
  const decades = log ? Math.log10(high) - Math.log10(low) : 0;
  const values = [];
  if (decades < 1) {
    const step = roundStep(high - low, 8);
    const first = Math.ceil(low / step);
    for (let n = 0; n < 12; n++) values.push((first + n) * step);
  } else {
    const multiples = decades < 3.5 ? [1, 2, 5] : [1];
    for (
      let power = Math.floor(Math.log10(low));
      power <= Math.log10(high);
      power += Math.ceil(decades / 8)
    ) {
      values.push(...multiples.map((multiple) => multiple * 10 ** power));
    }
  }
  return values.filter((value) => low <= value && value <= high);
}

/** Plotly's ticks at round values, for an axis that runs over heights. */
function ticksOf(scale) {
  const values = roundValues(scale);
  return {
    tickvals: values.map((value) => heightOf(value, scale.log)),
    ticktext: values.map((value) => shown(value, 13)),
  };
}
