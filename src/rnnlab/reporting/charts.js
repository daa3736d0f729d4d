"use strict";

const GREY = "#b6bfcc";
const KEY_COLOR = "#64748b";
const LINE_HEIGHT = 16;
const STATUS_SYMBOLS = { pruned: "x-thin-open", diverged: "triangle-up-open", failed: "square-open" };
const isNarrow = matchMedia("(max-width: 40rem)").matches;
const isTouchDevice = isNarrow || matchMedia("(pointer: coarse)").matches;

// Plotly reads a subset of HTML in its labels.
const escapeHtml = (text) =>
  String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
// A label is wrapped and never cut, since its end may be all that distinguishes it.
const wrapText = (text, width) =>
  (text.match(new RegExp(`.{1,${width}}(?: |$)|.{1,${width}}`, "gu")) ?? []).map(escapeHtml).join("<br>");
const countLines = (labels) => labels.reduce((sum, label) => sum + label.split("<br>").length, 0);
const buildAxis = (title, overrides = {}) => ({
  title: { text: wrapText(title, isNarrow ? 30 : 40), standoff: 8 }, automargin: true, zeroline: false,
  gridcolor: "#edf1f5", minorloglabels: "complete", fixedrange: isTouchDevice, ...overrides,
});
// A legend item that explains a mark. It is part of the chart, and so of its SVG file.
const buildKey = (name, style) => ({ name, x: [null], y: [null], showlegend: true, mode: "lines", ...style });

function addChart(container, title, ...classes) {
  const card = document.getElementById("chart").content.firstElementChild.cloneNode(true);
  card.classList.add(...classes);
  card.querySelector("h3").textContent = title;
  card.querySelector(".download").addEventListener("click", () => {
    const figure = card.buildExport?.() ?? card.figure;
    const size = { width: card.clientWidth, height: figure.layout.height };
    Plotly.downloadImage(figure, { format: "svg", filename: title.replace(/\W+/g, "-"), ...size });
  });
  container.append(card);
  return card;
}

function buildFigure(data, height, layout) {
  const defaults = {
    margin: { l: 50, r: 15, t: 10, b: 40 }, showlegend: true, dragmode: isTouchDevice ? false : "zoom",
    font: { family: "system-ui, sans-serif", color: "#334155" }, height,
  };
  return { data, layout: { ...defaults, ...layout } };
}

function measureLegend(traces) {
  const names = traces.filter((trace) => trace.showlegend).map((trace) => trace.name);
  return countLines(names) * LINE_HEIGHT + names.length * 3 + 10;
}

function buildFigureAboveLegend(traces, plotHeight, layout) {
  const [axisHeight, legendHeight] = [55, measureLegend(traces)];
  const legend = { x: 0, xanchor: "left", y: -axisHeight / plotHeight, yanchor: "top", tracegroupgap: 0 };
  return buildFigure(traces, 10 + plotHeight + axisHeight + legendHeight + 20, {
    ...layout, legend: { ...legend, maxheight: legendHeight + 50 },
    margin: { l: 50, r: 15, t: 10, b: axisHeight + legendHeight + 20 },
  });
}

function drawFigure(card, figure) {
  const chart = card.querySelector(".chart");
  card.figure = figure;
  chart.style.height = `${figure.layout.height}px`;
  Plotly.react(chart, figure.data, figure.layout, { responsive: true, displayModeBar: false });
}

function buildCurveTraces(entry, xAxis, withTraining) {
  const { valid, train, color, symbol, baseline, note } = entry;
  const name = wrapText(entry.label + (note && ` (${note})`), 38);
  const common = { name, legendgroup: entry.label, showlegend: false, hoverinfo: "x+y+text", text: name };
  if (baseline !== null) {  // on its own axis, so that it spans the plot
    return [{ ...common, role: "baseline", showlegend: true, xaxis: "x2", x: [0, 1], y: [baseline, baseline],
              mode: "lines", hoverinfo: "y+text", line: { color, width: 1.6, dash: "dash" } }];
  }
  const x = valid[xAxis];
  const traces = [];
  if (train.steps.length && (withTraining || !x.length)) {
    traces.push({ ...common, role: "train", showlegend: !x.length, x: train[xAxis], y: train.means,
                  mode: "lines", opacity: 0.65, line: { color, width: 1.4, dash: "dot" } });
  }
  if (valid.stds.some(Boolean)) {
    const getBound = (sign) => valid.means.map((mean, index) => mean + sign * valid.stds[index]);
    traces.push({ ...common, role: "band", x: [...x, ...x.toReversed()],
                  y: [...getBound(1), ...getBound(-1).reverse()],
                  mode: "lines", fill: "toself", fillcolor: `${color}33`, hoverinfo: "skip",
                  line: { color: `${color}55`, width: x.length > 1 ? 0 : 6 } });
  }
  if (x.length) {
    traces.push({ ...common, role: "valid", showlegend: true, x, y: valid.means, mode: "lines+markers",
                  line: { color, width: 2 }, marker: { size: 7, symbol } });
  }
  return traces.length ? traces : [buildKey(`${name}: no curve`, { line: { width: 0 } })];
}

function drawCurves(card, entries, xAxis, withTraining) {
  const traces = entries.flatMap((entry) => buildCurveTraces(entry, xAxis, withTraining));
  const keys = {
    valid: ["validation", { color: KEY_COLOR, width: 2 }],
    train: ["training", { color: KEY_COLOR, width: 1.4, dash: "dot" }],
    band: ["± s.d. over seeds", { color: `${KEY_COLOR}44`, width: 5 }],
    baseline: ["validation, without training steps", { color: KEY_COLOR, width: 1.6, dash: "dash" }],
  };
  for (const [role, [name, line]] of Object.entries(keys)) {
    if (traces.some((trace) => trace.role === role)) traces.push(buildKey(`<i>${name}</i>`, { line }));
  }
  const limits = entries.flatMap((entry) => entry.range ?? []);
  const range = [Math.min(...limits) / 1.05, Math.max(...limits) * 1.05].map(Math.log10);
  const layout = {
    xaxis: buildAxis(xAxis === "steps" ? "training step" : "seconds of training", { rangemode: "tozero" }),
    xaxis2: { overlaying: "x", range: [0, 1], visible: false, fixedrange: true },
    yaxis: buildAxis("perplexity", { type: "log", ...(limits.length ? { range } : {}) }),
  };
  const height = Math.max(460, measureLegend(traces) + 70);
  drawFigure(card, isNarrow
    ? buildFigureAboveLegend(traces, 260, layout)
    : buildFigure(traces, height, { ...layout, legend: { tracegroupgap: 0 } }));
}

// Each bar is [entry index, static value, adapted value].
function drawAdaptation(card, { stage, axis }, bars, entries) {
  card.hidden = !bars.length;
  if (card.hidden) return;
  const labels = bars.map(([index]) => wrapText(entries[index].label, isNarrow ? 18 : 26));
  const positions = bars.map((_, index) => index);
  const buildTrace = (name, column, color) => ({
    type: "bar", orientation: "h", name, y: positions, x: bars.map((bar) => bar[column]), marker: { color },
    texttemplate: axis.includes("bits") ? "%{x:.3f}" : "%{x:.2f}", textposition: "outside",
    cliponaxis: false, constraintext: "none", hoverinfo: "x+name",
  });
  const rowHeight = Math.max(40, ...labels.map((label) => (countLines([label]) + 0.5) * LINE_HEIGHT));
  const traces = [buildTrace("static", 1, GREY), buildTrace(stage, 2, "#334155")];
  drawFigure(card, buildFigure(traces, 100 + bars.length * rowHeight, {
    legend: { orientation: "h", y: 1, yanchor: "bottom" }, margin: { l: 50, r: 55, t: 30, b: 40 },
    xaxis: buildAxis(axis),
    yaxis: buildAxis("", { tickvals: positions, ticktext: labels, ticklabelstandoff: 6,
                           range: [bars.length - 0.5, -0.5] }),
  }));
}

// Each result is [entry index, setting value, validation metric or null, status].
function drawSetting(card, key, results, entries, objective) {
  const numbers = [...new Set(results.map(([, value]) => value).filter((value) => typeof value === "number"))];
  const [min, max] = [Math.min(...numbers), Math.max(...numbers)];
  const type = !numbers.length ? "category" : min > 0 && max > 20 * min ? "log" : "linear";
  // Selected runs are drawn last, on top of the others.
  const ordered = results.toSorted(([a], [b]) => entries[a].isPlotted - entries[b].isPlotted);
  // A null value and a missing metric each get a strip of their own, so that the axes stay numeric.
  const strips = Map.groupBy(ordered, ([, value, metric]) => `${value === null} ${metric === null}`);
  const traces = [...strips.values()].map((points) => ({
    mode: "markers", showlegend: false, hoverinfo: "x+y+text",
    xaxis: points[0][1] === null ? "x2" : "x", yaxis: points[0][2] === null ? "y2" : "y",
    x: points.map(([, value]) => (typeof value === "number" ? value : wrapText(value ?? "null", 16))),
    y: points.map(([, , metric]) => metric ?? "no value"),
    text: points.map(([index, , , status]) => `${escapeHtml(entries[index].label)} (${status})`),
    marker: { size: 9, color: points.map(([index]) => (entries[index].isPlotted ? entries[index].color : GREY)),
              symbol: points.map(([, , , status]) => STATUS_SYMBOLS[status] ?? "circle") },
  }));
  const usesAxis = (name) => traces.some((trace) => [trace.xaxis, trace.yaxis].includes(name));
  const layout = {
    xaxis: buildAxis(key, { type, ...(numbers.length && numbers.length <= 5 ? { tickvals: numbers } : {}),
                            domain: [usesAxis("x2") ? 0.2 : 0, 1] }),
    yaxis: buildAxis(objective, { domain: [0, usesAxis("y2") ? 0.84 : 1], anchor: usesAxis("x2") ? "x2" : "x" }),
    xaxis2: buildAxis("", { type: "category", domain: [0, 0.14], anchor: "y" }),
    yaxis2: buildAxis("", { type: "category", domain: [0.9, 1], anchor: usesAxis("x2") ? "x2" : "x" }),
  };
  const buildMarkerKey = (name, symbol, color) =>
    buildKey(name, { mode: "markers", marker: { size: 9, symbol, color } });
  for (const status of new Set(results.map(([, , , status]) => status))) {
    const hasValue = results.some(([, , metric, other]) => other === status && metric !== null);
    const name = status === "pruned" && hasValue ? "pruned, at its best point so far" : status;
    traces.push(buildMarkerKey(name, STATUS_SYMBOLS[status] ?? "circle", KEY_COLOR));
  }
  const plotted = results.map(([index]) => entries[index]).filter((entry) => entry.isPlotted);
  if (plotted.length < results.length) traces.push(buildMarkerKey("grey: not selected", "circle", GREY));
  drawFigure(card, buildFigureAboveLegend(traces, 210, layout));
  // On the page, the table is the key to the colors.
  const colorKeys = plotted.map((entry) => buildMarkerKey(wrapText(entry.label, 38), "circle", entry.color));
  card.buildExport = () => buildFigureAboveLegend([...traces, ...colorKeys], 210, layout);
}
