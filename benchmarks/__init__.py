"""Benchmarks (`python -m benchmarks.run`) and experiments (`python -m benchmarks.<name>`)."""

import sys

# OpenVINO reports each import to its maker, unless it finds that package missing.
sys.modules.setdefault("openvino_telemetry", None)
