"""The examples run as a user would run them, and print what they should."""

import io
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from PIL import Image

from examples.s3_endpoint import S3Endpoint
from resilient_loader.testing import FaultProxy
from tests.support.faults import CHECKOUT
from tests.support.file_server import FileServer, cut, status


def output_of(example, *args, env=None):
    command = [sys.executable, CHECKOUT / "examples" / example, *args]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def as_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels.numpy()).save(file, "PNG")
    return file.getvalue()


def environment_for(endpoint_url):
    """Points a plain `boto3.client("s3")` at a loopback endpoint, whatever the developer has configured."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    return inherited | {
        "AWS_ENDPOINT_URL": endpoint_url,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }


@pytest.mark.slow
def test_s3_images_are_all_right_after_retries(tmp_path):
    from examples.s3_images import augment, train

    originals = torch.randint(256, (128, 32, 32, 3), dtype=torch.uint8)
    objects = {f"train/{n // 32}/{n:03}.png": as_png(pixels) for n, pixels in enumerate(originals)}
    objects |= {"train/README": b"not an image", "test/0/0.png": b"another prefix"}
    with S3Endpoint(objects, latency=0.02) as endpoint, FaultProxy(endpoint.port, reset=0.03, cut=0.03) as proxy:
        arguments = [endpoint.bucket, "--prefix", "train/", "--output", tmp_path / "weights.pt"]
        threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}  # The weights' last bits depend on it.
        output = output_of("s3_images.py", *arguments, env=environment_for(endpoint.url(proxy.port)) | threads)
    assert re.fullmatch(r"128 images after [1-9]\d* retries\n", output)

    class InMemory:
        def __len__(self):
            return len(originals)

        def __getitem__(self, index):
            return augment(originals[index] / 255), index // 32

    faultless = torch.utils.data.DataLoader(InMemory(), 16, True, num_workers=2, multiprocessing_context="fork")
    expected = train(faultless, classes=4).state_dict()
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_hugging_face_stream_resumes_to_the_weights_of_an_unbroken_run(tmp_path, monkeypatch):
    from examples import hugging_face_stream as recipe

    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    folder, checkpoint = tmp_path / "corpus", tmp_path / "checkpoint.pt"
    folder.mkdir()
    for shard in range(4):
        rows = (json.dumps({"text": f"row {row} of shard {shard}"}) for row in range(40))
        (folder / f"train-{shard}.jsonl").write_text("\n".join(rows))

    assert output_of("hugging_face_stream.py", folder, checkpoint, "--steps", "27") == ""
    resumed = output_of("hugging_face_stream.py", folder, checkpoint)
    assert resumed == "resuming in epoch 1, after step 25\nfinished after step 40\n"

    model, optimizer = recipe.make_model()
    stream = recipe.open_stream(str(folder))
    for epoch in range(recipe.EPOCHS):
        stream.set_epoch(epoch)
        for batch in torch.utils.data.DataLoader(stream, batch_size=8, num_workers=2):
            recipe.train_step(model, optimizer, batch["tokens"])
    assert torch.equal(torch.load(checkpoint)["model"]["weight"], model.weight)


@pytest.mark.slow
def test_webdataset_ends_with_the_loss_of_a_faultless_run():
    from webdataset import TarWriter

    shards = {}
    for shard, images in enumerate(torch.randint(256, (4, 64, 8, 8), dtype=torch.uint8)):
        with TarWriter(file := io.BytesIO()) as writer:
            for number, pixels in enumerate(images):
                writer.write({"__key__": f"{shard}-{number}", "png": as_png(pixels), "cls": number % 10})
        shards[f"{shard}.tar"] = file.getvalue()
    with FileServer(shards, {"1.tar": [cut(50_000)], "2.tar": [status(503), cut(9000)]}) as server:
        faulty, faultless = (output_of("webdataset_shards.py", server.url + "/{0..3}.tar") for _ in range(2))
    assert faultless.startswith("256 images") and faulty == faultless.replace(
        "after 0", "after 2"
    )  # curl retries the 503.


@pytest.mark.slow
def test_evaluation_is_exact_with_skip_and_spoiled_by_replace():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    means = [images[:1500][labels[:1500] == digit].mean(0) for digit in range(10)]
    readable = [1500 + index for index in range(297) if index not in (17, 100, 296)]
    right = [min(range(10), key=lambda digit: ((images[n] - means[digit]) ** 2).sum()) == labels[n] for n in readable]
    truth = f"{sum(right) / len(right):.2%}"

    output = output_of("evaluation.py")
    replaced, raised, skipped = output.splitlines()
    assert re.fullmatch(r"replace: (\S+) of 297 samples, but only 294 different ones", replaced)[1] != truth
    assert raised.startswith("raise: EOFError")
    assert skipped == f"skip: {truth} of 294 samples, without 17.npy, 100.npy, 296.npy"
    assert output in (CHECKOUT / "docs" / "recipes.md").read_text()


@pytest.mark.slow
def test_zip_archive_loses_only_its_broken_member():
    assert output_of("zip_archive.py") == "1001 arrays, replaced ['broken.npy']; all others right: True\n"


@pytest.mark.slow
def test_accelerate_fits_the_line_after_retries():
    assert re.fullmatch(r"y = 3\.0x \+ 1\.0, after [1-9]\d* retries\n", output_of("accelerate_prepare.py"))


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_demo_ends_with_the_weights_of_a_faultless_run_where_torch_fails():
    heading, faultless, torchs, ours, verdict, stream = output_of("demo.py", "--epochs", "1").split("\n\n")
    assert heading.startswith("1,797 handwritten digits are PNG objects at https://")
    accuracy = re.search(r"accuracy on 297 held-out digits: (\d+)\.\d%", faultless)
    assert int(accuracy[1]) >= 70
    assert "FAILED" in torchs
    assert accuracy[0] in ours
    assert re.search(r"recovered: retries [1-9]\d*, worker restarts [1-9]", ours)
    assert verdict == "Final weights equal those of run 1, bit for bit: yes"
    assert "FAILED" in stream and stream.endswith("gave each row once: yes\n")
