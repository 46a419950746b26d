"""Train on a Hugging Face stream with a "text" column. Run it again and it goes on from its last checkpoint."""

import argparse
from pathlib import Path

import datasets
import torch

from resilient_loader import StatefulDataLoader

EPOCHS = 2
LENGTH = 32
SAVE_EVERY = 5


def tokenize(row):
    return {"tokens": torch.tensor(list(row["text"].encode()[:LENGTH].ljust(LENGTH)))}


def open_stream(path):
    stream = datasets.load_dataset(path, split="train", streaming=True).select_columns("text")
    # The seed makes the stream repeat itself, which lets the loader find its place again.
    return stream.shuffle(seed=0, buffer_size=20).map(tokenize, remove_columns="text")


def make_model():
    """Predicts each byte from the one before it."""
    torch.manual_seed(0)
    model = torch.nn.Embedding(256, 256)
    return model, torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)


def train_step(model, optimizer, tokens):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="a name on the Hub, or a folder of JSON Lines or Parquet files")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, help="stop after this many steps in all, as if preempted")
    arguments = parser.parse_args()

    model, optimizer = make_model()
    stream = open_stream(arguments.dataset)
    loader = StatefulDataLoader(stream, batch_size=8, num_workers=2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    def save(epoch, step):
        state = {name: part.state_dict() for name, part in parts.items()}
        partial = arguments.checkpoint.with_suffix(".partial")
        torch.save({**state, "epoch": epoch, "step": step}, partial)
        partial.replace(arguments.checkpoint)  # A kill during the write leaves the previous checkpoint whole.

    first_epoch = step = 0
    if arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        first_epoch, step = saved["epoch"], saved["step"]
        print(f"resuming in epoch {first_epoch}, after step {step}")

    for epoch in range(first_epoch, EPOCHS):
        stream.set_epoch(epoch)
        for batch in loader:
            train_step(model, optimizer, batch["tokens"])
            step += 1
            if step % SAVE_EVERY == 0:
                save(epoch, step)
            if step == arguments.steps:
                return
        save(epoch + 1, step)
    print(f"finished after step {step}")


if __name__ == "__main__":
    main()
