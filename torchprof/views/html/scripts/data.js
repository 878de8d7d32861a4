// The profile, as content.py wrote it.

const page = JSON.parse(document.getElementById("data").textContent);

const hasSteps = page.summary.recorded_steps > 0;
const stepCount = Math.max(page.summary.recorded_steps, 1);
const perStep = hasSteps ? "per step" : "in all";
const mainProcessor = page.on_gpu ? "GPU" : "CPU";

function sum(values) {
  return values.reduce((total, value) => total + (value ?? 0), 0);
}

/** Unlike Math.max(...values), it takes a list of any length. */
function highest(values) {
  return values.reduce((most, value) => Math.max(most, value ?? -Infinity), -Infinity);
}

function lowest(values) {
  return values.reduce((least, value) => Math.min(least, value ?? Infinity), Infinity);
}

function rowsOf(name) {
  const { keys, figures, rows } = page.tables[name];
  return rows.map((cells) =>
    Object.fromEntries([
      ...keys.map((key, index) => [key, page.names[cells[index]]]),
      ...figures.map((figure, index) => [figure, cells[keys.length + index]]),
    ]),
  );
}

function ownTime(row) {
  return page.on_gpu ? row.gpu_time_us : row.cpu_time_us;
}

/** Whatever the case. A "*" stands for one piece of a module's path, as it does in findings. */
function matches(text, query) {
  if (!query.includes("*")) return text.toLowerCase().includes(query.toLowerCase());
  const literals = query.split(/\*+/).map((part) => part.replace(/\W/g, "\\$&"));
  return new RegExp(literals.join("[^.]*"), "i").test(text);
}
