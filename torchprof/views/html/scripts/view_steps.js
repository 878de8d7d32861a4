// Which steps are outliers, and why?

function stepRows() {
  const fields = Object.keys(page.steps);
  return page.steps.index.map((index, place) => ({
    ...Object.fromEntries(fields.map((field) => [field, page.steps[field][place]])),
    isWarmup: page.last_warmup_step != null && index <= page.last_warmup_step,
    isRecorded: page.steps.gc_us[place] != null,
  }));
}

function stepLabel({ index, isWarmup, isRecorded }) {
  return `${index}${isWarmup ? " (warm-up)" : isRecorded ? "" : " (only timed)"}`;
}

function describeStep(step) {
  return [
    `Step ${stepLabel(step)}`,
    [
      ["Wall time", duration(step.wall_us)],
      page.on_gpu && ["GPU time", duration(step.gpu_us)],
      step.gc_us && ["Garbage collection", duration(step.gc_us)],
      step.compile_us && ["Compilation", duration(step.compile_us)],
      page.memory && ["Live at its end", size(step.live_bytes)],
    ],
  ];
}

function stepAxis(steps) {
  const indices = steps.map((step) => step.index);
  const [min, max] = [lowest(indices) - 0.6, highest(indices) + 0.6];
  return { min, max, format: count, title: "step", whole: true };
}

function stepTimeChart(steps) {
  const x = stepAxis(steps);
  const isKept = (step) => step.isRecorded && !step.isWarmup;
  const series = [
    ["only timed", "only timed", (step) => !step.isWarmup && !step.isRecorded && step.wall_us],
    ["step", page.sampling ? "recorded" : "wall time", (step) => isKept(step) && step.wall_us],
    ["warm-up", "warm-up", (step) => step.isWarmup && step.wall_us],
    [
      "garbage collection",
      "garbage collection",
      (step) => step.gc_us && step.gc_us + step.compile_us,
    ],
    ["compilation", "compilation", (step) => step.compile_us],
  ].filter(([, , height]) => steps.some(height));
  const timed = page.on_gpu ? steps.filter((step) => step.gpu_us != null) : [];
  const median = (page.unrecorded_percentiles_us ?? page.step_percentiles_us)?.[1];
  const draw = (sx, sy, box) => {
    const width = Math.min(Math.max(0.8 * (sx(1) - sx(0)), 1), 48);
    const bars = ([name, , height]) => {
      const bar = (step) =>
        `M${sx(step.index).toFixed(1)} ${box.bottom}V${sy(height(step)).toFixed(1)}`;
      const style = { stroke: colorOf(name), "stroke-width": width };
      return svg("path", { d: steps.filter(height).map(bar).join(""), style });
    };
    return [
      series.map(bars),
      dots(
        timed.map((step) => [sx(step.index), sy(step.gpu_us)]),
        "gpu",
        Math.min(width + 2, 8),
      ),
      median &&
        line(
          [box.left, box.right].map((at) => [at, sy(median)]),
          "text",
          "dashed",
        ),
    ];
  };
  const top = highest([...steps.map((step) => step.wall_us), ...timed.map((step) => step.gpu_us)]);
  return [
    chart({
      label: "Time of each step",
      x,
      draw,
      describe: describeStep,
      y: { min: 0, max: 1.05 * top || 1, format: duration },
      points: steps.map((step) => ({ ...step, x: step.index, y: step.wall_us })),
    }),
    legend([
      ...series.map(([name, label]) => [name, label]),
      timed.length && ["gpu", "GPU time"],
      median && ["text", "median", duration(median)],
    ]),
  ];
}

function stepMemoryChart(steps) {
  const points = steps
    .filter((step) => step.live_bytes != null)
    .map((step) => ({ ...step, x: step.index, y: step.live_bytes }));
  if (points.length < 2) return null;
  const draw = (sx, sy, box) => {
    const corners = points.map((point) => [sx(point.x), sy(point.y)]);
    return [area(corners, box.bottom, "accent"), line(corners, "accent")];
  };
  const y = { min: 0, max: 1.1 * highest(points.map((p) => p.y)) || 1, format: size, binary: true };
  const label = "Memory alive at the end of each step";
  const options = { label, height: 300, x: stepAxis(steps), y, points, draw };
  return card(label, page.memory.device, chart({ ...options, describe: describeStep }));
}

function stepTable(steps) {
  const pause = (title, field) =>
    steps.some((step) => step[field]) &&
    column(title, field, (time) => (time ? duration(time) : ""));
  const columns = [
    {
      title: "Step",
      text: true,
      value: (step) => step.index,
      format: (_, step) => stepLabel(step),
    },
    column("Wall time", "wall_us", duration),
    page.on_gpu && column("GPU time", "gpu_us", duration),
    pause("Garbage collection", "gc_us"),
    pause("Compilation", "compile_us"),
    page.memory && column("Live at its end", "live_bytes", size),
  ];
  const table = new Table("Steps", columns, { sortBy: "Wall time", pageSize: 10 });
  return card("Every step", "", table.show(steps));
}

function tokenChart() {
  const points = page.generation.decodes.map(([x, y]) => ({ x, y }));
  if (!points.length) {
    const cure = [
      "The timeline no longer reaches a prefill. Record with ",
      el("code", 'timeline="full"'),
    ];
    return nothing("The cache’s length is unknown", cure, ".");
  }
  const lengths = points.map((point) => point.x);
  return chart({
    label: "Time per token against cache length",
    x: {
      min: lowest(lengths) - 1,
      max: highest(lengths) + 1,
      format: count,
      whole: true,
      title: "tokens in the cache",
    },
    y: { min: 0, max: 1.05 * highest(points.map((point) => point.y)) || 1, format: duration },
    draw: (sx, sy) =>
      dots(
        points.map((p) => [sx(p.x), sy(p.y)]),
        "forward",
        5,
      ),
    describe: (point) => [duration(point.y), [["Tokens in the cache", count(point.x)]]],
    points,
    scatter: true,
  });
}

function generationCards() {
  const { prefills, prefill_count, prefill_us, decode_count, token_us, complete } = page.generation;
  const columns = [column("Prompt tokens", "tokens", count), column("Time", "time_us", duration)];
  const table = new Table("Prefills", columns, { pageSize: 8 });
  return [
    el(
      "div.tiles",
      tile(
        "Prefill",
        duration(prefill_us),
        prefill_count > 1 && `median of ${count(prefill_count)}`,
      ),
      tile("Decode, per token", duration(token_us), `median of ${count(decode_count)}`),
      tile("Tokens per second", number(1e6 / token_us), "of each sequence, at that median"),
    ),
    el(
      "div.columns",
      card("Decode", "time per token against cache length", tokenChart()),
      card(
        "Prefill",
        "",
        prefills.length && table.show(prefills),
        note(
          "Warm-up is included here, since the first step may be the only prefill.",
          !complete && " Only the newest passes are still on record.",
        ),
      ),
    ),
  ];
}

function samplingNote() {
  if (!page.sampling) return null;
  const { windows, limit_pct: limit } = page.sampling;
  return note(
    `To cost at most ${percent(limit)}, this run was recorded in ${plural(windows, "window")}. `,
    "The other views show the recorded steps, which the profiler slows.",
  );
}

function stepsView() {
  const every = stepRows();
  const generated = page.generation && generationCards();
  if (!every.length) {
    const cure = ["Call ", el("code", "step()"), " on the profiler at the end of each iteration."];
    return { content: [generated, card("Steps", "", nothing("No steps were marked", cure))] };
  }
  const hasWarmup = every.some((step) => step.isWarmup);
  const options = [[false, "Without warm-up"], hasWarmup && [true, "With warm-up"]];
  const warmup = choice("Warm-up", options, update);
  const [times, rest] = [el("div"), el("div.columns")];

  function update() {
    const steps = every.filter((step) => warmup.value || !step.isWarmup);
    put(times, stepTimeChart(steps));
    put(rest, stepTable(steps), page.memory && stepMemoryChart(steps));
  }

  update();
  const timeCard = withControls(card("Step time", stepsText(), times, samplingNote()), warmup);
  return { content: [generated, timeCard, slowStepsCard(), rest] };
}
