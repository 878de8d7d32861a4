// The frame of the page: its tabs, theme and keys.

const openViews = new Map();

/** A view returns its `content`, and perhaps `go(target)` for links to it and its own `keys`. */
function views() {
  return {
    summary: ["Summary", summaryView],
    modules: ["Module tree", modulesView],
    memory: ["Memory", memoryView],
    steps: ["Steps", stepsView],
    timeline: [hasSteps ? "One-step timeline" : "Timeline", timelineView],
    operators: [page.on_gpu ? "Operators and kernels" : "Operators", operatorsView],
    details: ["Run details", detailsView],
  };
}

function showView(name, target) {
  if (!Object.hasOwn(views(), name)) name = "summary";
  hideTooltip();
  if (!openViews.has(name)) {
    const { content, ...hooks } = views()[name][1]();
    const attributes = { id: `view-${name}`, role: "tabpanel", "aria-labelledby": `tab-${name}` };
    openViews.set(name, { panel: el("div.view", attributes, content), ...hooks });
    document.querySelector("main").append(openViews.get(name).panel);
  }
  for (const [other, { panel }] of openViews) panel.hidden = other !== name;
  for (const tab of document.querySelectorAll("[role=tab]")) {
    tab.setAttribute("aria-selected", tab.id === `tab-${name}`);
    tab.tabIndex = tab.id === `tab-${name}` ? 0 : -1;
  }
  // A notebook's frame has no address of its own.
  if (window === top && (location.hash || "#summary") !== `#${name}`) location.hash = name;
  scrollTo(0, 0);
  if (target) openViews.get(name).go?.(target);
}

function tabs() {
  const names = Object.keys(views());
  return names.map((name, index) => {
    const move = (offset) => {
      const next = names.at((index + offset) % names.length);
      showView(next);
      document.getElementById(`tab-${next}`).focus();
    };
    const onkeydown = onKeys({ ArrowLeft: () => move(-1), ArrowRight: () => move(1) });
    const attributes = { id: `tab-${name}`, role: "tab", onclick: () => showView(name), onkeydown };
    return el("button", attributes, views()[name][0]);
  });
}

function stepsText() {
  const { steps, recorded_steps: recorded } = page.summary;
  if (!steps) return "no steps";
  return steps === recorded
    ? plural(steps, "step")
    : `${count(recorded)} of ${plural(steps, "step")} recorded`;
}

function facts() {
  const { gpus, rank } = page.run;
  const cards = [...new Set(gpus.map((gpu) => gpu.name))].join(", ");
  return [
    page.on_gpu ? cards || "GPU" : "CPU",
    page.processes > 1 ? plural(page.processes, "rank") : rank != null && `rank ${rank}`,
    stepsText(),
    page.warmup_steps && `${count(page.warmup_steps)} of warm-up left out`,
  ].map((fact) => fact && el("span.chip", fact));
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  dispatchEvent(new Event("themechange"));
}

function focusSearch() {
  const find = () => document.querySelector(".view:not([hidden]) input[type=search]");
  if (!find()) showView("modules");
  find()?.focus();
}

function main() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.addEventListener("change", () => setTheme(system.matches));
  setTheme(system.matches);
  const switchTheme = () => setTheme(document.documentElement.dataset.theme !== "dark");
  const help = document.getElementById("keys");
  document.getElementById("theme").onclick = switchTheme;
  document.getElementById("show-keys").onclick = () => help.showModal();
  document.getElementById("hide-keys").onclick = () => help.close();

  const digits = Object.keys(views()).map((name, index) => [index + 1, () => showView(name)]);
  const shortcuts = onKeys({
    ...Object.fromEntries(digits),
    "/": focusSearch,
    "?": () => help.showModal(),
    t: switchTheme,
  });
  addEventListener("keydown", (event) => {
    if (event.target.matches("input")) return;
    shortcuts(event);
    for (const { panel, keys } of openViews.values()) if (!panel.hidden) keys?.(event);
  });
  addEventListener("hashchange", () => {
    const name = location.hash.slice(1) || "summary";
    if (openViews.get(name)?.panel.hidden !== false) showView(name);
  });

  put(document.getElementById("facts"), facts());
  put(document.querySelector("nav"), tabs());
  showView(location.hash.slice(1));
}
