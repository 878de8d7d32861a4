// What was the host doing in each of the GPU's gaps?

const LISTED_GAPS = 100;

function hasTimeline() {
  return Object.keys(page.timeline.windows).length > 0;
}

function missingTimeline() {
  if (page.processes > 1) {
    return nothing("Merged ranks have no timeline", "Open one rank’s file to see its own.");
  }
  if (page.run.detail.timeline !== "off") return nothingRecorded();
  return nothing("The timeline was off", "Record with ", el("code", 'timeline="recent"'), ".");
}

function windowTitle(name) {
  const { step } = page.timeline.windows[name];
  return step == null ? "The newest events" : `${capitalized(name)} step (${step})`;
}

function gapsCard(stretch, lanes, isChosen, onChoice) {
  const length = (gap) => (gap.end - gap.start) / 1000;
  const rows = lanes
    .flatMap((lane) => lane.spans.filter((span) => span.cause && isChosen(span)))
    .sort((a, b) => length(b) - length(a))
    .slice(0, LISTED_GAPS)
    .map((gap) => ({ ...gap, host: hostActivity(lanes, gap) }));
  const columns = [
    nameColumn("The host was in", "host"),
    { ...column("Cause", "cause", (cause) => [swatch(cause), cause]), text: true },
    rows.some((gap) => gap.blame) && { ...nameColumn("Because of", "blame"), minor: true },
    column("Starts at", "start", (start) => el("span.link", duration(start / 1000))),
    { title: "Length", value: length, format: duration },
  ];
  const table = new Table("Longest gaps", columns, { sortBy: "Length", pageSize: 10, onChoice });
  return card(
    "The GPU’s gaps",
    "the longest; choose one to zoom in on it",
    labelledStack("Idle", Object.entries(stretch.idle), stretch.length / 1000, duration),
    rows.length && table.show(rows),
  );
}

function timelineView() {
  if (!hasTimeline()) return { content: card("Timeline", "", missingTimeline()) };
  const { windows } = page.timeline;
  const options = Object.keys(windows).map((name) => [name, windowTitle(name)]);
  const which = choice("Step", options, load);
  const search = searchBox("Search events and causes", highlight);
  const canvas = new TimelineCanvas();
  const [title, notes, gaps] = [el("span"), el("div"), el("div")];
  let lanes;

  function load() {
    const stretch = windows[which.value];
    lanes = lanesOf(stretch);
    canvas.show(lanes, stretch.length);
    put(title, windowTitle(which.value));
    const colors = new Set(lanes.flatMap((lane) => lane.spans.map((span) => span.color)));
    put(
      notes,
      legend([...colors]),
      note(
        "Drag to move, Ctrl and the wheel or W and S to zoom, double-click to fit an event.",
        stretch.left_out && ` The ${count(stretch.left_out)} shortest events are left out.`,
        stretch.step == null && hasSteps && " The timeline holds no whole step.",
      ),
    );
    highlight();
  }

  function highlight() {
    const stretch = windows[which.value];
    const query = search.value.trim();
    // A search for a cause leaves the calls and kernels clear, since they explain its gaps.
    const isCause = page.timeline.causes.includes(query);
    canvas.isChosen = (span) => (isCause && !span.cause) || matches(span.name, query);
    canvas.draw();
    const zoomIn = (gap) => {
      canvas.zoomTo(gap);
      canvas.element.scrollIntoView({ block: "nearest" });
    };
    put(gaps, stretch.gaps.length && gapsCard(stretch, lanes, canvas.isChosen, zoomIn));
  }

  /** To a `step`, or to the gaps with a `cause`, or else to the events that match a `query`. */
  function go({ step, cause, query }) {
    const wanted = (name) => windows[name].step === step || windows[name].idle[cause];
    which.mark(Object.keys(windows).find(wanted) ?? options[0][0]);
    search.value = (windows[which.value].idle[cause] ? cause : query) ?? "";
    load();
  }

  load();
  const button = (label, text, onclick) => el("button", { "aria-label": label, onclick }, text);
  const zoom = el(
    "div.choice",
    button("Zoom out", "−", () => canvas.zoom(1 / 2)),
    button("Zoom in", "+", () => canvas.zoom(2)),
    button("Show all", "Fit", () => canvas.setView(0, canvas.length)),
  );
  const content = [
    el("div.toolbar", search, which),
    withControls(card(title, canvas.range, canvas.element, notes), zoom),
    gaps,
  ];
  return { content, go, keys: canvas.keys() };
}
