"""How long `torchprof report` takes, as a ratio to importing NumPy and rich.

    python -m benchmarks.startup [PROFILE]

Without a profile it records a 12-layer encoder's training. It exits with 1 at a ratio of 3.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 15
LIMIT = 3
TRAINING = """
import torch
layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 12)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(40):
    optimizer.zero_grad()
    model(torch.randn(2, 16, 64)).sum().backward()
    optimizer.step()
"""


def seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def measure(profile: str) -> float:
    pairs = [
        (seconds("-c", "import numpy, rich.console"), seconds("-m", "torchprof", "report", profile))
        for _ in range(ROUNDS)
    ]
    imports, report = map(statistics.median, zip(*pairs, strict=True))
    size = Path(profile).stat().st_size
    print(f"imports {imports:.3f} s, report {report:.3f} s on {size:,} bytes")
    print(f"ratio {report / imports:.2f}, wanted: under {LIMIT}")
    return report / imports


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        profile = sys.argv[1] if sys.argv[1:] else f"{folder}/encoder.tprof"
        if not sys.argv[1:]:
            Path(folder, "encoder.py").write_text(TRAINING)
            seconds("-m", "torchprof", "run", "-o", profile, f"{folder}/encoder.py")
        return int(measure(profile) >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
