"""Captures the CUPTI records that the stand-in replays. It needs a GPU.

    python tests/cuda/capture.py tests/cuda/records.json

Each record is kept as CUPTI wrote it, with the name that torch.profiler gives the same work.
"""

import ctypes
import json
import sys
from pathlib import Path

import torch

KINDS = {1: "copy", 2: "memset", 10: "kernel"}
KERNEL_NAME_OFFSET = 104
BUFFER_BYTES = 1 << 20


def make_work():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3),
        torch.nn.BatchNorm2d(8),
        torch.nn.Flatten(),
        torch.nn.Linear(7200, 64),
    ).cuda()
    batch, large = torch.randn(4, 3, 32, 32), torch.ones(1 << 22, device="cuda")

    def work():
        model.zero_grad()
        model(batch.cuda()).sum().backward()
        large.clone().sum().item()

    return work


def capture(work):
    cupti = ctypes.CDLL(f"libcupti.so.{torch.version.cuda.split('.')[0]}")
    buffers, records = [], []
    pointer, size = ctypes.c_void_p, ctypes.c_size_t

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(pointer), ctypes.POINTER(size), ctypes.POINTER(size))
    def lend(address, length, most):
        buffers.append(ctypes.create_string_buffer(BUFFER_BYTES))
        address[0], length[0], most[0] = ctypes.addressof(buffers[-1]), BUFFER_BYTES, 0

    @ctypes.CFUNCTYPE(None, pointer, ctypes.c_uint32, pointer, size, size)
    def receive(_context, _stream, address, _length, used):
        record, starts = pointer(), []
        while not cupti.cuptiActivityGetNextRecord(
            pointer(address), size(used), ctypes.byref(record)
        ):
            starts.append(record.value)
        for start, end in zip(starts, [*starts[1:], address + used], strict=False):
            raw = bytearray(ctypes.string_at(start, end - start))
            kind, mangled = KINDS[int.from_bytes(raw[:4], "little")], None
            if kind == "kernel":
                mangled = ctypes.c_char_p.from_address(start + KERNEL_NAME_OFFSET).value.decode()
                raw[KERNEL_NAME_OFFSET : KERNEL_NAME_OFFSET + 8] = bytes(8)
            records.append({"kind": kind, "mangled": mangled, "bytes": raw.hex()})

    cupti.cuptiActivityRegisterCallbacks(lend, receive)
    for kind in KINDS:
        cupti.cuptiActivityEnable(kind)
    work()
    for kind in KINDS:
        cupti.cuptiActivityDisable(kind)
    cupti.cuptiActivityFlushAll(1)
    cupti.cuptiFinalize()
    return sorted(records, key=lambda r: int.from_bytes(bytes.fromhex(r["bytes"])[16:24], "little"))


def main():
    work = make_work()
    work()
    records = capture(work)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as theirs:
        work()
    events = [e for e in theirs.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    for record, event in zip(records, events, strict=True):
        record["name"] = event.name
    source = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, torch {torch.__version__}"
    Path(sys.argv[1]).write_text(
        json.dumps({"source": source, "records": records}, indent=0) + "\n"
    )


if __name__ == "__main__":
    main()
