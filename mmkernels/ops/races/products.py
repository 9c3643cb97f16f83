"""Races the CPU's product kernel against torch's GEMM, through the call that a patched layer makes."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from mmkernels.ops.dense.op import linear
from mmkernels.ops.races import tuner
from mmkernels.ops.races.tuner import Outcome, TuningReport
from mmkernels.runtime import backends, cpu, gemm, gpu, tuning
from mmkernels.runtime.gemm import Product

_COMMON_WEIGHTS = ((576, 1536), (2048, 2048))  # depth and width, of a small model's layer and of a larger one's
_MOST_ROWS = 4096  # more rows, or more weights than below, only take longer at the same rate
_MOST_WEIGHTS = 2**25
_MOST_MEMORY = 2**30  # bytes, of the copies that keep a weight out of the cache
_MOST_COPIES = 4096
_ROUNDS = 7
_ROUND_SECONDS = 0.02


class Race(NamedTuple):
    """The default gives way only to a rival that wins at each of the products."""

    key: str
    products: tuple[Product, ...]


def common_races(backward: bool) -> list[Race]:
    """One for each class of rows, which then holds for weights of every size."""
    return [
        _class_race(rows, dtype, is_transposed)
        for is_transposed in (False, True)[: 1 + backward]
        for dtype in (torch.bfloat16, torch.float32)
        for rows in gemm.ROW_CLASSES
    ]


def _class_race(rows: int, dtype: torch.dtype, is_transposed: bool = False) -> Race:
    products = tuple(Product(rows, *sizes, dtype, is_transposed) for sizes in _COMMON_WEIGHTS)
    return Race(products[0].class_key(), products)


def learn_races(forwards: Iterable[Callable[[], object]], backward: bool) -> list[Race]:
    """Runs each of `forwards` once. Every key that they ask about is raced on its largest product, and so is a decode
    step, which a forward pass on a prompt does not show."""
    with gemm.listen() as heard:
        for forward in forwards:
            forward()
    products = [product for product in dict.fromkeys(heard) if product.dtype in backends.KERNEL_DTYPES and product.rows]
    if backward:
        products += [gradient for product in products for gradient in _gradients(product)]
    largest = {product.key(): product for product in sorted(products, key=lambda p: p.rows * p.depth * p.width)}
    decoding = [_class_race(1, dtype) for dtype in {product.dtype for product in products}]
    return sorted([*decoding, *[Race(key, (product,)) for key, product in largest.items()]], key=lambda race: race.key)


def _gradients(product: Product) -> tuple[Product, Product]:
    """The products that give the input's gradient and the weight's."""
    rows, depth, width, dtype, _ = product
    return Product(rows, width, depth, dtype, True), Product(width, rows, depth, dtype, True)


def _shortened(product: Product) -> Product:
    width = min(product.width, max(1, _MOST_WEIGHTS // product.depth))
    return product._replace(rows=min(product.rows, _MOST_ROWS), width=width)


def uncached_weights(product: Product, generator: torch.Generator) -> list[Tensor]:
    """Copies of one weight that overflow the cache when they take turns, as a model's layers do."""
    shape = (product.depth, product.width) if product.is_transposed else (product.width, product.depth)
    weight = torch.randn(shape, generator=generator).to(product.dtype)
    count = min(gpu.ceil_div(min(4 * cpu.cache_bytes(), _MOST_MEMORY), weight.nbytes), _MOST_COPIES)
    return [copy.T if product.is_transposed else copy for copy in weight.repeat(count, 1, 1)]


def seconds_per_call(x: Tensor, weights: Iterator[Tensor]) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _ROUND_SECONDS or not calls:
        linear(x, next(weights))
        calls += 1
    return elapsed / calls


def _time_both(product: Product) -> tuple[float, float] | None:
    """Our seconds and torch's, which take turns. None if their values differ."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(product.rows, product.depth, generator=generator).to(product.dtype)
    weights, routes = uncached_weights(product, generator), ("cpu_linear", "cpu_linear_grad")
    ours, library = ({route: {"library": is_library} for route in routes} for is_library in (False, True))
    results = []
    for entries in (ours, library):
        with tuning.trying(entries):
            results.append([linear(x, weights[0])])
    if not tuner.referee.agrees(*results):
        return None
    times: tuple[list[float], list[float]] = [], []
    in_turn = cycle(weights)
    for _ in range(_ROUNDS):
        for entries, own in zip((ours, library), times, strict=True):
            with tuning.trying(entries):
                own.append(seconds_per_call(x, in_turn))
    return statistics.median(times[0]), statistics.median(times[1])


def _judge(race: Race) -> Outcome:
    times = []
    for product in race.products:
        if (pair := _time_both(_shortened(product))) is None:
            return Outcome(race.key, {"library": True}, "torch's runs, as our values differ from its")
        times.append(pair)
    if gemm.is_shipped_machine():
        is_library = all(library <= tuner.ROUTE_MARGIN * ours for ours, library in times)
    else:
        is_library = not all(ours <= tuner.ROUTE_MARGIN * library for ours, library in times)
    ours, library = (" and ".join(f"{seconds * 1e6:.1f}" for seconds in own) for own in zip(*times, strict=True))
    choice = "torch's" if is_library else "ours"
    return Outcome(race.key, {"library": is_library}, f"{choice} runs; ours takes {ours} us, torch's {library} us")


def run(races: Sequence[Race], path: Path, progress: bool = True) -> TuningReport:
    """Each winner is stored in the table at `path` as soon as it is known."""
    report = TuningReport(path)
    if not races:
        return report
    tuning.store(path, {}, cpu.name())  # a table that can't be read or written fails now, and not minutes later
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False), backends.backend("fused"):
        for race in tqdm(races, desc="Timing", unit="race", disable=not progress):
            report.outcomes.append(_judge(race))
            tuning.store(path, report.winners, cpu.name())
    return report
