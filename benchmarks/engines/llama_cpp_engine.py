"""llama.cpp through its C interface, so that it gets the same prompt tokens as the others, and one view."""

import ctypes
from collections.abc import Iterator

import llama_cpp as llama
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

from benchmarks.engines.request import NEW_TOKENS, Answer, Request, converted, timed

_ARITHMETIC = {
    "fp32": "fp32 weights, products and cache; in the tower, fp16 keys and values and a GELU table in fp16",
    "bf16": "bf16 weights and inputs to products; fp32 sums and activations; fp16 cache and GELU table",
}


@llama.llama_log_callback
def _say_nothing(level: int, text: bytes, data: ctypes.c_void_p) -> None:
    pass


def _check(status: int, step: str) -> None:
    if status != 0:
        raise RuntimeError(f"llama.cpp's {step} failed with status {status}")


class Engine:
    def __init__(self, request: Request, precision: str, threads: int) -> None:
        folder, self.request = converted("llama_cpp", precision), request
        mtmd.mtmd_helper_log_set(_say_nothing, None)
        llama.llama_backend_init()
        llama.llama_log_set(_say_nothing, None)
        model = llama.llama_model_load_from_file(bytes(folder / "decoder.gguf"), llama.llama_model_default_params())
        self.vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

        settings = llama.llama_context_default_params()
        settings.n_ctx = len(request.ids) + NEW_TOKENS
        settings.n_threads = settings.n_threads_batch = threads
        if precision == "fp32":  # its flash attention would convert this cache to fp16 at each token, which is slower
            settings.type_k = settings.type_v = llama.GGML_TYPE_F32
            settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.decoder = llama.llama_init_from_model(model, settings)

        settings = mtmd.mtmd_context_params_default()
        settings.use_gpu, settings.print_timings, settings.n_threads = False, False, threads
        settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self.tower = mtmd.mtmd_init_from_file(bytes(folder / "tower.gguf"), model, settings)
        self.view = self._preprocessed_view()
        self.arithmetic = _ARITHMETIC[precision]

    def _preprocessed_view(self) -> mtmd.mtmd_input_chunk_p:
        """Its processor always makes tiles and an overview. At this size they are the same picture."""
        photo, marker = self.request.photo, mtmd.mtmd_default_marker()
        bitmap = mtmd.mtmd_bitmap_init(*photo.shape[:2], photo.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))
        text, chunks = mtmd.mtmd_input_text(marker, len(marker), False, True), mtmd.mtmd_input_chunks_init()
        _check(
            mtmd.mtmd_tokenize(self.tower, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1), "processor"
        )
        parts = [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks))]
        view = [part for part in parts if mtmd.mtmd_input_chunk_get_type(part) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE][-1]
        assert mtmd.mtmd_input_chunk_get_n_tokens(view) == len(self.request.image_places)
        return view

    def answer(self, count: int) -> Answer:
        return timed(self._stream(), count)

    def _feed(self, ids: list[int]) -> None:
        tokens = (llama.llama_token * len(ids))(*ids)
        _check(llama.llama_decode(self.decoder, llama.llama_batch_get_one(tokens, len(ids))), "decoder")

    def _stream(self) -> Iterator[int]:
        llama.llama_memory_clear(llama.llama_get_memory(self.decoder), False)
        ids, places = self.request.ids.tolist(), self.request.image_places.tolist()
        self._feed(ids[: places[0]])
        end = ctypes.byref(llama.llama_pos())
        status = mtmd.mtmd_helper_eval_chunk_single(
            self.tower, self.decoder, self.view, places[0], 0, len(places), False, end
        )
        _check(status, "tower")
        self._feed(ids[places[-1] + 1 :])
        while True:
            logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(self.decoder, -1), [self.vocabulary_size])
            token = int(logits.argmax())
            yield token
            self._feed([token])
