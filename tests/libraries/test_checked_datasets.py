"""`check` on real datasets: no false alarm, and a corrupt file by its name."""

import datasets
import h5py
import numpy as np
import pytest
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset, random_split

from resilient_loader.diagnostics.check import check
from tests.support.faults import Indexed

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def tensors(folder):
    return TensorDataset(torch.rand(96, 3), torch.arange(96) % 2)


def images(folder):
    paths = [folder / f"{index}.png" for index in range(96)]
    for index, path in enumerate(paths):
        Image.new("RGB", (8, 8), (index, 0, 0)).save(path)
    return Indexed(96, lambda index: (np.array(Image.open(paths[index])) * np.random.rand(), index % 2))


def table(folder):
    datasets.Dataset.from_dict({"x": np.arange(96 * 2).reshape(96, 2), "text": ["a"] * 96}).save_to_disk(folder)
    return datasets.load_from_disk(folder).with_format("torch")


def table_stream(folder):
    return table(folder).to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=10)


def shards(folder):
    for shard in range(4):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for index in range(24):
                writer.write({"__key__": str(index), "npy": np.full(3, 24 * shard + index), "cls": index % 2})
    pipeline = webdataset.WebDataset(str(folder / "{0..3}.tar"), shardshuffle=False)
    return pipeline.shuffle(10).decode().to_tuple("npy", "cls")


def hdf5(folder):
    with h5py.File(folder / "data.h5", "w") as file:
        file["x"] = np.random.rand(96, 4)
    dataset = Indexed(96, lambda index: dataset.rows[index])
    dataset.rows = h5py.File(folder / "data.h5")["x"]
    return dataset


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [tensors, images, table, table_stream, shards, hdf5])
def test_a_healthy_dataset_is_ok(make, workers, tmp_path, caplog):
    report = check(DataLoader(make(tmp_path), 8, num_workers=workers))
    assert report.ok and report.samples == 96 and not (report.unseen or caplog.records), report
    expected = {table_stream: ["needs a replay"], shards: ["cannot be resumed exactly"]}.get(make, [])
    assert all(text in warning for text, warning in zip(expected, report.warnings, strict=True))
    assert not any(holding.remedy for holding in report.holdings), report


def test_corrupt_and_grey_images_are_named_by_their_files(tmp_path):
    train, _ = random_split(images(tmp_path), [96, 0])
    for index in (7, 8):
        (tmp_path / f"{index}.png").write_bytes(b"not an image")
    Image.new("L", (8, 8)).save(tmp_path / "30.png")
    report = check(DataLoader(train, 8, shuffle=True, num_workers=2))
    files = [sorted(failure.name.rpartition("opened ")[2] for failure in group) for group in report.causes]
    assert files == [[f"'{tmp_path}/{index}.png')" for index in group] for group in ([7, 8], [30])]
