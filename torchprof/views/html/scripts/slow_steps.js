// How each slow step differs from a usual one.

function growthText({ extra_cpu_time_us: cpu, extra_gpu_time_us: gpu, extra_calls: calls }) {
  const time = gpu > cpu ? `+${duration(gpu)} on the GPU` : `+${duration(cpu)}`;
  return calls >= 0.5 ? `${time}, ${plural(Math.round(calls), "more call")}` : time;
}

/** Pairs of a time and what took it. The places are where it fell, so they can repeat a pause. */
function slowStepCauses(step) {
  const worthSaying = (time) => time > 0.05 * (step.wall_time_us - step.usual_time_us);
  const pause = (time, text) => worthSaying(time) && [duration(time), text];
  const growth = (one) => [growthText(one), placeText(one) || "outside modules and operators"];
  return [
    pause(step.gc_time_us, "collecting garbage"),
    pause(step.compile_time_us, "compiling"),
    ...(step.places.length ? step.places : step.phases).map(growth),
    pause(step.outside_time_us, "outside all modules, operators and regions"),
  ].filter(Boolean);
}

function slowStepItem(step) {
  const causes = slowStepCauses(step);
  const inTimeline = Object.values(page.timeline.windows).some((one) => one.step === step.index);
  const unexplained = step.recorded
    ? "No one place took much of the extra time."
    : "It fell between the sampling windows, so only its time is known.";
  return el(
    "li.slow-step",
    el(
      "div",
      el("h3", `Step ${step.index}`),
      el("p.muted", `${duration(step.wall_time_us)}, usually ${duration(step.usual_time_us)}`),
      inTimeline && link("Show its timeline", "timeline", { step: step.index }),
    ),
    causes.length ? pairs(causes) : el("p.muted", unexplained),
  );
}

function slowStepsCard() {
  const items = page.slow_steps.map(slowStepItem);
  return items.length && card("Slow steps", "against a usual one", el("ul.findings", items));
}
