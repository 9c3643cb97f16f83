"""Input past a stated limit is refused before its memory is taken: here, with 200 MB to spare and in seconds."""

import struct
import subprocess
import sys
import zlib

import pytest

UNDER_A_CAP = """
import resource, signal, sys
import mmkernels
from mmkernels.training.manifest import read_manifest

used = int(next(line for line in open("/proc/self/status") if line.startswith("VmData")).split()[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 200_000_000,) * 2)
signal.alarm(20)
for call, argument in zip((mmkernels.split_image, read_manifest, mmkernels.load_video), (*sys.argv[1:], ["a"] * 4097)):
    try:
        call(argument)
    except ValueError as error:
        print(error)
"""


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("side", [14_200, 60_000])
def test_limits_under_a_cap(side, tmp_path):
    header = chunk(b"IHDR", struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0))
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(2_000_000_000)  # one line of zeros that takes no disk
    command = [sys.executable, "-c", UNDER_A_CAP, tmp_path / "huge.png", tmp_path / "huge.jsonl"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    for line, limit in zip(lines, ("limit of 200 megapixels", "limit of 16 MB", "limit of 4,096"), strict=True):
        assert limit in line
