"""Train a classifier on digits read from S3 over TLS, three times, and compare the weights. Then read a stream.

Everything runs on 127.0.0.1. The runs differ only in the loader's class and in the faults.
"""

import argparse
import io
import logging
import random
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image
from s3_endpoint import S3Endpoint
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm

import resilient_loader
from resilient_loader.testing import FaultProxy

WORKERS = 2
NETWORK_FAULTS = {"reset": 0.004, "cut": 0.004, "garble": 0.002}
KILL_AT_STEP = 15
STALL_AT_STEP = 30


class Digits(Dataset[tuple[Tensor, int]]):
    """An ordinary dataset: it holds a boto3 client and knows nothing of faults."""

    def __init__(self, client: Any, keys: list[str], transform: Callable[[Image.Image], Tensor]) -> None:
        self.client = client
        self.keys = keys
        self.transform = transform

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        key = self.keys[index]
        png = self.client.get_object(Bucket=S3Endpoint.bucket, Key=key)["Body"].read()
        return self.transform(Image.open(io.BytesIO(png))), int(key.partition("/")[0])


class ShuffledKeys(IterableDataset[bytes]):
    """An ordinary stream, with no state and no seed: it cannot be read again."""

    def __init__(self, client: Any, shards: list[str]) -> None:
        self.client, self.shards = client, shards

    def __iter__(self) -> Iterator[bytes]:
        for shard in random.SystemRandom().sample(self.shards, len(self.shards)):
            yield from self.client.get_object(Bucket=S3Endpoint.bucket, Key=shard)["Body"].iter_lines()


def to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.asarray(image, dtype=np.float32) / 255).flatten()


def augment(image: Image.Image) -> Tensor:
    """Draws from all three global generators."""
    pixels = to_tensor(image.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR))
    return pixels * np.random.uniform(0.8, 1.2) + 0.03 * torch.randn_like(pixels)


def digits_as_pngs() -> dict[str, bytes]:
    digits = load_digits()
    objects = {}
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        png = io.BytesIO()
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(png, "PNG")
        objects[f"{label}/{number}.png"] = png.getvalue()
    return objects


def train(loader: DataLoader[Any], epochs: int, before_step: Callable[[int], None]) -> torch.nn.Module:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    batches = (batch for _ in range(epochs) for batch in loader)
    with tqdm(batches, total=epochs * len(loader), unit="batch", mininterval=0.5) as progress:
        for step, (images, labels) in enumerate(progress):
            before_step(step)
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return model


@torch.no_grad()
def accuracy(model: torch.nn.Module, loader: DataLoader[Any]) -> float:
    return torch.cat([model(images).argmax(1) == labels for images, labels in loader]).float().mean().item()


def run(loader_class: type, endpoint: S3Endpoint, epochs: int, *, faults: bool, **options: Any) -> dict[str, Tensor]:
    """Train, test on the digits held out, and return the weights."""
    keys = list(endpoint.objects)

    def sabotage(step: int) -> None:
        if faults and step == KILL_AT_STEP:
            tqdm.write("   killing a worker")
            children = psutil.Process().children(recursive=True)
            next(child for child in children if child.name() == "pt_data_worker").kill()
        if faults and step == STALL_AT_STEP:
            tqdm.write("   stalling a response for ever")
            proxy.fail_next("stall")

    with FaultProxy(endpoint.port, **(NETWORK_FAULTS if faults else {})) as proxy:
        # These clients have botocore's own retries off: their jitter draws from `random`, as `augment` does.
        training = Digits(endpoint.client(proxy.port), keys[:1500], augment)
        held_out = Digits(endpoint.client(proxy.port), keys[1500:], to_tensor)
        workers = {"num_workers": WORKERS, "multiprocessing_context": "fork"}
        model = train(loader_class(training, batch_size=32, shuffle=True, **workers, **options), epochs, sabotage)
        print(f"   accuracy on {len(held_out)} held-out digits: {accuracy(model, loader_class(held_out, 64)):.1%}")
    print(f"   network faults: {', '.join(f'{count} {kind}' for kind, count in proxy.faults.items()) or 'none'}")
    return model.state_dict()


def read_stream(loader_class: type) -> bool:
    rows = [b"%099d" % row for row in range(100_000)]
    shards = {str(shard): b"\n".join(rows[shard::50]) for shard in range(50)}
    with S3Endpoint(shards, tls=True) as endpoint, FaultProxy(endpoint.port, cut=0.2, at="body") as proxy:
        loader = loader_class(ShuffledKeys(endpoint.client(proxy.port), list(shards)), 1000, num_workers=1)
        try:
            is_whole = sorted(row for batch in loader for row in batch) == rows
        except Exception as error:
            print(f"   torch's DataLoader FAILED: {type(error).__name__}")
            return False
    print(f"   resilient_loader's, after {proxy.faults['cut']} cuts, gave each row once: {'yes' if is_whole else 'NO'}")
    return is_whole


class Narrator:
    """Shows each restart, and the first retry of each kind. The log, silenced here, has more."""

    def __init__(self) -> None:
        self.retried: set[type] = set()

    def __call__(self, event: resilient_loader.Event) -> None:
        if event.kind == "retry" and type(event.error) in self.retried:
            return
        self.retried.add(type(event.error))
        summary, *stack = event.message.splitlines()
        tqdm.write("\n   ".join([f"   {event.kind}: {textwrap.shorten(summary, 150)}", *stack[:2]]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    epochs = parser.parse_args().epochs
    torch.set_num_threads(1)
    sys.stdout.reconfigure(line_buffering=True)
    logging.getLogger("resilient_loader").setLevel(logging.ERROR)
    with S3Endpoint(digits_as_pngs(), tls=True) as endpoint:
        print(f"{len(endpoint.objects):,} handwritten digits are PNG objects at {endpoint.url()}")

        print("\n1. torch's DataLoader, no faults")
        expected = run(DataLoader, endpoint, epochs, faults=False)

        print(f"\n2. torch's DataLoader, with {sum(NETWORK_FAULTS.values()):.0%} of responses reset, cut or garbled")
        try:
            run(DataLoader, endpoint, epochs, faults=True)
        except Exception as error:
            print(f"   FAILED: {textwrap.shorten(str(error).strip().splitlines()[-1], 150)}")

        print("\n3. resilient_loader's DataLoader, with the same faults, a killed worker and an unanswered request")
        options = {"on_event": Narrator()}
        weights = run(resilient_loader.DataLoader, endpoint, epochs, faults=True, **options)

    stats = resilient_loader.total_stats()
    print(f"   recovered: retries {stats.retries}, worker restarts {stats.restarts}")
    same = all(torch.equal(weights[name], expected[name]) for name in expected)
    print(f"\nFinal weights equal those of run 1, bit for bit: {'yes' if same else 'NO'}")

    print("\n4. A shuffled stream of 50 shards, with a fifth of the downloads cut short")
    read_stream(DataLoader)
    return 0 if read_stream(resilient_loader.DataLoader) and same else 1


if __name__ == "__main__":
    sys.exit(main())
