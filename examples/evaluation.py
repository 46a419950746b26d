"""Measure a classifier's accuracy on a test set in which three files are corrupt, under each `on_error`."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

from resilient_loader import DataLoader

CORRUPT = [17, 100, 296]


class TestSet(torch.utils.data.Dataset):
    def __init__(self, files, labels):
        self.files, self.labels = files, labels

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return index, np.load(self.files[index]), self.labels[index]  # The index tells which samples arrived.


def score(model, dataset, on_error):
    """An (index, is right) pair for each sample that the loader delivers."""
    loader = DataLoader(dataset, batch_size=8, num_workers=2, on_error=on_error)
    pairs = []
    for indices, images, labels in loader:
        pairs += zip(indices.tolist(), (model(images) == labels).tolist(), strict=True)
    return pairs


def evaluate(model, dataset):
    # Wrong: the count looks complete, but other samples were scored twice in the place of the corrupt ones.
    pairs = score(model, dataset, "replace")
    accuracy = sum(right for _, right in pairs) / len(pairs)
    print(f"replace: {accuracy:.2%} of {len(pairs)} samples, but only {len(dict(pairs))} different ones")

    # Right, if the figure must cover the whole set: the default gives no figure until the files are repaired.
    try:
        score(model, dataset, "raise")
    except EOFError as error:
        print(f"raise: {error!r}")

    # Right, if a figure for the readable part will do: count each index once, and report those that are missing.
    seen = dict(score(model, dataset, "skip"))
    lost = [file.name for index, file in enumerate(dataset.files) if index not in seen]
    print(f"skip: {sum(seen.values()) / len(seen):.2%} of {len(seen)} samples, without {', '.join(lost)}")


def main():
    images, labels = load_digits(return_X_y=True)
    means = torch.tensor(np.stack([images[:1500][labels[:1500] == digit].mean(0) for digit in range(10)]))
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{index}.npy") for index in range(len(images) - 1500)]
        for file, image in zip(files, images[1500:], strict=True):
            np.save(file, image)
        for index in CORRUPT:
            files[index].write_bytes(b"")
        evaluate(lambda batch: torch.cdist(batch, means).argmin(1), TestSet(files, labels[1500:]))


if __name__ == "__main__":
    main()
