// Which layer costs most, in each phase?

/** Only times are kept by phase, so a chosen `phase` has no other figures. */
function moduleColumns(processor, time, phase) {
  const root = treeRoot();
  const shown = page.phases.filter(
    (_, index) => root[processor][index] > 0.001 * sum(root[processor]),
  );
  const phaseColumn = (name) => ({
    title: capitalized(name),
    value: (node) => node[processor][page.phases.indexOf(name)],
    format: (value) => (value ? duration(value) : ""),
    minor: true,
  });
  const parts = (node) => phaseParts(node, processor).filter(([name]) => !phase || name === phase);
  // The host's time says nothing about the rate of work that a GPU did.
  const isTimed = processor === mainProcessor && page.run.detail.gpu;
  const rate = (node) => (node.flops && time(node) ? (1e6 * node.flops) / time(node) : null);
  return [
    treeColumn("Module"),
    !phase && { ...column("Calls", "calls", (calls) => (calls ? count(calls) : "")), minor: true },
    ...(shown.length > 1 && !phase ? shown.map(phaseColumn) : []),
    { title: "Time", value: time, format: duration },
    shareColumn(time, time(root), parts),
    root.flops &&
      isTimed &&
      !phase && { title: "Rate", value: rate, format: flopRate, minor: true },
    page.memory && !phase && { title: "At peak", value: (node) => sum(node.bytes), format: size },
  ];
}

function regionsCard() {
  const rows = rowsOf("regions");
  const columns = [
    nameColumn("Region", "region"),
    column("Calls", "calls", count),
    column("CPU time", "total_cpu_time_us", duration),
    page.on_gpu && column("GPU time", "total_gpu_time_us", duration),
  ];
  const table = new Table("Regions", columns, { sortBy: `${mainProcessor} time` });
  return rows.length && card("Regions", `with all inside them, ${perStep}`, table.show(rows));
}

function totalNote(processor, total) {
  const rest =
    processor === "GPU"
      ? "The GPU is idle for some of that, and its streams may overlap."
      : "Python outside all modules, operators and regions is in no row, and threads may overlap.";
  const ranks = page.processes > 1 ? `, over ${plural(page.processes, "rank")}` : "";
  const wall = hasSteps ? "the mean step" : "the recording";
  return `The top rows add up to ${duration(total)}${ranks}; ${wall} takes ${duration(meanStep())}. ${rest}`;
}

function modulesView() {
  if (!treeRoot().children.length) return { content: card("Module tree", "", nothingRecorded()) };
  const search = searchBox("Search modules and operators", update);
  const processor = choice("Time", [page.on_gpu && ["GPU", "GPU"], ["CPU", "CPU"]], update);
  const named = page.phases.length > 1 ? page.phases.map((name) => [name, capitalized(name)]) : [];
  const phase = choice("Phase", [["", "All phases"], ...named], update);
  const forms = [page.trees.folded && ["folded", "Fold blocks"], ["whole", "Every block"]];
  const form = choice("Repeated blocks", forms, update);
  const flame = new Flame({ onZoom: (node) => table.reveal(node, false) });
  const [subtitle, holder] = [el("span"), el("div")];
  let table;

  function update() {
    const query = search.value.trim();
    const root = treeRoot(formFor(query, form.value));
    const place = page.phases.indexOf(phase.value);
    const time = (node) =>
      phase.value ? node[processor.value][place] : sum(node[processor.value]);
    const columns = moduleColumns(processor.value, time, phase.value);
    const sortBy = columns.some((c) => c?.title === table?.sorted.title) && table?.sorted.title;
    table = new Table("Module tree", columns, {
      sortBy: sortBy || "Time",
      onChoice: (node) => flame.zoom(node),
    });
    const wanted = (node) => time(node) > 0 || (node.type === "module" && !phase.value);
    put(
      holder,
      showTree(table, root, query, time, wanted),
      !phase.value && note(totalNote(processor.value, time(root))),
    );
    put(subtitle, `${processor.value} time ${perStep} · click to zoom`);
    flame.show(root, time, duration, query);
  }

  /** To a `module`, or to what a `phase` does outside all modules. */
  function go(target) {
    phase.mark(page.phases.includes(target.phase) ? target.phase : "");
    form.mark(formFor(target.module, forms.find(Boolean)[0]));
    const path = target.module ?? "(outside modules)";
    const node = [...walk(treeRoot(form.value))].find((one) => one.path === path);
    search.value = node ? "" : (target.module ?? "");
    update();
    if (!node) return;
    flame.zoom(node);
    table.open.add(node);
    table.reveal(node, true);
  }

  update();
  const types = [
    ["frame-module", "module"],
    page.run.detail.ops && ["frame-operator", "operator"],
    page.on_gpu && ["frame-kernel", "kernel"],
  ];
  const content = [
    el("div.toolbar", search, processor, phase, form),
    withControls(card("Flame graph", subtitle, flame.element), legend(types)),
    withControls(card("Module tree", "a row includes those under it", holder), legend(page.phases)),
    regionsCard(),
  ];
  return { content, go };
}
