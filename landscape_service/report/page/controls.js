// The reader's choices. Events change `state`, and `render` makes the controls and the plot show it.

const state = {
  view: views[0],
  kind: options.kind,
  log: null, // Until the reader chooses, each metric has its own scale.
  place: { ...views[0].scenes[0].place }, // The label that was last chosen for each slider.
  moved: null, // The slider that was moved last.
  zoom: null,
  camera: null,
  dragmodes: {}, // The tool that was last chosen, for flat pictures and for solid ones.
  point: null,
  hidden: new Set(), // The names of the lines and marks that were switched off in the legend.
};
let scene; // The one that is drawn.

const isOfLines = (view) => Boolean(view.scenes[0].lines);
const isSolid = () => state.kind === "surface" && !isOfLines(state.view);

/** The scene that has the slider that was moved where it is, and as many of the others as it can. */
function chosenScene() {
  const agrees = (candidate, name) => candidate.place[name] === state.place[name];
  const score = (candidate) =>
    Object.keys(candidate.place).filter((name) => agrees(candidate, name)).length +
    (state.moved && agrees(candidate, state.moved) ? 1000 : 0);
  return state.view.scenes.reduce((best, candidate) =>
    score(candidate) > score(best) ? candidate : best,
  );
}

/** The same for scenes that have the same axes, so that a zoom or a point of one applies to the other. */
async function axesKey(of) {
  const axes = of.lines
    ? [(await arraysOf(of.lines[0])).x]
    : [(await planeOf(of)).x, (await planeOf(of)).y];
  return JSON.stringify(axes.map(extent));
}

/** The choices as they apply to the scene. */
async function choices() {
  const { limits } = state.view;
  const log = !limits.linear || (Boolean(limits.log) && (state.log ?? state.view.log));
  const key = await axesKey(scene);
  const valuesKey = `${state.view.metric} ${log}`;
  const zoom = state.zoom?.key === key ? { ...state.zoom } : null;
  if (zoom && scene.lines && zoom.valuesKey !== valuesKey) zoom.y = undefined; // A line's y is its value.
  return {
    ...state,
    log,
    zoom,
    key,
    valuesKey,
    point: state.point?.key === key ? state.point : null,
  };
}

function showControls({ view, kind, log, zoom }) {
  element("metric").selectedIndex = views.indexOf(view);
  element("kind").value = kind;
  element("kind-choice").hidden = isOfLines(view);
  Object.assign(element("log"), {
    checked: log,
    disabled: !view.limits.log || !view.limits.linear,
  });
  element("whole").disabled = !zoom && !isSolid();
  for (const input of element("sliders").querySelectorAll("input")) {
    const label = scene.place[input.name];
    const { stops } = view.sliders.find(({ name }) => name === input.name);
    input.disabled = label === undefined;
    if (!input.disabled) input.value = stops.indexOf(label);
    input.nextElementSibling.textContent = label?.replace(`${input.name} = `, "") ?? "";
  }
}

function makeSliders() {
  const sliders = state.view.sliders.map(({ name, stops }) => {
    const input = made("input", { type: "range", name, max: stops.length - 1 });
    input.oninput = () =>
      update({ place: { ...state.place, [name]: stops[input.valueAsNumber] }, moved: name });
    const label = made("label", { textContent: name });
    label.append(input, made("output"));
    return label;
  });
  element("sliders").replaceChildren(...sliders);
}

async function render() {
  scene = chosenScene();
  Object.assign(state.place, scene.place);
  const chosen = await choices();
  const { view } = chosen;
  if (!isStale) showControls(chosen);
  const isOneOfMany = views.length > 1 && (view.scenes.length > 1 || scene.lines?.length > 1);
  const member = [scene.name, isOneOfMany ? view.metric : ""].filter(Boolean).join(", ");
  const heading = member ? `${title}: ${member}` : title;
  const drawing = await (scene.lines ? drawLines : drawPlane)(view, scene, chosen);
  const remarks = [...scene.remark.split("\n"), ...drawing.remarks].filter(Boolean);
  document.querySelector("h1").textContent = heading;
  element("remark").textContent = remarks.join(". ");
  showFacts(scene, state.hidden);
  const layout = { ...frame(heading, remarks), ...drawing.layout, dragmode: state.dragmodes.flat };
  if (layout.scene) layout.scene.dragmode = state.dragmodes.solid ?? "turntable";
  for (const trace of scene.lines ? [] : drawing.traces)
    trace.visible = state.hidden.has(trace.name) ? "legendonly" : true;
  await Plotly.react("plot", drawing.traces, layout, configuration(heading, Boolean(layout.scene)));
  await showPoint(view, scene, chosen);
}

let isStale = false;
let queue = Promise.resolve();

/** Change the state, and draw it once whatever is being drawn is done. */
function update(changes = {}) {
  // Plotly reports a turn of the wheel before the camera has moved, so the camera itself is asked.
  state.camera = element("plot")._fullLayout?.scene?._scene?.getCamera() ?? state.camera;
  Object.assign(state, changes);
  if (isStale) return;
  isStale = true;
  element("plot").ariaBusy = true;
  queue = queue
    .then(() => {
      isStale = false;
      return render();
    })
    .catch(reportError)
    .then(() => (element("plot").ariaBusy = isStale));
}

async function onRelayout(event) {
  if (event.dragmode) state.dragmodes.flat = event.dragmode;
  if (event["scene.dragmode"]) state.dragmodes.solid = event["scene.dragmode"];
  const keys = Object.keys(event).filter((key) => /^[xy]axis\.(auto)?range/.test(key));
  if (!keys.length) return;
  if (keys.some((key) => event[key] === true)) return update({ zoom: null });
  const { xaxis, yaxis } = element("plot").layout;
  const ranges = { x: [...xaxis.range], y: [...yaxis.range] };
  const { key, valuesKey, zoom } = await choices();
  const setsValues = keys.some((name) => name.startsWith("y")) || zoom?.y;
  update({
    zoom: { ...ranges, y: scene.lines && !setsValues ? undefined : ranges.y, key, valuesKey },
  });
}

function onRestyle() {
  const off = element("plot").data.filter(
    (trace) => trace.showlegend && trace.visible === "legendonly",
  );
  update({ hidden: new Set(off.map((trace) => trace.meta?.line ?? trace.name)) });
}

async function select({ x, y, data }) {
  state.point = { x, y, line: data.meta?.line, key: await axesKey(scene) };
  await showPoint(state.view, scene, await choices());
}

// In three dimensions plotly reports a click when the button goes down, even if a drag follows.
let press = null;
function onClick({ points: [point] }) {
  if (press) press.point = point;
  else select(point);
}
function onRelease({ clientX, clientY }) {
  if (press?.point && Math.hypot(clientX - press.clientX, clientY - press.clientY) < 4)
    select(press.point);
  press = null;
}

async function start() {
  const plotly = new TextDecoder().decode(await inflated(element("plotly").textContent));
  document.head.append(made("script", { textContent: plotly }));
  if (options.size)
    element("plot").style.cssText =
      `height: ${plotHeight()}px; min-height: 0; max-height: none; overflow-x: auto`;
  const plot = await Plotly.newPlot(
    "plot",
    [],
    { xaxis: { visible: false }, yaxis: { visible: false } },
    configuration(title, isSolid()),
  );
  plot.on("plotly_relayout", onRelayout);
  plot.on("plotly_restyle", onRestyle);
  plot.on("plotly_click", onClick);
}

const isMixed = new Set(views.map(isOfLines)).size > 1;
for (const view of views)
  element("metric").add(new Option(view.metric + (isMixed && isOfLines(view) ? " (lines)" : "")));
element("metric").onchange = ({ target }) => {
  update({ view: views[target.selectedIndex] });
  makeSliders();
};
element("kind").onchange = ({ target }) => update({ kind: target.value });
element("log").onchange = ({ target }) => update({ log: target.checked });
element("whole").onclick = () => update({ zoom: null, camera: null });
addEventListener("pointerdown", ({ clientX, clientY }) => (press = { clientX, clientY }), true);
addEventListener("pointerup", onRelease, true);
addEventListener("resize", () => update());
addEventListener("pageshow", ({ persisted }) => persisted && update()); // A browser may restore the controls by itself.
makeSliders();
queue = start();
update();
