import gc
from collections.abc import Iterator

import pytest
import torch

from benchmarks.cases import DTYPES


@pytest.fixture(autouse=True)
def fresh() -> Iterator[None]:
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
    if torch.cuda.memory_reserved() > 2**32:  # other processes may need it
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(params=list(DTYPES))
def dtype(request: pytest.FixtureRequest) -> torch.dtype:
    return DTYPES[request.param]
