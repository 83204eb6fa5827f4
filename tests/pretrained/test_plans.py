"""A step keeps as much as fits the card, and every plan trains alike."""

import dataclasses
import tempfile
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from gpu import fused_paths

import sizes
from cards import products, traced_step
from helpers import assert_close, snapshot, train
from maxengine import Engine
from maxengine._host import out_of_memory, runner
from maxengine._host.runner import Runner
from maxengine._state.parts import Budget
from maxengine.post_training import DistillEngine, DPOEngine, SFTEngine
from maxengine.pretrained import LoRA, load
from maxengine.pretrained.model import device, remat
from maxengine.pretrained.model.remat import Plan
from tiny import tuned

PLACES = np.arange(150)[None]
BATCH = {"tokens": PLACES * 7 % 40, "loss_mask": PLACES > 0, "positions": PLACES % 90}


@pytest.fixture
def card(monkeypatch):
    """Makes models plan as for an accelerator. `card.plans` has those that were chosen."""
    Budget.of.cache_clear()
    card, choose = mock.Mock(plans=[], bytes=2**40), remat.choose

    def noted(*inputs):
        with mock.patch.object(device, "is_cpu", lambda: False):
            card.plans.append(choose(*inputs))
        return card.plans[-1]

    monkeypatch.setattr(remat, "choose", noted)
    monkeypatch.setattr(device, "memory", lambda: card.bytes)
    return card


def planned(size, **options):
    with tempfile.TemporaryDirectory() as folder:
        return load(sizes.written(size, folder), **options)


def lowered(build, tokens, *parts):
    rows = dict.fromkeys(["tokens", "loss_mask"], jax.ShapeDtypeStruct((1, tokens), np.int32))
    batch = dict.fromkeys(parts, rows) or rows
    nnx.eval_shape(build).lower(batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gib", "options", "tokens", "keeps", "has_tiles"),
    [
        (59, {}, 8192, "products", False),
        (59, {}, 32_768, "mixed", False),
        (59, {"remat": True}, 8192, "inputs", False),
        (18, {"quantize": "nf4"}, 8192, "mixed", False),
        (18, {"quantize": "nf4"}, 16_384, "inputs", True),
        (18, {"quantize": "nf4"}, 32_768, "offload", True),
    ],
)
def test_an_8b_gets_the_fastest_plan_that_fits(
    card, warnings_of, gib, options, tokens, keeps, has_tiles
):
    card.bytes = gib << 30
    lowered(lambda: SFTEngine(planned("8B", lora=LoRA(32), **options), optax.adamw(1e-4)), tokens)
    assert {(x.keeps, x.tile > 0) for x in card.plans} == {(keeps, has_tiles)}
    is_news = keeps != "products" and "remat" not in options
    assert ["To fit a device" in x for x in warnings_of()] == [True] * is_news


@pytest.mark.slow
def test_a_teacher_takes_room_and_a_reference_that_shares_the_base_does_not(card):
    def student():
        return planned("1B", lora=LoRA(32)), optax.adamw(1e-4)

    card.bytes = 22 << 30
    lowered(lambda: DPOEngine(*student()), 8192, "chosen", "rejected")
    budgets, card.plans[:] = [x.keeps for x in card.plans], []
    lowered(lambda: SFTEngine(*student()), 8192)
    assert card.plans.pop().keeps == "products" and set(budgets) <= {"products", "mixed"}
    lowered(lambda: DistillEngine(*student(), teacher=planned("8B")), 8192)
    assert card.plans[0].keeps != "products"


def trained(family, cls=SFTEngine, **options):
    model = tuned(family, **options)
    losses = train(cls(model, optax.sgd(0.3), check_model=False), [BATCH] * 2)
    return snapshot(model, model.trainable) | {"loss": np.asarray(losses[-1].loss)}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4_moe", "qwen3_5_moe"])
def test_every_plan_trains_as_keeping_everything_does(family, monkeypatch):
    expected = trained(family, remat=False)
    for plan in Plan("products"), Plan("mixed"), Plan("inputs"), Plan("offload", tile=1):
        monkeypatch.setattr(remat, "choose", lambda *_, plan=plan: plan)
        assert_close(trained(family), expected, 1e-4)


def test_each_plan_computes_more_again_than_the_one_before(monkeypatch):
    flops = []
    for keeps in "everything", "products", "mixed", "inputs":
        monkeypatch.setattr(remat, "choose", lambda *_, keeps=keeps: Plan(keeps))
        engine = SFTEngine(tuned(), optax.sgd(0.1), check_model=False)
        rows = dict.fromkeys(["tokens", "loss_mask"], np.ones((1, 600), np.int32))
        flops.append(products(traced_step(engine, rows)).total())
    assert flops[0] <= flops[1] < 1.02 * flops[0] < flops[2] < flops[3]


@pytest.mark.slow
def test_a_step_that_does_not_fit_after_all_takes_the_next_plan(card, monkeypatch):
    def engine():
        return SFTEngine(tuned(), optax.sgd(0.3), check_model=False)

    rows = dict.fromkeys(["tokens", "loss_mask"], np.arange(64 * 16).reshape(64, 16) % 40)
    roomy, tight = engine(), engine()
    needed = roomy.memory_report(rows)["total"]
    assert set(card.plans) == {Plan("products")}
    monkeypatch.setattr(out_of_memory, "card_memory", lambda _: needed * 0.99 + 2**28)
    card.plans.clear()
    losses = [float(x.train_step(rows).loss) for _ in range(2) for x in (tight, roomy)]
    assert losses[::2] == pytest.approx(losses[1::2], rel=1e-5) and Plan("mixed") in card.plans
    assert tight.memory_report(rows)["total"] < needed


@pytest.mark.slow
def test_the_last_plan_is_run_even_if_it_does_not_fit(card, monkeypatch):
    monkeypatch.setattr(out_of_memory, "card_memory", lambda _: 1)
    monkeypatch.setattr(remat, "plans_for", lambda _: [Plan("mixed"), Plan("inputs")])
    assert SFTEngine(tuned(), optax.sgd(0.3), check_model=False).train_step(BATCH).step == 1
    assert card.plans[-2:] == [Plan("mixed"), Plan("inputs")]


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["compile", "launch"])
def test_running_out_of_memory_before_anything_changed_takes_the_next_plan(
    card, monkeypatch, stage
):
    engine, other = (SFTEngine(tuned(), optax.sgd(0.3), check_model=False) for _ in range(2))
    engine.eval_step(BATCH)
    expected = [float(other.train_step(BATCH).loss) for _ in range(2)]
    owner, name = (jax.stages.Lowered, "compile") if stage == "compile" else (Runner, "_call")
    real, errors = getattr(owner, name), [jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9GiB")]

    def failing_once(*inputs):
        if errors:
            raise errors.pop()
        return real(*inputs)

    monkeypatch.setattr(owner, name, failing_once)
    assert [float(engine.train_step(BATCH).loss) for _ in range(2)] == pytest.approx(expected)
    assert card.plans[-1] == Plan("mixed") and engine.step[...] == 2


@pytest.mark.slow
def test_a_report_leaves_a_compiled_step_as_it_is_and_equal_programs_compile_once(
    card, monkeypatch
):
    engine = SFTEngine(tuned(), optax.sgd(0.3), check_model=False)
    engine.train_step(BATCH)
    monkeypatch.setattr(out_of_memory, "card_memory", lambda _: 1)
    engine.memory_report(BATCH)
    assert set(card.plans) == {Plan("products")}
    with mock.patch.object(runner, "fits", wraps=runner.fits) as fits:
        engine.eval_step(BATCH)
    assert len(set(card.plans)) == 8 and fits.call_count <= 2


def test_the_last_plan_makes_no_copy_of_the_weights(monkeypatch):
    with mock.patch.object(device, "is_cpu", lambda: False):
        *_, before, last = remat.plans_for(None)
    model, counts = tuned("qwen3_moe", dtype="bfloat16"), []
    for plan in before, last:
        monkeypatch.setattr(remat, "choose", lambda *_, plan=plan: plan)
        with fused_paths() as taken:
            jax.eval_shape(model, np.ones((1, 200), int))
        counts.append(len(taken))
    assert counts == [4, 2]  # Attention's two kernels stay.


def test_a_model_with_no_plans_is_traced_once(monkeypatch):
    monkeypatch.setattr(out_of_memory, "card_memory", lambda _: 1)
    loss = mock.Mock(side_effect=lambda model, x: model(x).sum())
    engine = Engine(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optax.sgd(0.1), lambda *x: loss(*x))
    engine.memory_report(np.ones((2, 1), "f4"))
    assert loss.call_count == 1


def test_what_else_is_on_the_card_counts(monkeypatch):
    @dataclasses.dataclass
    class Sizes:
        argument_size_in_bytes = temp_size_in_bytes = 4 << 30
        output_size_in_bytes = alias_size_in_bytes = 0

    here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    for in_use, expected in (4, True), (6, False):
        statistics = {"bytes_limit": 10 << 30, "bytes_in_use": in_use << 30}
        monkeypatch.setattr(out_of_memory, "_statistics", lambda _, x=statistics: x)
        assert out_of_memory.fits(mock.Mock(memory_analysis=Sizes), here, 5 << 30) == expected


@pytest.mark.slow
def test_a_base_that_a_reference_shares_is_counted_once(card, monkeypatch):
    engine = DPOEngine(tuned(), optax.sgd(0.3), check_model=False)
    batch = {x: {"tokens": PLACES % 40, "loss_mask": PLACES > 0} for x in ("chosen", "rejected")}
    base = sum(x.nbytes for x in jax.tree.leaves(nnx.state(engine.model)))
    needed = engine.memory_report(batch)["total"]
    monkeypatch.setattr(out_of_memory, "card_memory", lambda _: needed + base // 2 + 2**28)
    engine.train_step(batch)
    assert set(card.plans) == {Plan("products")}


def test_a_card_that_the_state_nearly_fills_starts_with_the_last_plan(card):
    card.bytes, widths = 18 << 30, remat.Widths(4096, 2**17, 2**17, 2**20, 2**19, 2**14, 2**14, 1)
    full, long = (8100, 2, Budget(int(16.2 * 2**30))), (2**17, 2, Budget(7 << 30))
    assert [remat.choose(None, widths, *x).copies_weights for x in (full, long)] == [False, True]


@pytest.mark.slow
def test_a_block_of_six_layers_starts_with_tiles_that_split_its_row(card):
    card.bytes, options = 18 << 30, {"lora": LoRA(32), "quantize": "nf4"}
    lowered(lambda: SFTEngine(planned("Gemma-4-E4B", **options), optax.adamw(1e-4)), 8192)
    assert set(card.plans) == {Plan("inputs", 2**25)}  # Each plan before it takes over 17.9 GiB.
