import pytest

from mtdist import ConfigError, load_config
from mtdist.checkpoint.file import Score
from mtdist.config.options import build
from mtdist.config.sections.optimization import OptimizationConfig
from mtdist.training.data import TrainingData
from mtdist.training.due_actions import find_stop_reason
from mtdist.training.optim.schedule import (
    compute_learning_rate,
    compute_rdrop_alpha,
    step_plateau_scheduler,
)
from mtdist.training.optim.warmup import choose_default_warmup
from mtdist.training.train_state import DefaultWarmup, TrainState
from tests.support.runs import assert_same_state, finish, inject, last_checkpoint, records


def rates(places, **options):
    config = build(OptimizationConfig, options)
    places = [place if isinstance(place, tuple) else (place, 1) for place in places]
    return [
        compute_learning_rate(config, TrainState(None, epoch, num_updates=done))
        for done, epoch in places
    ]


def test_inverse_sqrt():
    options = {"lr": 0.01, "warmup_updates": 100, "warmup_init_lr": 0.002}
    found = rates([0, 50, 100, 400], lr_scheduler="inverse_sqrt", **options)
    assert found == pytest.approx([0.002, 0.006, 0.01, 0.005])


def test_a_fixed_rate_warms_up_follows_its_list_and_anneals():
    places = [(0, 1), (3, 1), (9, 2), (9, 4), (9, 5), (9, 6)]
    found = rates(places, lr="0.4,0.2", warmup_updates=4, force_anneal=5, lr_shrink=0.5)
    assert found == pytest.approx([0.1, 0.4, 0.2, 0.2, 0.1, 0.05])


def test_cosine_with_growing_and_shrinking_periods():
    options = {"lr": 1, "min_lr": 0.2, "warmup_updates": 4, "lr_period_updates": 10}
    found = rates(
        [0, 2, 4, 9, 14, 24, 34], lr_scheduler="cosine", t_mult=2, lr_shrink=0.5, **options
    )
    assert found == pytest.approx([0.2, 0.6, 1, 0.6, 0.5, 0.3, 0.25])


def test_polynomial_decay():
    options = {"lr": 1, "warmup_updates": 4, "max_update": 14, "end_learning_rate": 0.2, "power": 2}
    found = rates([0, 1, 4, 9, 14, 99], lr_scheduler="polynomial_decay", **options)
    assert found == pytest.approx([0, 0.25, 1, 0.4, 0.2, 0.2])


def test_a_plateau_shrinks_the_rate_until_the_old_min_lr_stops_the_run():
    options = {"lr": 1, "lr_scheduler": "reduce_lr_on_plateau", "lr_patience": 1, "min_lr": 0.02}
    config, found = build(OptimizationConfig, options), []
    train_state = TrainState(None, num_updates=1)
    for loss in (5, 4, 3.9999, 4, 3, 3, 3):
        assert find_stop_reason(config, train_state) is None
        step_plateau_scheduler(config.schedule, train_state, Score("loss", loss, False, ""))
        found.append(compute_learning_rate(config, train_state))
    assert found == pytest.approx([1, 1, 1, 0.1, 0.1, 0.1, 0.01])
    assert "--stop-min-lr=0.02" in find_stop_reason(config, train_state)


@pytest.mark.parametrize("scheduler", ["cosine", "polynomial_decay"])
def test_a_decay_needs_a_length(scheduler):
    with pytest.raises(ConfigError, match="--max-update beyond the warm-up"):
        build(OptimizationConfig, {"lr_scheduler": scheduler})


def test_another_schedulers_flag_is_named():
    config = build(OptimizationConfig, {"lr_scheduler": "inverse_sqrt", "power": 2})
    assert config.schedule.unused_flags == ["--power"]


def test_a_trapezoid_ends_at_whichever_limit_is_nearer():
    options = {"lr": 1, "lr_scheduler": "trapezoid", "warmup_updates": 10, "lr_decay_share": 0.5}
    found = rates([0, 5, 10, 50, 75, 100, 120], max_update=100, **options)
    assert found == pytest.approx([0, 0.5, 1, 1, 0.5, 0, 0])
    config = build(OptimizationConfig, options | {"max_epoch": 4, "max_update": 1000})
    late_epoch = TrainState(None, epoch=4, epoch_fraction=0.5, num_updates=70)
    assert compute_learning_rate(config, late_epoch) == pytest.approx(0.25)
    assert compute_learning_rate(
        config, TrainState(None, epoch=1, num_updates=900)
    ) == pytest.approx(0.2)
    with pytest.raises(ConfigError, match="needs --max-epoch or --max-update"):
        rates([], **options)


@pytest.mark.parametrize(
    ("options", "updates"),
    [
        ({"max_update": 205}, 20),
        ({"max_update": 9}, 0),
        ({"max_update": 10**6}, 4000),
        ({"max_epoch": 10}, 15),  # an epoch has 15 micro-batches
        ({"max_epoch": 10**9}, 4000),
        ({"max_epoch": 10, "max_update": 50}, 5),
        ({"max_epoch": 10, "update_freq": 2}, 8),
        ({"max_epoch": 10, "distributed_world_size": 2}, 8),
        ({"max_epoch": 10, "update_freq": "1,15"}, 2),
        ({}, 150),
        ({"lr_scheduler": "fixed"}, 0),
        ({"warmup_updates": 0}, 0),
        ({"lr": "0.2,0.1"}, 0),
        ({"force_anneal": 3}, 0),
    ],
)
def test_the_default_warmup_takes_a_tenth_of_the_run(toy_bin, options, updates):
    data = TrainingData(
        load_config(data=toy_bin, batch_size=20, required_batch_size_multiple=1, **options)
    )
    assert choose_default_warmup(data, TrainState(data.plan(1))).updates == updates


def test_the_clock_hastens_only_a_warmup_that_would_outlast_a_tenth_of_the_time(toy_bin):
    data = TrainingData(load_config(data=toy_bin, lr=1, max_update=1000, stop_time_hours=1))
    warmup = choose_default_warmup(data, TrainState(data.plan(1)))

    def rate(done, seconds):
        train_state = TrainState(None, num_updates=done, seconds=seconds, default_warmup=warmup)
        return compute_learning_rate(data.config.optimization, train_state)

    assert [rate(9, 1), rate(9, 180), rate(89, 320)] == pytest.approx([0.1, 0.1, 0.9])
    assert [rate(9, 270), rate(9, 360), rate(9, 999)] == pytest.approx([0.5, 1, 1])


def test_the_default_warmup_does_not_trip_the_lowest_rate():
    config = build(OptimizationConfig, {"lr": 1, "stop_min_lr": 0.5})
    train_state = TrainState(None, num_updates=1, default_warmup=DefaultWarmup(100))
    assert compute_learning_rate(config, train_state) < 0.5
    assert find_stop_reason(config, train_state) is None


@pytest.mark.slow
def test_the_default_warmup_outlasts_a_restart_other_ranks_and_a_raised_limit(runs):
    runs.folder.joinpath("plain.yaml").write_text("lr-scheduler:\nwarmup-updates:\n")
    flags = ("--config", "plain.yaml", "--disable-validation", "--max-update", 0, "--max-epoch", 5)
    log = runs.alone(*flags, "--update-freq", 2).finish().stdout
    assert "warms up until update 4 and then stays at 0.005" in log
    found = [record["lr"] for record in records(runs.folder / "run", "train_inner")]
    assert found[:5] == pytest.approx([0.0025, 0.00375, 0.005, 0.005, 0.005])
    finish(runs.pair(*flags, env=(inject(step="sigterm", at_updates=[1]), None)), 143)
    finish(runs.pair(*flags, "--max-epoch", 50, "--max-update", 40))
    assert_same_state(runs.folder / "node1", runs.folder / "run")


@pytest.mark.parametrize(
    ("options", "last_update"),
    [
        ({"lr_scheduler": "polynomial_decay", "total_num_update": 7, "warmup_updates": 2}, 7),
        (
            {"lr_scheduler": "polynomial_decay", "total_num_update": 7, "end_learning_rate": 1e-6},
            None,
        ),
        ({"lr": "0.0,0.1,0.0,0.1,0.0"}, 20),
        ({"lr": 0}, 5),
        ({"lr": 1, "force_anneal": 2, "lr_shrink": 1e-4}, 15),
        ({"lr_scheduler": "cosine", "lr_period_updates": 3, "lr_shrink": 1e-4}, 9),
        ({"lr_scheduler": "cosine", "lr_period_updates": 3, "lr_shrink": 1}, None),
        ({"lr_scheduler": "inverse_sqrt"}, None),
    ],
)
def test_a_rate_that_is_0_for_good_ends_the_run(options, last_update):
    config = build(OptimizationConfig, options)

    def ends_after(update):
        epochs_done, place = divmod(update - 1, 5)
        train_state = TrainState(None, epochs_done + 1, place + 1, num_updates=update)
        return find_stop_reason(config, train_state, ends_epoch=place == 4)

    assert next(filter(ends_after, range(1, 100)), None) == last_update


def test_a_run_whose_rate_runs_out_in_an_epoch_validates_and_saves(in_process):
    flags = ("--lr-scheduler", "polynomial_decay", "--total-num-update", 7)
    assert "has reached 0 for good" in in_process.alone(*flags).finish().stdout
    best = last_checkpoint(in_process.folder / "run", "checkpoint_best")
    assert best.training.train_state["num_updates"] == 7


@pytest.mark.parametrize("metric", ["loss", "nll_loss", "ppl"])
def test_a_loss_is_never_maximised(metric):
    with pytest.raises(ConfigError, match=f"the worst {metric} as the best"):
        load_config(data=".", best_checkpoint_metric=metric, maximize_best_checkpoint_metric=True)


def test_a_run_with_no_limit_says_so_before_it_reads_its_data(in_process):
    in_process.data = "missing"
    assert "has no limit" in in_process.alone("--max-update", 0).finish(3).stdout
    assert (
        "has no limit" not in in_process.alone("--max-update", 0, "--patience", 2).finish(3).stdout
    )


@pytest.mark.parametrize(
    ("end", "alphas"), [({"max_update": 10}, [0, 0, 2, 2]), ({"patience": 3}, [2, 2, 2, 2])]
)
def test_r_drop_begins_late_only_in_a_run_whose_end_is_known(end, alphas):
    config = load_config(data=".", rdrop_alpha=2, rdrop_start=0.5, **end).optimization
    states = (TrainState(plan=None, num_updates=count) for count in (0, 4, 5, 9))
    assert [compute_rdrop_alpha(config, state) for state in states] == alphas


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("lr-shrink", 1e308),
        ("lr-period-updates", 1e-320),
        ("rdrop-alpha", 1e308),
        ("outer-lr", 1e308),
        ("fp16-init-scale", 1e308),
    ],
)
def test_a_value_that_would_overflow_is_refused(option, value):
    with pytest.raises(ConfigError, match=f"--{option}"):
        load_config(data=".", **{option.replace("-", "_"): value})
