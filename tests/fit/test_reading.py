"""A run's table and its default plot."""

import numpy as np

from maxengine import History


def history_of(steps, **columns):
    history = History()
    for index in range(steps):
        row = {"step": index + 1, "loss": 9.0 if index == 1 else index, "grad_norm": 1.0}
        row |= {"clip_scale": 1.0, "weight": 1.0, "skipped": index == 1, "skip_reason": index == 1}
        history._records[0].append(row | {name: x[index] for name, x in columns.items()})
    return history


def test_print_gives_means_over_spans_without_the_skipped_steps():
    held_out = np.where(np.arange(12) % 6 == 5, 0.25, np.nan)
    columns = {"eval/loss": held_out, "eval/kl": np.full(12, np.nan)}
    assert str(history_of(12, **columns)).splitlines() == [
        "step       1-2  3-4   5-6  7-8  9-10  11-12",
        "loss         0  2.5   4.5  6.5   8.5   10.5",
        "eval/loss            0.25              0.25",
        "steps: 12; skipped: 1 NONFINITE",
    ]
    assert len(str(history_of(5000)).splitlines()) == 3 and str(History()) == repr(History())


def test_the_plot_of_an_rl_run_has_each_reward_and_whole_steps():
    names = "reward", "reward/right", "eval/reward/right", "answer_length", "entropy", "kl", "lag"
    columns = dict.fromkeys(names, (1.0, 2.0, 3.0)) | {"eval/entropy": [np.nan] * 3}
    history = history_of(3, **columns)
    panels = history.plot().axes
    titles = ["reward", "reward/right", "answer length", "entropy", "KL", "gradient norm"]
    assert [x.get_ylabel() for x in panels] == titles
    assert "held-out reward/right" in [line.get_label() for line in panels[1].lines]
    assert "held-out entropy" not in [line.get_label() for line in panels[3].lines]
    assert all(tick == int(tick) for tick in panels[-1].get_xticks())
    history.plot(axes=panels[:2], label="again")
    assert panels[1].get_ylabel() == "gradient norm"
