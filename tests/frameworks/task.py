"""The data and the network that the training scripts share, and what they leave behind."""

import os
from pathlib import Path

import torch
from torch import nn

VOCABULARY, LENGTH = 16, 6


class Sentences(torch.utils.data.Dataset):
    """A sentence's label says whether its tokens are high ones. `seen` holds what was read."""

    def __init__(self, size, seed):
        generator = torch.Generator().manual_seed(seed)
        self.tokens = torch.randint(VOCABULARY, (size, LENGTH), generator=generator)
        self.labels = (self.tokens.float().mean(1) > (VOCABULARY - 1) / 2).long()
        self.seen = []

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        self.seen.append(int(index))
        return {"input_ids": self.tokens[index], "labels": self.labels[index]}


def datasets():
    """The ranks cannot share the second one evenly, so gathering its results takes padding."""
    return Sentences(64, seed=1), Sentences(21, seed=2)


def network():
    """It has buffers, which DistributedDataParallel broadcasts at every step."""
    layers = [nn.EmbeddingBag(VOCABULARY, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)]
    return nn.Sequential(*layers)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def report(folder, **results):
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "0")
    torch.save(results, Path(folder, f"rank{rank}.pt"))
