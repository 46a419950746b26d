"""Train a classifier on webdataset shards whose samples have a "png" and a "cls"."""

import argparse

import torch
import webdataset

from resilient_loader import DataLoader

SIZE = 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", help='such as "https://host/train-{000..146}.tar" or "pipe:gsutil cat gs://..."')
    parser.add_argument("--classes", type=int, default=10)
    arguments = parser.parse_args()

    # A broken download needs no seed. With one, the stream also finds its place again after a worker's death.
    dataset = webdataset.WebDataset(arguments.shards, shardshuffle=100, detshuffle=True, seed=0)
    dataset = dataset.shuffle(1000, seed=0).decode("torchl").to_tuple("png", "cls")
    loader = DataLoader(dataset, batch_size=32, num_workers=2)

    torch.manual_seed(0)
    model = torch.nn.Linear(SIZE * SIZE, arguments.classes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for images, labels in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images.flatten(1)), labels)
        loss.backward()
        optimizer.step()
    print(f"{loader.stats.samples} images, last loss {loss:.6f}, after {loader.stats.retries} retries")


if __name__ == "__main__":
    main()
