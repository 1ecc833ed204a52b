"""Finds tensors whose elements lie in the same memory."""

import math
from collections.abc import Iterable, Iterator

import torch


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one span of memory, in any order."""
    if tensor.layout != torch.strided:
        return False
    dims = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    return tensor.is_contiguous() or tensor.permute(dims).is_contiguous()


class _Span:
    def __init__(self, name: str, tensor: torch.Tensor, written: bool) -> None:
        self.name, self.tensor, self.written = name, tensor, written
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        last = sum((size - 1) * stride for size, stride in steps)
        self.start = tensor.data_ptr()
        self.stop = self.start + (last + 1) * tensor.element_size()


def _clusters(spans: Iterable[_Span]) -> Iterator[list[_Span]]:
    cluster: list[_Span] = []
    stop = 0
    for span in sorted(spans, key=lambda span: span.start):
        if cluster and span.start >= stop:
            yield cluster
            cluster = []
        cluster.append(span)
        stop = max(stop, span.stop)
    yield cluster


def _check_cluster(cluster: list[_Span]) -> None:
    """Tensors may interleave without sharing, as a matrix's columns do, so each marks its cells."""
    start, stop = cluster[0].start, max(span.stop for span in cluster)
    cell = math.gcd(*(n for s in cluster for n in (s.start - start, s.tensor.element_size())))
    taken = torch.zeros((stop - start) // cell, dtype=torch.bool, device="cpu")

    def cells(span: _Span) -> torch.Tensor:
        width = span.tensor.element_size() // cell
        strides = (*(stride * width for stride in span.tensor.stride()), 1)
        return taken.as_strided((*span.tensor.shape, width), strides, (span.start - start) // cell)

    for span in filter(lambda span: span.written, cluster):
        if cells(span).fill_(True).numel() != taken.count_nonzero():
            raise ValueError(
                f"gradbuf: several elements of '{span.name}' are in the same memory, as after "
                "expand(). Clone it."
            )
        for other in cluster:
            if other is not span and cells(other).any():
                first, second = sorted((span.name, other.name))
                raise ValueError(
                    f"gradbuf: '{first}' and '{second}' are two tensors over the same memory. To "
                    "tie weights, let both modules hold one Parameter."
                )
        cells(span).fill_(False)


def check_unshared_memory(named: Iterable[tuple[str, torch.Tensor]], written: set[int]) -> None:
    """Raises if a tensor whose id is in `written` overlaps another, or itself."""
    strided = {id(t): (n, t) for n, t in named if t.layout == torch.strided and t.numel() > 0}
    spans = (_Span(name, tensor, key in written) for key, (name, tensor) in strided.items())
    for cluster in _clusters(spans):
        if len(cluster) > 1 or not all(is_dense(span.tensor) for span in cluster):
            _check_cluster(cluster)
