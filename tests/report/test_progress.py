import pytest

from purerl.report.progress import Display
from purerl.run.progress import Progress
from tests.helpers import tiny


@pytest.mark.parametrize(
    ("seconds", "said"),
    [
        (50, None),
        (80, "1 minute,"),
        (6_000, "100 minutes"),
        (30_000, "8 hours"),
        (10**6, "12 days"),
    ],
)
def test_a_forecast_is_rounded_and_left_out_for_a_short_run(capsys, seconds, said):
    Display(total=10 * seconds + 500).forecast(500, steps_per_second=10)
    output = capsys.readouterr().out
    assert f"about {said}" in output if said else output == ""


@pytest.mark.long
def test_a_run_forecasts_its_time_once_and_from_its_speed_after_the_warm_up(capsys, monkeypatch):
    monkeypatch.setattr("purerl.run.hooks._SECONDS_TO_FORECAST", 0)
    record = Progress.add

    def on_a_slow_machine(self, metrics, returns, seconds, config):
        """A step takes 1 ms in the warm-up, and then 3 s."""
        each = 3 if metrics["updates"] else 0.001
        record(self, metrics, returns, each * (metrics["steps"] - self.steps), config)

    monkeypatch.setattr(Progress, "add", on_a_slow_machine)
    agent = {"widths": [4], "warmup": 1_000}
    tiny(
        "purerl/CartPole-v1", algorithm="dqn", steps=2_000, agent=agent, log_every=8, progress=True
    )
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "take about" in line)
    assert "about 49 minutes" in line
