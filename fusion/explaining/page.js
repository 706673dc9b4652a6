"use strict";
const report = JSON.parse(document.getElementById("data").textContent);
const SVG_TAGS = ["svg", "g", "rect", "path", "text", "title"];
const NODE = { width: 150, height: 34, across: 162, down: 52, letters: 22 };
const PICTURE = { size: 240, closeRows: 16, closeColumns: 48, mostPoints: 100000 };
const COLOURS = { read: ["#2563eb", "#bfdbfe"], written: ["#ea580c", "#fed7aa"], empty: "#e5e7eb" };

// Children that are strings become text nodes, so no name is ever parsed as markup.
function make(tag, attributes, ...children) {
  const inSvg = SVG_TAGS.includes(tag) || tag === "svg:a";
  const element = inSvg
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.replace("svg:", ""))
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) element.append(child);
  return element;
}

const largest = (numbers, least) => numbers.reduce((a, b) => Math.max(a, b), least);
const shorten = (text) => (text.length > NODE.letters ? text.slice(0, NODE.letters - 1) + "\u2026" : text);

// Each node goes one row below its operands, and a node without operands just above its first user.
function layOut(nodes) {
  const levels = [];
  for (const node of nodes) levels.push(1 + largest(node.operands.map((n) => levels[n]), -1));
  const firstUse = new Map();
  nodes.forEach((node, n) => {
    for (const operand of node.operands) firstUse.set(operand, Math.min(levels[n], firstUse.get(operand) ?? Infinity));
  });
  const rows = [], places = [];
  nodes.forEach((node, n) => (rows[node.operands.length ? levels[n] : (firstUse.get(n) ?? 1) - 1] ??= []).push(n));
  rows.forEach((row, y) => {
    const pull = (n) => nodes[n].operands.reduce((sum, o) => sum + places[o].x, 0) / nodes[n].operands.length;
    const wanted = new Map(row.map((n) => [n, nodes[n].operands.length ? pull(n) : 1e9]));
    row.sort((a, b) => wanted.get(a) - wanted.get(b));
    row.forEach((n, x) => (places[n] = { x: x * NODE.across + 1, y: y * NODE.down + 1 }));
  });
  return places;
}

function drawGraph(nodes) {
  const places = layOut(nodes), middle = NODE.width / 2;
  const edges = nodes.flatMap((node, n) => node.operands.map((operand) => {
    const [x0, y0, x1, y1] = [places[operand].x + middle, places[operand].y + NODE.height, places[n].x + middle, places[n].y];
    const bow = y1 - y0 > NODE.down && x0 === x1 ? -Math.min(150, 100 + (y1 - y0) / 8) : 0;
    return make("path", { d: `M${x0} ${y0}C${x0 + bow} ${y0 + 12} ${x1 + bow} ${y1 - 12} ${x1} ${y1}` });
  }));
  const boxes = nodes.map((node, n) => {
    const box = make("g", { class: node.role, transform: `translate(${places[n].x} ${places[n].y})` },
      make("title", {}, `${node.label}: ${node.detail}`),
      make("rect", { width: NODE.width, height: NODE.height, rx: 5 }),
      make("text", { x: middle, y: 14 }, shorten(node.label)),
      make("text", { x: middle, y: 28 }, shorten(node.detail)));
    return Number.isInteger(node.kernel) ? make("svg:a", { href: `#${node.kernel}` }, box) : box;
  });
  const width = largest(places.map((p) => p.x), 0) + NODE.across + 40;
  const height = largest(places.map((p) => p.y), 0) + NODE.height + 2;
  return make("div", { class: "graph" }, make("svg", { width, height, viewBox: `-40 0 ${width} ${height}` }, edges, boxes));
}

// An expression is [offset, [scale, atom]...], and an atom is a variable's name or [operator, dividend, divisor].
function evaluate(expression, values) {
  let total = expression[0];
  for (let n = 1; n < expression.length; n++) {
    const [scale, atom] = expression[n];
    if (typeof atom === "string") {
      total += scale * values[atom];
    } else {
      const dividend = evaluate(atom[1], values), quotient = Math.floor(dividend / atom[2]);
      total += scale * (atom[0] === "mod" ? dividend - quotient * atom[2] : quotient);
    }
  }
  return total;
}

// The row-major offsets that an array's maps reach with their first dimensions at `point`. Many are only sampled.
function touched(array, point) {
  const offsets = new Set(), budget = Math.ceil(PICTURE.mostPoints / array.maps.length);
  let sampled = false;
  for (const map of array.maps) {
    if (point.some((value, d) => value < map.dimensions[d][0] || value > map.dimensions[d][1])) continue;
    const values = Object.fromEntries(point.map((value, d) => [`d${d}`, value]));
    map.runtime.forEach(([low], n) => (values[`rt${n}`] = low));
    const free = [
      ...map.dimensions.map((bounds, d) => [`d${d}`, ...bounds]).slice(point.length),
      ...map.ranges.map((bounds, s) => [`s${s}`, ...bounds]),
    ];
    const count = free.reduce((product, [, low, high]) => product * (high - low + 1), 1);
    sampled ||= count > budget;
    for (let step = 0; step < Math.min(count, budget); step++) {
      let rest = count > budget ? Math.floor(((step * 0.6180339887498949) % 1) * count) : step;
      for (const [name, low, high] of free) {
        values[name] = low + (rest % (high - low + 1));
        rest = Math.floor(rest / (high - low + 1));
      }
      const holds = ([expression, low, high]) => evaluate(expression, values) >= low && evaluate(expression, values) <= high;
      if (map.constraints.every(holds)) {
        offsets.add(map.results.reduce((offset, result, d) => offset * array.dims[d] + evaluate(result, values), 0));
      }
    }
  }
  return { offsets: [...offsets], sampled };
}

function paint(view, columns, layers) {
  const side = (cells) => Math.min(PICTURE.size, cells * 12);
  const canvas = make("canvas", { width: side(view.columns), height: side(view.rows) }), pen = canvas.getContext("2d");
  const width = canvas.width / view.columns, height = canvas.height / view.rows, gap = Math.min(width, height) >= 4 ? 1 : 0;
  const cell = (x, y) => pen.fillRect(x * width, y * height, Math.max(width - gap, 2), Math.max(height - gap, 2));
  pen.fillStyle = COLOURS.empty;
  if (gap) for (let n = 0; n < view.rows * view.columns; n++) cell(n % view.columns, Math.floor(n / view.columns));
  else pen.fillRect(0, 0, canvas.width, canvas.height);
  for (const [offsets, colour] of layers) {
    pen.fillStyle = colour;
    for (const offset of offsets) cell((offset % columns) - view.left, Math.floor(offset / columns) - view.top);
  }
  return canvas;
}

function drawArray(array, point, byWork) {
  const columns = array.dims.at(-1) ?? 1, rows = array.dims.slice(0, -1).reduce((a, b) => a * b, 1);
  const [strong, faint] = COLOURS[array.written ? "written" : "read"], item = touched(array, point);
  const layers = [[byWork ? touched(array, point.slice(0, 1)).offsets : [], faint], [item.offsets, strong]];
  const pictures = [paint({ top: 0, left: 0, rows, columns }, columns, layers)];
  let caption = `${array.written ? "writes" : "reads"} ${item.sampled ? "over " : ""}${item.offsets.length}`;
  caption += ` of ${array.name} [${array.dims}]`;
  if (item.offsets.length && Math.max(rows, columns) > PICTURE.closeColumns) {
    const first = item.offsets.reduce((a, b) => Math.min(a, b));
    const close = { rows: Math.min(rows, PICTURE.closeRows), columns: Math.min(columns, PICTURE.closeColumns) };
    close.top = Math.max(0, Math.min(Math.floor(first / columns) - 2, rows - close.rows));
    close.left = Math.max(0, Math.min((first % columns) - 4, columns - close.columns));
    pictures.push(paint(close, columns, layers));
    caption += `; close-up from row ${close.top}, column ${close.left}`;
  }
  return make("figure", {}, make("figcaption", {}, caption), pictures);
}

function drawTouches({ by_work: byWork, arrays }) {
  const maps = arrays.flatMap((array) => array.maps), pictures = make("div", { class: "row" });
  const sliders = (maps[0]?.dimensions ?? []).map((_, d) =>
    make("input", { type: "range", min: 0, max: largest(maps.map((map) => map.dimensions[d][1]), 0), value: 0 }));
  const outputs = sliders.map(() => make("output", {}));
  const update = () => {
    sliders.forEach((slider, d) => (outputs[d].textContent = `${slider.value} of ${Number(slider.max) + 1}`));
    pictures.replaceChildren(...arrays.map((array) => drawArray(array, sliders.map((s) => Number(s.value)), byWork)));
  };
  for (const slider of sliders) slider.addEventListener("input", update);
  update();
  const legend = byWork
    ? "Dark is the work item, and light is the rest of its group."
    : "This emitter states no work maps, so this follows one element of its first output.";
  return [
    make("h2", {}, byWork ? "What a work item touches" : "What an output element touches"),
    make("p", { class: "soft" }, `${legend} The last dimension runs across. Run-time offsets are at their least.`),
    make("div", { class: "row" },
      sliders.map((slider, d) => make("label", {}, byWork ? ["group", "item"][d] : `d${d}`, slider, outputs[d]))),
    pictures,
  ];
}

function drawStages(stages) {
  const listing = make("pre", {});
  const buttons = stages.map(([name, text]) => {
    const button = make("button", text === null ? { disabled: "", title: "This pass changed nothing" } : {}, name);
    button.addEventListener("click", () => {
      for (const other of buttons) other.setAttribute("aria-pressed", other === button);
      listing.textContent = text;
    });
    return button;
  });
  buttons[0].click();
  return [make("h2", {}, "Stages"), make("div", { class: "row tabs" }, buttons), listing];
}

function drawFacts(sections) {
  return make("dl", {}, sections.flatMap(([heading, rows]) => [make("dt", {}, heading), make("dd", {}, rows.join("\n"))]));
}

function drawKernel(kernel) {
  return [
    make("h1", {}, kernel.name), drawFacts(kernel.sections), ...drawTouches(kernel.touches),
    make("h2", {}, "The fusion"), drawGraph(kernel.graph), ...drawStages(kernel.stages),
  ];
}

function drawModule() {
  const facts = [
    ["target", [`${report.target} (${report.cpu})${report.threads ? `, threads: ${report.threads}` : ""}`]],
    ["arena", [`${report.arena_bytes.toLocaleString("en")} bytes`]], ["opaque", report.opaque],
  ];
  const graph = make("details", {}, make("summary", {}, "The graph of fusions"));
  graph.addEventListener("toggle", () => graph.append(drawGraph(report.graph)), { once: true });
  return [
    make("h1", {}, report.module), drawFacts(facts.filter(([, rows]) => rows.length)),
    ...drawOverview(report), ...(report.kernels.length === 1 ? drawKernel(report.kernels[0]) : [graph]),
  ];
}

const main = make("main", {}), overview = make("a", { href: "#module" }, make("b", {}, report.module));
const filter = make("input", { type: "search", placeholder: "Kernel, emitter or layer", "aria-label": "Filter the kernels" });
const links = report.kernels.map((kernel, n) =>
  make("a", { href: `#${n}` }, kernel.name, " ", make("small", { title: kernel.layer }, kernel.emitter)));
filter.addEventListener("input", () => links.forEach((link, n) => {
  link.hidden = ![link.textContent, ...report.kernels[n].launches.map((each) => each.layer)].join(" ").includes(filter.value);
}));

function show() {
  const wanted = location.hash.slice(1) || "module", chosen = links[Number(wanted)];
  for (const link of [overview, ...links]) link.removeAttribute("aria-current");
  (chosen ?? overview).setAttribute("aria-current", "page");
  main.replaceChildren(...(chosen ? drawKernel(report.kernels[Number(wanted)]) : drawModule()));
  scrollTo(0, 0);
}

document.title = `${report.module}: fusion explain`;
document.body.append(make("nav", {}, filter, overview, links), main);
addEventListener("hashchange", show);
show();
