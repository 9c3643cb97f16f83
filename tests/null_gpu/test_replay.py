"""`cuda_graphs=True` through real capture: what it launches and holds, and whom it disturbs."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import mmkernels
from tests import null_gpu
from tests.null_gpu.test_models import PIXELS, SIZES, pair, pixels


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def held():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def warm(model, *batches):
    with null_gpu.count() as counts:
        for batch in batches * 4:
            model(batch)
    return counts


@pytest.fixture
def model():
    """After the first capture of the process, whose stream keeps a workspace for cuBLAS."""
    warm(pair(cuda_graphs=True)[0], pixels())
    gc.collect()
    return pair(cuda_graphs=True)[0]


@pytest.mark.parametrize("autocast", [False, True])
def test_a_replay_is_one_launch_and_its_copies(model, autocast):
    with torch.autocast("cuda", torch.float16, autocast):
        counts = warm(model, pixels(1), pixels(2))
        assert (counts.captures, counts.graph_launches, counts.synchronisations) == (2, 6, 0)
        counts = warm(model, pixels(1))
    assert (counts.graph_launches, counts.products, counts.driver_launches, counts.torch_launches) == (4, 0, 0, 12)


@pytest.mark.parametrize("end", ["unpatch", "to", "patch"])
def test_the_memory_is_given_back(model, end):
    before = held()
    warm(model, pixels(16), pixels(3))
    assert held() > before
    {
        "unpatch": lambda: mmkernels.unpatch(model),
        "to": lambda: model.to("cuda"),
        "patch": lambda: mmkernels.patch(model, cuda_graphs=False),
    }[end]()
    assert held() == before


def test_shapes_share_one_pool(model):
    before = held()
    warm(model, pixels(16))
    largest = held() - before
    warm(model, *[pixels(views) for views in range(8, 0, -1)])
    assert held() - before < 2 * largest


def test_the_budget_holds(model):
    mmkernels.patch(model, cuda_graphs=64 * 2**20)
    before = held()
    warm(model, pixels(1), pixels(64))
    assert held() - before <= 64 * 2**20
    assert [warm(model, pixels(views)).graph_launches for views in (1, 64)] == [4, 0]


def test_streams_share_the_graphs(model):
    warm(model, pixels())
    with null_gpu.count() as counts:
        for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
            with torch.cuda.stream(stream):
                model(pixels())
    assert (counts.captures, counts.graph_launches) == (0, 6)


def test_other_threads_go_on_undisturbed(model):
    warm(model, pixels(1))
    stop = threading.Event()

    def sample():
        while not stop.is_set():
            torch.rand(8, device="cuda")
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(sample)
        counts = warm(model, pixels(1), pixels(2))
        stop.set()
        sampler.result()
    assert (counts.captures, counts.illegal_in_capture, counts.graph_launches) == (0, 0, 4)
    assert warm(model, pixels(2)).captures == 1


@pytest.mark.parametrize("fault", [torch.cuda.synchronize, lambda: torch.ones(1, device="cuda").item()])
def test_a_failed_capture_falls_back_to_eager(model, fault, monkeypatch):
    layer_norm, before = torch.nn.functional.layer_norm, held()
    monkeypatch.setattr(torch.nn.functional, "layer_norm", lambda *args: (fault(), layer_norm(*args))[1])
    for _ in range(2):
        warm(model, pixels())
    counts = warm(model, pixels())
    assert (counts.captures, counts.graph_launches) == (0, 0)
    torch.rand(8, device="cuda")
    assert held() == before
    monkeypatch.undo()
    assert warm(model, pixels(1)).graph_launches == 3


def test_a_tower_that_needs_the_host_has_its_layers_replayed():
    tower = hf.AutoModel.from_config(hf.Idefics3VisionConfig(**SIZES, **PIXELS), dtype=torch.bfloat16).eval().cuda()
    mmkernels.patch(tower, cuda_graphs=True)
    assert warm(tower, pixels()).illegal_in_capture == 0
    counts = warm(tower, pixels())
    assert (counts.graph_launches, counts.driver_launches) == (4, 0)
