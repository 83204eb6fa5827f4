"""Random forests, and the separate rows that they stand for."""

import numpy as np


def random_parents(rng, length, forks):
    """Returns one row in depth-first order. With chance `forks`, a token goes back up its text."""
    parents, path = [], []
    for place in range(length):
        if rng.random() < forks:
            del path[rng.integers(len(path) + 1) if rng.random() < 0.8 else 0 :]
        parents.append(path[-1] if path else -1)
        path.append(place)
    return np.array(parents, np.int32)


def text_of(parents, place):
    """Returns the places of a token's own text, up to that token."""
    places = [place]
    while parents[places[-1]] >= 0:
        places.append(parents[places[-1]])
    return places[::-1]


def separate_rows(batch):
    """Returns the ids and the mask of each leaf's text. A token is learned in the first with it."""
    if "parents" not in batch:
        places = np.arange(batch["tokens"].shape[1])
        batch = batch | {"parents": np.where(batch["positions"] > 0, places - 1, -1)}
    rows = []
    for tokens, mask, parents in zip(
        *map(batch.get, ["tokens", "loss_mask", "parents"]), strict=True
    ):
        mask = mask & (parents >= 0)
        for leaf in np.setdiff1d(np.flatnonzero(parents >= 0), parents):
            places = text_of(parents, leaf)
            if mask[places].any():
                rows.append((tokens[places], mask[places]))
                mask[places] = False
    return rows


def as_batch(rows, count, length):
    batch = {"tokens": np.zeros((count, length), int), "loss_mask": np.zeros((count, length), bool)}
    for index, (tokens, mask) in enumerate(rows):
        batch["tokens"][index, : len(tokens)], batch["loss_mask"][index, : len(tokens)] = (
            tokens,
            mask,
        )
    return batch
