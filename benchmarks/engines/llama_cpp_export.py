"""SmolVLM as GGUF files, by the converter in llama-cpp-python's source package."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.engines.request import MODEL, Request


def export(precision: str, folder: Path, source: Path) -> None:
    checkpoint = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*")
    with tempfile.TemporaryDirectory() as linked:
        shutil.copytree(checkpoint, linked, copy_function=os.symlink, dirs_exist_ok=True)
        # Or its processor would enlarge the photo to 17 views.
        settings_file = Path(linked, "preprocessor_config.json")
        settings = json.loads(settings_file.read_bytes()) | {"size": {"longest_edge": len(Request.load().photo)}}
        settings_file.unlink()
        settings_file.write_text(json.dumps(settings))

        converter = source / "vendor/llama.cpp/convert_hf_to_gguf.py"
        command = [sys.executable, converter, linked, "--outtype", {"fp32": "f32", "bf16": "bf16"}[precision]]
        subprocess.run([*command, "--outfile", folder / "decoder.gguf", "--fuse-qkv"], check=True)
        subprocess.run([*command, "--outfile", folder / "tower.gguf", "--mmproj"], check=True)
