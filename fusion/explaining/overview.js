"use strict";
// The table that the page opens on. A row is one kernel, or with groups its launches for one layer.
const overviewState = { column: 0, descending: true, grouped: null };

function overviewRows(report, grouped) {
  return report.kernels.flatMap((kernel, number) => {
    const rows = new Map();
    for (const launch of kernel.launches) {
      const where = grouped ? launch : kernel, group = where.layer || `no layer: ${where.line}`;
      const key = `${group} ${where.backward}`;
      if (!rows.has(key)) rows.set(key, { kernel, number, where, group, calls: 0, exact: true });
      rows.get(key).calls += launch.calls;
      rows.get(key).exact &&= launch.exact;
    }
    // What was measured is the kernel's total, which its launches share by their counts.
    return [...rows.values()].map((row) => ({
      ...row, predicted: row.calls * kernel.predicted_seconds,
      measured: ((kernel.measured_seconds ?? 0) * row.calls) / (kernel.calls || 1),
    }));
  });
}

const microseconds = (seconds) => (seconds * 1e6).toFixed(seconds >= 1e-5 ? 1 : 3);
const total = (rows, value) => rows.reduce((sum, row) => sum + value(row), 0);

function overviewColumns(rows, measured) {
  const time = (row) => (measured ? row.measured : row.predicted), whole = total(rows, time) || 1;
  const share = (seconds) => [make("meter", { value: seconds / whole }), ` ${((100 * seconds) / whole).toFixed(1)}%`];
  return [
    { title: "share", value: time, figure: share },
    ...(measured ? [{ title: "measured us", value: (row) => row.measured, figure: microseconds }] : []),
    { title: "predicted us", value: (row) => row.predicted, figure: microseconds },
    { title: "calls", value: (row) => row.calls, figure: (calls, row) => `${calls}${row?.exact === false ? "?" : ""}` },
    { title: "kernel", value: (row) => row.kernel.name, cell: (row) => make("a", { href: `#${row.number}` }, row.kernel.name) },
    { title: "emitter", value: (row) => row.kernel.emitter },
    {
      title: "line", value: (row) => row.where.line,
      cell: (row) => make("span", { title: row.where.source }, row.where.line),
    },
    { title: "layer", value: (row) => `${row.where.layer}${row.where.backward ? " (backward)" : ""}` },
  ];
}

function drawOverviewTable(report, redraw) {
  const state = overviewState, rows = overviewRows(report, state.grouped);
  const columns = overviewColumns(rows, report.kernels.some((kernel) => "measured_seconds" in kernel));
  const { value, figure } = columns[state.column], sign = state.descending ? -1 : 1;
  const compare = (a, b) => sign * (figure ? a - b : a.localeCompare(b, "en", { numeric: true }));
  rows.sort((a, b) => compare(value(a), value(b)));
  const heads = columns.map((column, n) => {
    const button = make("button", {}, column.title);
    button.addEventListener("click", () => {
      [state.descending, state.column] = [n === state.column ? !state.descending : Boolean(column.figure), n];
      redraw();
    });
    const sorted = n === state.column ? { "aria-sort": state.descending ? "descending" : "ascending" } : {};
    return make("th", { scope: "col", class: column.figure ? "figure" : "", ...sorted }, button);
  });
  const drawRow = (row) => make("tr", {}, columns.map((column) => (column.figure
    ? make("td", { class: "figure" }, column.figure(column.value(row), row))
    : make("td", {}, (column.cell ?? column.value)(row)))));
  const groups = new Map();
  for (const row of rows) {
    const name = state.grouped ? row.group : "";
    (groups.get(name) ?? groups.set(name, []).get(name)).push(row);
  }
  const ordered = [...groups], figures = columns.filter((column) => column.figure);
  if (figure) ordered.sort(([, a], [, b]) => compare(total(a, value), total(b, value)));
  const drawSum = (name, members) => make("tr", { class: "sum" },
    figures.map((column) => make("td", { class: "figure" }, column.figure(total(members, column.value)))),
    make("th", { scope: "rowgroup", colspan: columns.length - figures.length }, name));
  return make("table", {}, make("thead", {}, make("tr", {}, heads)),
    ordered.map(([name, members]) => make("tbody", {}, name ? [drawSum(name, members)] : [], members.map(drawRow))));
}

function drawOverview(report) {
  const layered = report.kernels.some((kernel) => kernel.layer), holder = make("div", { class: "overview" });
  overviewState.grouped ??= layered;
  const grouping = make("input", { type: "checkbox", ...(overviewState.grouped ? { checked: "" } : {}) });
  const redraw = () => {
    const focused = holder.contains(document.activeElement);
    holder.replaceChildren(drawOverviewTable(report, redraw));
    if (focused) holder.querySelector("[aria-sort] button").focus();
  };
  grouping.addEventListener("change", () => {
    overviewState.grouped = grouping.checked;
    redraw();
  });
  redraw();
  return [make("h2", {}, "Kernels by cost"), ...(layered ? [make("label", {}, grouping, "Group by layer")] : []), holder];
}
