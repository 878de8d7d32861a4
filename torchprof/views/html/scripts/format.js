// Figures as text, rounded as in the terminal.

const UNKNOWN = "–";

function fixed(value, digits) {
  const [whole, fraction] = value.toFixed(digits).split(".");
  return whole.replace(/\B(?=(\d{3})+$)/g, ",") + (fraction ? `.${fraction}` : "");
}

/** With three significant digits, or all those before the point. */
function number(value) {
  if (value == null) return UNKNOWN;
  const size = Math.abs(value);
  return fixed(value, !size || size >= 99.95 ? 0 : size >= 9.995 ? 1 : size >= 0.9995 ? 2 : 3);
}

function count(value) {
  return Number.isInteger(value) ? fixed(value, 0) : number(value);
}

function plural(amount, noun) {
  return `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

function percent(value) {
  if (!Number.isFinite(value)) return UNKNOWN;
  if (value > 0 && value < 0.05) return "<0.1%";
  return `${fixed(value, value >= 9.95 || !value ? 0 : 1)}%`;
}

function scaled(value, base, units) {
  if (!value) return value == null ? UNKNOWN : "0";
  let place = 0;
  for (; Math.abs(value) >= base && place < units.length - 1; place++) value /= base;
  return `${units[place] === "B" ? count(value) : number(value)} ${units[place]}`.trim();
}

function duration(microseconds) {
  return scaled(microseconds, 1000, ["µs", "ms", "s"]);
}

function size(bytes) {
  return scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
}

function metric(value, unit = "") {
  const units = ["", "k", "M", "G", "T", "P", "E"].map((prefix) => prefix + unit);
  return scaled(value, 1000, units);
}

function flopRate(value) {
  return metric(value, "FLOP/s");
}

/** For an axis: "2.00 ms" becomes "2 ms". */
function withoutZeros(text) {
  return text.replace(/(\.\d*?[1-9])0+\b|\.0+\b/, "$1");
}

function capitalized(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/** Without the return type and the namespaces, which leave no room for the rest. */
function shortKernel(name) {
  return name.replace(/^void |(\b\w+|\(anonymous namespace\))::/g, "");
}

function shortOperator(name) {
  return name.replace("autograd::engine::evaluate_function: ", "autograd: ");
}

/** Without the trailing inputs that are no tensors. */
function shortShapes(shapes) {
  return shapes.replace(/(, \[\]){1,64}\]$/, "]");
}

function placeText({ module, op, phase }) {
  const names = [module, op].filter(Boolean).join(", ");
  if (phase === "other") return names;
  return names ? `${names} (${phase})` : phase;
}
