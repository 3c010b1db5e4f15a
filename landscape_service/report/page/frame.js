// What every plot has around its data: a title, axis labels, a legend and buttons.

const PIXELS_PER_INCH = 100;
const PICTURE_SCALE = 3; // A saved picture has this many pixels for each on the screen.
const BUTTONS_HEIGHT = 26;
const LINE_HEIGHT = 19;
const LETTER_WIDTH = 7.5;

/** Text that plotly shows as it is. It reads a subset of HTML in every label. */
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

/** The same inside a 3D picture, which would show an entity as it is written. */
const plainInSolid = (text) => text.replaceAll("<", "\uff1c");

/** The lines of a text that is wrapped to a width in pixels, as plain text for plotly. */
function wrapped(text, pixels, escaped = plain) {
  const letters = Math.max(12, Math.floor(pixels / LETTER_WIDTH));
  const line = new RegExp(`\\S.{0,${letters - 1}}(?=\\s|$)|\\S{${letters}}`, "gu");
  return (text.match(line) ?? []).map(escaped);
}

const titled = (text, pixels) => ({
  title: { text: wrapped(text, pixels).join("<br>"), font: { size: 13 }, standoff: 8 },
  automargin: true,
});
const plotWidth = () =>
  options.size ? options.size[0] * PIXELS_PER_INCH : element("plot").clientWidth;
const plotHeight = () =>
  options.size ? options.size[1] * PIXELS_PER_INCH : element("plot").clientHeight;

/** The layout that all plots share. Heading and remarks are inside, so that a saved picture has them. */
function frame(heading, remarks) {
  const width = plotWidth();
  const small = (line) => `<span style="font-size:12px;color:#555">${line}</span>`;
  const lines = [
    ...wrapped(heading, width * 0.88),
    ...remarks.flatMap((remark) => wrapped(remark, width * 1.1).map(small)),
  ];
  return {
    width,
    height: plotHeight(),
    font: { family: "system-ui, sans-serif" },
    title: {
      text: lines.join("<br>"),
      font: { size: 15 },
      x: 0,
      xanchor: "left",
      y: 1 - (BUTTONS_HEIGHT + 12) / plotHeight(),
      pad: { l: 6 },
      yanchor: "auto",
    },
    margin: { t: BUTTONS_HEIGHT + LINE_HEIGHT * lines.length + 22, r: 10, b: 10, l: 10 },
    showlegend: true,
    legend: {
      orientation: "h",
      yref: "container",
      y: 0,
      yanchor: "bottom",
      x: 0,
      font: { size: 12 },
    },
    hovermode: "closest",
    hoverlabel: { namelength: -1, align: "left" },
  };
}

/** Plotly's settings. Its buttons are listed, since one of its own uploads the chart. */
function configuration(heading, isSolid) {
  const moves = isSolid
    ? ["zoom3d", "pan3d", "tableRotation"]
    : ["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "autoScale2d"];
  return {
    modeBarButtons: [["toImage"], moves],
    displayModeBar: true,
    displaylogo: false,
    showSendToCloud: false,
    showTips: false,
    scrollZoom: true,
    doubleClick: "autosize",
    toImageButtonOptions: {
      filename: heading.replace(/[^\p{L}\p{N}.=-]+/gu, "_").slice(0, 120),
      scale: PICTURE_SCALE,
    },
  };
}

/** A trace that draws nothing, and has only an entry in the legend. */
function legendEntry(name, style, type = "scatter") {
  return {
    type,
    name: plain(name),
    x: [null],
    y: [null],
    z: [null],
    mode: "markers",
    hoverinfo: "skip",
    showlegend: true,
    ...style,
  };
}
