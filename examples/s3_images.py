"""Train a classifier on the images in an S3 bucket, whose keys end in CLASS/NAME.jpg or CLASS/NAME.png."""

import argparse
import io
from pathlib import PurePosixPath

import boto3
import numpy as np
import torch
from botocore.config import Config
from PIL import Image

from resilient_loader import DataLoader, ordered

SIZE = 32


@ordered  # The downloads end in any order, but the random flips are drawn in the order of the samples.
def augment(pixels):
    return pixels.flip(1) if torch.rand(()) < 0.5 else pixels


class Images(torch.utils.data.Dataset):
    def __init__(self, client, bucket, prefix):
        self.client, self.bucket = client, bucket
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        keys = (item["Key"] for page in pages for item in page.get("Contents", []))
        self.keys = [key for key in keys if key.lower().endswith((".jpg", ".jpeg", ".png"))]
        folders = [PurePosixPath(key).parent.name for key in self.keys]
        self.classes, self.labels = np.unique(folders, return_inverse=True)

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        data = self.client.get_object(Bucket=self.bucket, Key=self.keys[index])["Body"].read()
        image = Image.open(io.BytesIO(data)).convert("RGB").resize((SIZE, SIZE))
        return augment(torch.from_numpy(np.array(image)) / 255), self.labels[index]


def train(loader, classes):
    torch.manual_seed(0)
    model = torch.nn.Linear(SIZE * SIZE * 3, classes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for images, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images.flatten(1)), labels).backward()
        optimizer.step()
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bucket")
    parser.add_argument("--prefix", default="", help="read only the keys that begin so")
    parser.add_argument("--output", default="weights.pt")
    arguments = parser.parse_args()

    # The loader retries, so botocore need not. Its retries draw from `random`, which would change augmentations.
    client = boto3.client("s3", config=Config(retries={"total_max_attempts": 1}))
    dataset = Images(client, arguments.bucket, arguments.prefix)
    loader = DataLoader(dataset, batch_size=16, shuffle=True, num_workers=2, concurrency=8)
    torch.save(train(loader, len(dataset.classes)).state_dict(), arguments.output)
    print(f"{loader.stats.samples} images after {loader.stats.retries} retries")


if __name__ == "__main__":
    main()
