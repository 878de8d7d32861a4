"""A damaged file is refused by name, or gives a profile on which everything works.

python -m tests.fuzz.damaged_files FIRST LAST tries those seeds, and lists each kind of failure.
"""

import contextlib
import io
import json
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

from tests.fuzz.mutation import damage
from tests.fuzz.samples import write_samples
from torchprof import ProfileFileError, cli, compare, load
from torchprof.analysis.rows import KEYS

MOST_CPU_SECONDS = 20
MOST_GROWTH_KIB = 512 << 10


def _peak_kib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextlib.contextmanager
def _may_decline():
    """A ValueError of our own says what a profile lacks. Those of NumPy or Python are faults."""
    try:
        yield
    except ValueError as error:
        if not traceback.extract_tb(error.__traceback__)[-1].line.startswith("raise ValueError"):
            raise


def read_everything(profile, original, scratch):
    str(profile), repr(profile), profile.key_averages(True).table(row_limit=2)
    json.dumps(profile.to_dict(), allow_nan=False)
    assert profile.without_warmup().summary.steps >= 0
    profile.rows(*(key for key in KEYS if key != "line"))
    with _may_decline():
        profile.rows("line")
    with _may_decline():
        profile.export_stacks(scratch / "stacks.txt")
    for steps in (None, *(step.index for step in profile.steps[-1:])):
        with _may_decline():
            profile.export_chrome_trace(scratch / "trace.json", steps)
            json.loads((scratch / "trace.json").read_text())
    profile.export_html(scratch / "page.html")
    for old, new in ((profile, original), (original, [profile, original])):
        with _may_decline():
            str(compare(old, new))
    profile.save(scratch / "again.tprof")
    assert load(scratch / "again.tprof").summary == profile.summary
    for kind in ("csv", "parquet"):
        arguments = [str(scratch / "again.tprof"), "--format", kind, "-o", str(scratch / kind)]
        with contextlib.redirect_stderr(io.StringIO()) as said:
            assert cli.main(["export", *arguments]) == 0, said.getvalue()


class Fuzzer:
    def __init__(self, folder):
        self.samples = {path: load(path) for path in write_samples(folder / "samples")}
        self.scratch = folder / "scratch"
        self.outcomes = Counter()

    def _load(self, path):
        try:
            profile = load(path)
        except ProfileFileError as error:
            assert str(error).startswith(f"cannot read {path}"), error
            profile = None
        self.outcomes["read" if profile else "refused"] += 1
        return profile

    def _damage(self, chance, sample, changes):
        """Piles up damage that is not refused, since loading is far quicker than using."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        folder = self.scratch / "damaged"
        folder.mkdir(parents=True)
        originals = sorted(sample.iterdir()) if sample.is_dir() else [sample]
        files = [Path(shutil.copy(original, folder)) for original in originals]
        for _ in range(chance.choice([2, 8, 24])):
            file = chance.choice(files)
            former = file.read_bytes()
            changes.append(damage(chance, file))
            if not self._load(file):
                file.write_bytes(former)
                changes.pop()
        if not sample.is_dir() and chance.random() < 0.2:  # as another cycle of the same process
            files.append(shutil.copy(sample, folder / f"whole{sample.suffix}"))
        return self._load(folder if len(files) > 1 else files[0])

    def attempt(self, seed):
        chance, changes = random.Random(seed), []
        sample = chance.choice([*self.samples])
        began, peak_kib = time.process_time(), _peak_kib()
        try:
            with warnings.catch_warnings(action="error"):
                warnings.filterwarnings("ignore", "torchprof", UserWarning)
                if profile := self._damage(chance, sample, changes):
                    read_everything(profile, self.samples[sample], self.scratch)
            assert time.process_time() - began < MOST_CPU_SECONDS
            assert _peak_kib() - peak_kib < MOST_GROWTH_KIB
        except Exception as error:
            error.add_note(f"seed {seed}: {sample.name}, with {'; '.join(changes)}")
            raise


def main(first, last):
    failures = Counter()
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = Fuzzer(Path(folder))
        for seed in range(first, last):
            try:
                fuzzer.attempt(seed)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                ours = [frame for frame in frames if "site-packages" not in frame.filename][-3:]
                place = " > ".join(f"{Path(f.filename).name}:{f.lineno}" for f in ours)
                failures[place] += 1
                if failures[place] == 1:
                    print(
                        f"{place}: {ours[-1].line}\n  {error!r:.200}\n  {error.__notes__[-1]}",
                        flush=True,
                    )
    print(f"{dict(fuzzer.outcomes)}, {failures.total()} failed in {len(failures)} places")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
