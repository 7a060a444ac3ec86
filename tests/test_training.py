import pytest
import torch
from torch import nn

from oodlib import training

INPUTS = torch.linspace(-1, 1, 44).reshape(22, 2)


class Regression(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        self.slope = slope

    def forward(self, inputs):
        return (self.net(inputs) - self.slope * inputs[:, :1]).square().mean()


def run_training(recipe=None, seed=0, interrupt_step=None, slope=2.0, optimizer=torch.optim.Adam):
    with training.seeded(0):
        model, calls = Regression(slope), []

    def load(rows, epoch):
        if len(calls) == interrupt_step:
            raise KeyboardInterrupt
        calls.append((epoch, rows.tolist()))
        return [INPUTS[rows] + 0.01 * torch.randn(len(rows), 2)]

    history = training.train(
        model, optimizer(model.parameters()), load,
        examples=22, batch_size=5, rates=[0.05, 0.03, 0.01], seed=seed, recipe=recipe,
    )  # fmt: skip
    return model.state_dict(), history.losses, calls


def test_epochs_are_shuffled_and_drop_the_last_batch():
    _, losses, calls = run_training()
    assert len(losses) == 12 and sum(losses[-4:]) < sum(losses[:4])
    orders = [
        [row for index, rows in calls if index == epoch for row in rows] for epoch in range(3)
    ]
    assert [len(set(order)) for order in orders] == [20] * 3 and orders[0] != orders[1]


def test_result_depends_only_on_seed_and_rng_state_is_restored():
    before = torch.get_rng_state()
    first = run_training()[1]
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(3)
    assert run_training()[1] == first != run_training(seed=1)[1]


@pytest.mark.parametrize("interrupt_step", [1, 4, 7])
@pytest.mark.parametrize(
    "optimizer", [torch.optim.Adam, lambda weights: torch.optim.SGD(weights, momentum=0.9)]
)
def test_resumed_run_equals_uninterrupted_run(interrupt_step, optimizer, monkeypatch):
    monkeypatch.setattr(training, "_CHECKPOINT_SECONDS", -1e9)
    expected, losses, _ = run_training(optimizer=optimizer)
    with pytest.raises(KeyboardInterrupt):
        run_training("recipe", interrupt_step=interrupt_step, optimizer=optimizer)
    for steps_taken in (1 + 12 - interrupt_step, 1):
        weights, resumed_losses, calls = run_training("recipe", optimizer=optimizer)
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
        assert resumed_losses == losses and len(calls) == steps_taken


def test_changed_loss_or_corrupt_checkpoint_restarts_training(tmp_path):
    run_training("recipe")
    expected = run_training(slope=3.0)[1]
    assert run_training("recipe", slope=3.0)[1] == expected
    (checkpoint,) = (tmp_path / "cache/training").iterdir()
    checkpoint.write_bytes(b"")
    assert run_training("recipe", slope=3.0)[1] == expected


def test_non_finite_loss_raises():
    with pytest.raises(FloatingPointError, match="at step 1"):
        run_training(slope=float("nan"))


def test_learning_rate_schedule_and_gradient_clipping():
    model, calls = Regression(1e6), []
    optimizer = torch.optim.SGD(model.parameters())

    def record_step(*_):
        gradient = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        calls.append((optimizer.param_groups[0]["lr"], round(gradient.item(), 3)))

    optimizer.register_step_pre_hook(record_step)
    training.train(
        model, optimizer, lambda rows, epoch: [INPUTS[rows]],
        examples=22, batch_size=11, rates=[1, 2], seed=0,
        shape=lambda progress: progress, clip=0.5, after_epoch=lambda: calls.append("end"),
    )  # fmt: skip
    assert calls == [(0, 0.5), (0.25, 0.5), "end", (1, 0.5), (1.5, 0.5), "end"]


def test_checkpoint_is_keyed_by_the_code(monkeypatch):
    def count_steps(objective_class):
        with training.seeded(0):
            objective, loaded = objective_class(4, 1), []

        def load_batch(rows, epoch):
            loaded.append(epoch)
            return [torch.ones(len(rows), 4)]

        options = {"examples": 8, "batch_size": 4, "rates": [0.1] * 2, "seed": 0, "recipe": "toy"}
        training.train(objective, torch.optim.SGD(objective.parameters()), load_batch, **options)
        return len(loaded)

    class Objective(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).square().mean()

    assert [count_steps(Objective), count_steps(Objective)] == [4, 1]
    original = Objective.forward
    # The same first loss, but twice the gradient.
    Objective.forward = lambda self, inputs: 2 * (loss := original(self, inputs)) - loss.detach()
    assert [count_steps(Objective), count_steps(Objective)] == [4, 1]
    monkeypatch.setattr(training, "hash_package", lambda pattern: "edited")
    assert count_steps(Objective) == 4
