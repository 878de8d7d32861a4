// How far from the roofline is each operator and kernel?

const ROOFS = { float32: "float32", tf32: "TF32", half: "16-bit", float8: "float8" };

function nearestLimit(row) {
  return Math.max(row.peak_flops_pct ?? 0, row.peak_bandwidth_pct ?? 0) || null;
}

function limitCell(share, row) {
  if (share == null) return UNKNOWN;
  const limit = share === row.peak_flops_pct ? "compute" : "memory";
  return [percent(share), el("span.muted.limit", limit)];
}

function operatorColumns(table, rows) {
  const any = (field) => rows.some((row) => row[field]);
  const isKernels = table === "kernels";
  return [
    isKernels && nameColumn("Kernel", "kernel", shortKernel),
    nameColumn(isKernels ? "Launched by" : "Operator", "op", shortOperator),
    table === "shapes" && nameColumn("Input shapes", "shapes", shortShapes),
    column("Calls", "calls", count),
    {
      title: "Self time",
      value: ownTime,
      format: duration,
      help: `${mainProcessor} time of its own`,
    },
    shareColumn(ownTime, sum(treeRoot()[mainProcessor])),
    !isKernels &&
      column("With nested", page.on_gpu ? "total_gpu_time_us" : "total_cpu_time_us", duration),
    table === "operators" && page.on_gpu && column("Self CPU", "cpu_time_us", duration),
    any("flops_per_s") && column("Compute", "flops_per_s", (rate) => flopRate(rate || null)),
    any("bytes_per_s") && column("Bandwidth", "bytes_per_s", (rate) => metric(rate, "B/s")),
    rows.some(nearestLimit) && {
      title: "Of the limit",
      value: nearestLimit,
      format: limitCell,
      help: "The share of the card’s peak FLOP/s or bandwidth, whichever is higher",
    },
  ];
}

function roofLines(roofs, x, y, sx, sy) {
  const bandwidth = 1e9 * page.peaks.bandwidth;
  const from = Math.max(x.min, y.min / bandwidth);
  const ridge = highest(roofs.map(([, rate]) => rate)) / bandwidth;
  const slope = [from, ridge].map((at) => [sx(at), sy(at * bandwidth)]);
  const angle = (180 / Math.PI) * Math.atan2(slope[1][1] - slope[0][1], slope[1][0] - slope[0][0]);
  const transform = `translate(${slope[0]}) rotate(${angle})`;
  return [
    line(slope, "muted"),
    svg("text", { transform, x: 24, y: -7 }, `memory ${metric(bandwidth, "B/s")}`),
    roofs.map(([name, rate]) => [
      line(
        [rate / bandwidth, x.max].map((at) => [sx(at), sy(rate)]),
        "muted",
      ),
      svg("text", { class: "end", x: sx(x.max), y: sy(rate) - 4 }, `${name} ${flopRate(rate)}`),
    ]),
  ];
}

/** Operators by their shapes, those that do the arithmetic themselves. */
function rooflinePoints() {
  return rowsOf("shapes")
    .filter((row) => row.flops && row.flops_per_s && row.bytes_per_s)
    .map((row) => ({ ...row, x: row.flops_per_s / row.bytes_per_s, y: row.flops_per_s }));
}

function rooflineChart(points, isChosen, onChoice) {
  const roofs = Object.entries(ROOFS)
    .map(([type, name]) => [name, 1e12 * page.peaks?.[type]])
    .filter(([, rate]) => rate);
  const span = (values, room) => ({
    min: 10 ** Math.floor(Math.log10(lowest(values) / 1.2)),
    max: room * highest(values),
    log: true,
  });
  const ridges = roofs.map(([, rate]) => rate / (1e9 * page.peaks.bandwidth));
  const rates = [...points.map((point) => point.y), ...roofs.map(([, rate]) => rate)];
  const intensities = [...points.map((point) => point.x), ...ridges];
  const x = { ...span(intensities, 3), format: count, title: "FLOP per byte moved" };
  const y = { ...span(rates, 1.8), format: metric, title: "FLOP/s" };
  const longest = highest(points.map(ownTime)) || 1;
  const operators = [...new Set(points.map((point) => point.op))].slice(0, 5);
  const color = (op) => (operators.includes(op) ? `series-${operators.indexOf(op)}` : "other");
  const bubble = (point, sx, sy) =>
    svg("circle", {
      class: isChosen(point) ? "bubble" : "bubble faded",
      cx: sx(point.x),
      cy: sy(point.y),
      r: 3 + 10 * Math.sqrt(ownTime(point) / longest),
      style: { color: colorOf(color(point.op)) },
    });
  const describe = (point) => [
    point.op,
    [
      ["Shapes", shortShapes(point.shapes)],
      ["Self time", duration(ownTime(point))],
      ["Rate", flopRate(point.y)],
      ["FLOP per byte", number(point.x)],
      nearestLimit(point) && ["Of the limit", limitCell(nearestLimit(point), point)],
    ],
  ];
  return [
    chart({
      label: "Roofline",
      height: 380,
      y,
      points,
      describe,
      onChoice,
      scatter: true,
      x,
      draw: (sx, sy) => [
        roofs.length && roofLines(roofs, x, y, sx, sy),
        points.map((point) => bubble(point, sx, sy)),
      ],
    }),
    legend(operators.map((op) => [color(op), op])),
    !roofs.length &&
      note(`No roof is drawn: the peak rates of this ${mainProcessor} are not known.`),
  ];
}

function operatorsView() {
  const has = (name) => page.tables[name].rows.length > 0;
  const options = [
    has("operators") && ["operators", "Operators"],
    has("shapes") && page.run.detail.shapes && ["shapes", "By input shapes"],
    has("kernels") && ["kernels", "Kernels"],
  ];
  const grouping = choice("Rows", options, regroup);
  if (!grouping.value) {
    const missing = nothing("No operators were recorded", "Run details says what was recorded.");
    return { content: card("Operators", "", missing) };
  }
  const search = searchBox("Search names and shapes", filter);
  const points = rooflinePoints();
  const [plot, holder] = [el("div"), el("div")];
  let table, rows;

  function regroup() {
    rows = rowsOf(grouping.value);
    const columns = operatorColumns(grouping.value, rows);
    table = new Table("Operators", columns, { sortBy: "Self time", pageSize: 25 });
    const omitted = page.tables[grouping.value].left_out;
    const more = ["; ", el("code", "torchprof report --by"), " lists them all."];
    put(holder, table.element, omitted && note(`${plural(omitted, "cheaper row")} left out`, more));
    filter();
  }

  function filter() {
    const text = (row) => [row.kernel, row.op, row.shapes].join(" ");
    const isChosen = (row) => matches(text(row), search.value.trim());
    table.show(rows, isChosen);
    const pick = (point) => go({ table: "shapes", query: `${point.op} ${point.shapes}` });
    put(plot, points.length && rooflineChart(points, isChosen, pick));
  }

  function go({ table: name, query = "" }) {
    if (options.some((option) => option?.[0] === name)) grouping.mark(name);
    search.value = query;
    regroup();
    holder.scrollIntoView({ block: "nearest" });
  }

  regroup();
  const title = views().operators[0];
  const content = [
    points.length && card("Roofline", "matrix work by operator and shapes; area shows time", plot),
    withControls(card(title, `${mainProcessor} time ${perStep}`, holder), grouping, search),
  ];
  return { content, go };
}
