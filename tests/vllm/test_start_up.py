"""`vllm serve` needs no flags for a checkpoint, refuses those that change its answers, and spares other models."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import vllm

from tests.support import servers
from tests.support.models import ALL_METHODS, conversation, encode, picture
from tests.vllm.checkpoints import save


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    return folder, *save(folder, "llava", **ALL_METHODS)


def test_vllm_serve(checkpoint, tmp_path):
    """With vLLM's defaults: the engine in a process of its own, and the language model compiled."""
    folder, model, processor = checkpoint
    banned = servers.not_letters(processor, model.config.text_config.vocab_size)
    settings = {"max_tokens": 12, "logit_bias": dict.fromkeys(banned, -100)}
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--dtype", "float32"]
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_CACHE_ROOT": str(tmp_path)}
    # The command looks up the version of a package named vllm, and the CPU build has another name.
    (tmp_path / "vllm-0.dist-info").mkdir()
    (tmp_path / "vllm-0.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {vllm.__version__.split('+')[0]}+cpu\n")
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    with servers.running(command, tmp_path / "log", **environment) as address:
        for question in ("What?", "Where is it?", "What?"):
            reply = servers.ask(address, folder, picture(), question, **settings)
            inputs = encode(processor, conversation([picture(), question]))
            expected = model.generate(**inputs, max_new_tokens=12, suppress_tokens=banned)[0, -12:]
            assert reply["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
            assert reply["choices"][0]["message"]["content"] == processor.decode(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pipeline_parallel_size": 2}, "visual_experts and prompt_cls, .* pipeline parallelism"),
        ({"enable_lora": True}, "merge the adapter"),
        ({"enable_prompt_embeds": True}, "don't say which tokens are visual"),
        ({"enable_mm_embeds": True}, "merge_window and prompt_cls, .* skips the tower"),
    ],
)
def test_settings_that_would_go_round_a_method_are_refused(settings, message, checkpoint):
    with pytest.raises(ValueError, match=message):
        vllm.EngineArgs(str(checkpoint[0]), **settings).create_engine_config()


def test_a_family_without_a_plug_in_model_is_refused(tmp_path):
    save(tmp_path, "internvl", visual_experts=True)
    with pytest.raises(ValueError, match="transformers serve"):
        vllm.EngineArgs(str(tmp_path), trust_remote_code=True).create_engine_config()


def test_registering_loads_no_model_code():
    script = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins(); "
        "assert 'mmkernels.vllm.config' in sys.modules; "
        "assert not [name for name in sys.modules if name.startswith(('mmkernels.hf', 'mmkernels.vllm.model'))]"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
