"use strict";

const DEFAULT_PLOTTED_COUNT = 8;
const PRINT_WIDTH = 950;  // of a landscape page, in pixels

// Return the indices of the runs that meet `condition`, from the index that `--where` uses too.
function selectRuns({ rows, keysByName, indices }, condition) {
  const [, name, negation, text] = condition.match(/^(.*?)\s*(!?)=(.*)$/s) ?? [];
  if (text === undefined) throw new RangeError(`Expected KEY=VALUE or KEY!=VALUE, got ${condition}.`);
  if (!Object.hasOwn(keysByName, name)) throw new RangeError(`${name} is not a setting of these runs.`);
  const keys = keysByName[name];
  if (keys.length > 1) throw new RangeError(`${name} is ambiguous; use ${keys.join(" or ")}.`);
  const values = [text, ...text.split(",")].map((value) => value.trim().toLowerCase().replaceAll(", ", ","));
  const isRequested = (stored) => values.some((value) => value === stored || (value && +value === +stored));
  const matches = Object.entries(indices[keys[0]]).flatMap(([stored, runs]) => (isRequested(stored) ? runs : []));
  return new Set([...rows.keys()].filter((run) => matches.includes(run) !== Boolean(negation)));
}

// Return the rows that meet the conditions in `query`, and a message if those are not plain to see.
function filterRows(filter, query) {
  let runs = [...filter.rows.keys()];
  try {
    for (const condition of query.trim().split(/\s+(?=[\w.]+\s*!?=)/).filter(Boolean)) {
      const matches = selectRuns(filter, condition);
      runs = runs.filter((run) => matches.has(run));
      if (!runs.length) return [new Set(), `No run is left with ${condition}.`];
    }
  } catch (error) {
    if (!(error instanceof RangeError)) throw error;
    return [new Set(filter.rows), `${error.message} The table is not filtered.`];
  }
  const rows = new Set(runs.map((run) => filter.rows[run]));
  const isPartial = filter.rows.filter((row) => rows.has(row)).length > runs.length;
  return [rows, isPartial ? "A row keeps all of its seeds; rnnlab report --where drops the others." : ""];
}

function makeSortable(table, entries) {
  const compareValues = (a, b) => a - b || String(a).localeCompare(b, "en", { numeric: true });
  for (const header of table.querySelectorAll("th")) {
    header.addEventListener("click", () => {
      const sign = header.ariaSort === "ascending" ? -1 : 1;
      for (const other of header.parentElement.children) other.ariaSort = null;
      header.ariaSort = sign > 0 ? "ascending" : "descending";
      const getKey = (entry) => [[0, entry.label], ...entry.sortKeys][header.cellIndex] ?? [Infinity];
      const sorted = entries.toSorted((a, b) =>
        getKey(a)[0] - getKey(b)[0] || sign * compareValues(getKey(a)[1], getKey(b)[1]));
      table.tBodies[0].append(...sorted.map((entry) => entry.row));
    });
  }
}

function trackTableSize(table) {
  const [first] = table.rows[0].cells;
  new ResizeObserver(() => {
    if (matchMedia("print").matches) return;
    table.style.setProperty("--column-2-left", `${first.getBoundingClientRect().width}px`);
    table.style.setProperty("--print-zoom", Math.min(1, PRINT_WIDTH / table.offsetWidth));
  }).observe(table);
}

function downloadTable({ head, rows, tail }, entries, extension) {
  const shown = rows.filter((line, index) => line !== null && !entries[index].row.hidden);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([[...head, ...shown, ...tail, ""].join("\n")]));
  link.download = `leaderboard.${extension}`;
  link.click();
}

function initializeSection(section, sectionIndex) {
  const data = JSON.parse(section.lastElementChild.textContent);
  const { entries } = data;
  const find = (selector) => section.querySelector(selector);
  const curves = addChart(find(".results"), "Learning curves", "wide", "curves");
  curves.querySelector(".controls").prepend(document.getElementById("curve-options").content.cloneNode(true));
  const barCards = data.bars.map(({ stage, axis }) => addChart(find(".results"), `Static against ${stage}: ${axis}`));
  const settingCards = data.settings.map(({ key }) => addChart(find(".settings"), key));

  function updateSection() {
    const [query, xAxis, withTraining] = [find("[type=search]").value, find("select").value, find(".training").checked];
    const [rows, message] = filterRows(data.filter, query);
    const matches = entries.filter((_, index) => rows.has(index));
    const selected = entries.filter((entry) => entry.checkbox.checked);
    const plotted = selected.length ? selected : matches.slice(0, DEFAULT_PLOTTED_COUNT);
    entries.forEach((entry, index) => {
      entry.row.hidden = !rows.has(index);
      entry.isPlotted = plotted.includes(entry);
      entry.row.style.setProperty("--color", entry.isPlotted ? entry.color : null);
    });
    find(".message").textContent = message;
    find(".selection").textContent = selected.length
      ? `${selected.length} selected`
      : `Plotting the best ${plotted.length} of ${matches.length}. Select rows to plot others.`;
    find(".clear").hidden = !selected.length;
    drawCurves(curves, plotted, xAxis, withTraining);
    data.bars.forEach((chart, index) =>
      drawAdaptation(barCards[index], chart, chart.bars.filter(([row]) => entries[row].isPlotted), entries));
    data.settings.forEach(({ key, results }, index) =>
      drawSetting(settingCards[index], key, results.filter(([row]) => rows.has(row)), entries, data.objective));
    // Browsers restore some controls after Back, without an event, so the page restores them all.
    const state = { query, xAxis, withTraining, labels: selected.map((entry) => entry.label) };
    history.replaceState({ ...history.state, [sectionIndex]: state }, "");
  }

  const state = history.state?.[sectionIndex] ?? { query: "", xAxis: "steps", withTraining: true, labels: [] };
  find("[type=search]").value = state.query;
  find("select").value = state.xAxis;
  find(".training").checked = state.withTraining;
  entries.forEach((entry, index) => {
    entry.row = find("tbody").rows[index];
    entry.checkbox = entry.row.querySelector("input");
    entry.checkbox.checked = state.labels.includes(entry.label);
    entry.row.querySelector(".plot").addEventListener("click", () => {
      entry.checkbox.checked = true;
      updateSection();
      curves.scrollIntoView();
    });
  });
  for (const button of section.querySelectorAll(".export")) {
    button.hidden = !data.exports[button.value];
    button.addEventListener("click", () => downloadTable(data.exports[button.value], entries, button.value));
  }
  find(".clear").addEventListener("click", () => {
    for (const entry of entries) entry.checkbox.checked = false;
    updateSection();
  });
  section.addEventListener("input", updateSection);
  makeSortable(find("table"), entries);
  trackTableSize(find("table"));
  updateSection();
}

document.querySelectorAll("section").forEach(initializeSection);
