"""What the loaders read. Each sample's last field is its index.

This file must not import torch: Grain's workers are spawned, and would pay for an import that they do not need.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import io
import os
import random
import zipfile
from collections.abc import Callable
from typing import Any, Literal, Protocol

import numpy as np
import urllib3
from PIL import Image, ImageEnhance

Convert = Callable[[np.ndarray], Any]
"""Turns an array into the type that a loader collates best."""

Opening = Literal["once", "per worker", "per sample"]

CLASSES = 6
HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None


def payload(index: int) -> bytes:
    return hashlib.shake_128(b"%d" % index).digest(4096)


class Samples:
    def __init__(self, size: int, convert: Convert) -> None:
        self.size, self.convert = size, convert

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError


class Rows(Samples):
    def __init__(self, size: int, convert: Convert) -> None:
        super().__init__(size, convert)
        self.features = convert(np.random.default_rng(0).random((size, 32), dtype=np.float32))
        self.labels = convert(np.arange(size))

    def __getitem__(self, index: int) -> Any:
        return self.features[index], self.labels[index]


class Tokens(Samples):
    def __init__(self, size: int, convert: Convert) -> None:
        super().__init__(size, convert)
        texts = np.random.default_rng(0).integers(50_000, size=(251, 4, 512))
        names = ("input_ids", "attention_mask", "position_ids", "labels")
        self.texts = [dict(zip(names, map(convert, text), strict=True)) for text in texts]

    def __getitem__(self, index: int) -> Any:
        return {**self.texts[index % len(self.texts)], "index": index}


class Images(Samples):
    def __init__(self, size: int, convert: Convert) -> None:
        super().__init__(size, convert)
        generator = np.random.default_rng(0)
        self.images = [convert(generator.random((3, 224, 224), dtype=np.float32)) for _ in range(7)]

    def __getitem__(self, index: int) -> Any:
        return self.images[index % len(self.images)], index


class Jpegs(Samples):
    """The crop follows from the index, so that every loader must give the same bytes."""

    def __init__(self, size: int, convert: Convert) -> None:
        super().__init__(size, convert)
        generator = np.random.default_rng(0)
        self.files = []
        for _ in range(7):
            blotches = Image.fromarray(generator.integers(256, size=(24, 32, 3), dtype=np.uint8))
            blotches.resize((500, 375), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
            self.files.append(file.getvalue())

    def __getitem__(self, index: int) -> Any:
        left, top = index % 276, index % 151
        crop = Image.open(io.BytesIO(self.files[index % len(self.files)])).crop((left, top, left + 224, top + 224))
        pixels = np.asarray(crop).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels /= 255
        return self.convert(pixels), index


def write_image_folder(root: str) -> list[tuple[str, int]]:
    """JPEGs of 500 x 375 in a folder for each class, which has a tint of its own. Returns the paths and labels."""
    generator, files = np.random.default_rng(0), []
    for number in range(20 * CLASSES):
        label = number % CLASSES
        tint = 64 * np.array([(label + 1) >> channel & 1 for channel in range(3)])
        pixels = (generator.integers(192, size=(48, 64, 3)) + tint).astype(np.uint8)
        os.makedirs(folder := os.path.join(root, f"class{label}"), exist_ok=True)
        files.append((os.path.join(folder, f"{number}.jpg"), label))
        Image.fromarray(pixels).resize((500, 375), Image.Resampling.BICUBIC).save(files[-1][0], quality=90)
    return files


class ImageFolder(Samples):
    """A random resized crop, a flip, colour jitter and normalisation: by torchvision if it is there, else by Pillow.

    The draws follow from the index, so that every loader must give the same bytes.
    """

    def __init__(self, size: int, convert: Convert, *, files: list[tuple[str, int]]) -> None:
        super().__init__(size, convert)
        self.files = files

    def __getitem__(self, index: int) -> Any:
        (path, label), rng = self.files[index % len(self.files)], random.Random(index)
        with Image.open(path) as file:
            image = file.convert("RGB")
        width, height = (round(side * rng.uniform(0.4, 1)) for side in image.size)
        left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
        flips, factors = rng.random() < 0.5, [rng.uniform(0.8, 1.2) for _ in range(3)]
        augment = _by_torchvision if HAS_TORCHVISION else _by_pillow
        return self.convert(augment(image, (top, left, height, width), flips, factors)), label, index


def _by_torchvision(image: Image.Image, box: tuple[int, ...], flips: bool, factors: list[float]) -> Any:
    from torchvision.transforms.v2 import functional

    image = functional.resized_crop(image, *box, size=[224, 224])
    image = functional.horizontal_flip(image) if flips else image
    adjustments = functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation
    for adjust, factor in zip(adjustments, factors, strict=True):
        image = adjust(image, factor)
    return functional.normalize(functional.pil_to_tensor(image) / 255, [0.45] * 3, [0.225] * 3).contiguous().numpy()


def _by_pillow(image: Image.Image, box: tuple[int, ...], flips: bool, factors: list[float]) -> Any:
    top, left, height, width = box
    image = image.crop((left, top, left + width, top + height)).resize((224, 224), Image.Resampling.BILINEAR)
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flips else image
    for enhance, factor in zip(
        (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), factors, strict=True
    ):
        image = enhance(image).enhance(factor)
    return (np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C") / 255 - 0.45) / 0.225


class Strings(Samples):
    """Reads from all over a list. Each read changes a reference count, so a forked worker copies that page."""

    def __init__(self, size: int, convert: Convert, *, paths: list[str]) -> None:
        super().__init__(size, convert)
        self.paths = paths

    def __getitem__(self, index: int) -> Any:
        return int(self.paths[index * 7_368_787 % len(self.paths)][-12:-4]), index


class Signed(Samples):
    """Each sample names the process that made it."""

    def __getitem__(self, index: int) -> Any:
        return os.getpid(), index


class Store(Protocol):
    def open(self) -> Any: ...
    def read(self, handle: Any, index: int) -> bytes: ...


class Website:
    def __init__(self, port: int, ca_file: str, delay_ms: int, tail_ms: int = 0) -> None:
        self.url, self.ca_file = f"https://127.0.0.1:{port}/{delay_ms}/{tail_ms}", ca_file

    def open(self) -> urllib3.PoolManager:
        return urllib3.PoolManager(ca_certs=self.ca_file, maxsize=128, retries=False)

    def read(self, handle: urllib3.PoolManager, index: int) -> bytes:
        return handle.request("GET", f"{self.url}/{index}").data


class Archive:
    def __init__(self, path: str, members: int) -> None:
        self.path, self.members = path, members
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for index in range(members):
                archive.writestr(f"{index}.bin", payload(index))

    def open(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self.path)

    def read(self, handle: zipfile.ZipFile, index: int) -> bytes:
        return handle.read(f"{index % self.members}.bin")


class Objects(Samples):
    """Opened "once", it holds a handle that the parent has used, which torch's workers cannot share safely."""

    def __init__(self, size: int, convert: Convert, *, store: Store, opening: Opening = "once") -> None:
        super().__init__(size, convert)
        self.store, self.opening = store, opening
        if opening == "once":
            store.read(self.handle, 0)

    @functools.cached_property
    def handle(self) -> Any:
        return self.store.open()

    def __getitem__(self, index: int) -> Any:
        with self.store.open() if self.opening == "per sample" else contextlib.nullcontext(self.handle) as handle:
            data = self.store.read(handle, index)
        return self.convert(np.frombuffer(data, np.uint8).copy()), index
