"""Loading a large torch.profiler trace, against HolisticTraceAnalysis: time and peak memory.

python -m benchmarks.loading [--megabytes 200] [--trace FILE] [--hta-python PYTHON]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

# Each runs in a new process. The time leaves out the imports; the memory is the whole process's.
MEASURE = """
import json, re, resource, sys, time
{imports}
start = time.perf_counter()
ops = {load}
seconds = time.perf_counter() - start
own = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
kib = max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
print(json.dumps([seconds, kib / 1024, ops]))
"""
OURS = MEASURE.format(
    imports="from torchprof import load", load="load(sys.argv[1]).summary.op_calls"
)
THEIRS = MEASURE.format(
    imports="""
from hta.trace_analysis import TraceAnalysis
def load(folder):
    traces = TraceAnalysis(trace_dir=folder, include_last_profiler_step=True).t
    (events,) = traces.traces.values()
    return int((events["cat"] == traces.symbol_table.get_sym_id_map()["cpu_op"]).sum())
""",
    load="load(sys.argv[1])",
)


def record(path: Path, megabytes: int) -> None:
    """Training steps of a transformer, with shapes, on the GPU if there is one."""
    import torch

    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).to(device)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(2, 8, 32, device=device)

    def trace(steps: int) -> int:
        with torch.profiler.profile(record_shapes=True) as profiler:
            for step in range(steps):
                with torch.profiler.record_function(f"ProfilerStep#{step}"):
                    model(batch).sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()
        profiler.export_chrome_trace(str(path))
        return path.stat().st_size

    trace(1)
    trace(-(-megabytes * 10**6 // trace(1)))


def measure(python: str, code: str, folder: str) -> tuple[float, float, int]:
    result = subprocess.run([python, "-c", code, folder], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return tuple(json.loads(result.stdout.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--trace", type=Path, help="one of your own, instead of a new one")
    parser.add_argument("--hta-python", default=sys.executable, help="one that can import hta")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, options.trace.name if options.trace else "trace.json")
        if options.trace:
            path.symlink_to(options.trace.resolve())
        else:
            record(path, options.megabytes)
        print(f"{path.stat().st_size / 1e6:.0f} MB{'seconds':>26}{'peak MiB':>10}{'operators':>11}")
        ours = measure(sys.executable, OURS, folder)
        theirs = measure(options.hta_python, THEIRS, folder)
    for name, (seconds, mib, ops) in (("torchprof", ours), ("HolisticTraceAnalysis", theirs)):
        print(f"{name:24}{seconds:8.2f}{mib:10.0f}{ops:11,}")
    speed, share = theirs[0] / ours[0], ours[1] / theirs[1]
    print(f"{speed:.1f} times faster, in {share:.0%} of the memory")
    sys.exit(0 if speed >= 5 and share <= 1 / 3 else "The target is 5 times, in a third.")


if __name__ == "__main__":
    main()
