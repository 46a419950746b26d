"""A small model that really learns, so that the loader has to share the cores with a training step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from benchmarks.datasets import CLASSES
from benchmarks.measure import RunFailed


class Training:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self._model = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=4), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, CLASSES)),
        )
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.1, momentum=0.9)

    def on(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Gives each batch after an optimizer step on it."""
        losses = []
        for batch in batches:
            images, labels, _ = batch
            self._optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self._model(images), labels)
            loss.backward()  # type: ignore[no-untyped-call]
            self._optimizer.step()
            losses.append(loss.item())
            yield batch
        if losses[-1] >= losses[0]:
            raise RunFailed(f"the model has learned nothing: its losses were {losses}")
