"""The public API. It is chosen by hand: add a name here, with an example, to promise it."""

import doctest
import inspect
import re

import jax
import numpy as np
import pytest

import purerl
from tests.manual import ROOT, blocks

PUBLIC = {
    "purerl": """
        train resume load Run Controls plot write_report play_random load_snapshot
        sweep parse_grid tune compare connect_hosts Trainer evaluate
        run_from_state import_sb3 import_zoo read_data BC IQL ReBRAC
        DQN Rainbow IQN QRDQN PQN PPO RecurrentPPO A2C A3C SAC TD3 TQC CrossQ SimbaV2
        Agent TrainState Spec TimeStep Rollout Batch PolicyBatch InputError RunError
    """,
    "purerl.agents": "track_observations",
    "purerl.check": """
        gae n_step_returns td_targets td_loss ppo_loss gaussian_log_prob sampler
        env data agent run script Monitor Diagnosis Finding CheckFailed
    """,
    "purerl.config": "list_presets read_preset parse_overrides",
    "purerl.distributions": """
        Categorical MultiCategorical Gaussian TanhGaussian Hybrid TanhHybrid
        epsilon_greedy epsilon_greedy_probabilities
    """,
    "purerl.envs": "make Env Task Gymnax TimeFeature PaddedSet RowsAsSet spec_from_spaces",
    "purerl.losses": """
        q_learning_error double_q_learning_error categorical_projection
        categorical_q_learning_error quantile_huber_error soft_quantiles munchausen_bonus
        action_gap_penalty weighted_mean huber_loss squared_loss
        policy_gradient_loss clipped_surrogate_loss value_loss entropy_loss
    """,
    "purerl.masks": "join split rule_out",
    "purerl.networks": """
        MLP SmallCNN CompactCNN NatureCNN ImpalaCNN SpectralImpalaCNN Simba CellMLP
        QNetwork DistributionalQNetwork QuantileNetwork ActorCritic RecurrentActorCritic
        SoftActorCritic DeterministicActorCritic QuantileActorCritic
        BatchRenorm PolicyHead ActionCritic NoisyDense Conv init apply orthogonal
    """,
    "purerl.normalizers": "Moments standardize",
    "purerl.optimizers": "Adam Muon RAdam RMSProp SGD ParamGroup",
    "purerl.replay": "Replay Priorities importance_weights",
    "purerl.returns": "n_step_returns gae lambda_returns",
    "purerl.schedules": "Linear Exponential Piecewise Function Schedule Scheduled",
    "purerl.settings": "Real Positive NonNegative Fraction Whole Count Static",
}
MODULES = {name: getattr(purerl, name.partition(".")[2], purerl) for name in PUBLIC}
NAMES = {
    f"{module}.{name}": getattr(MODULES[module], name)
    for module, names in PUBLIC.items()
    for name in names.split()
}


def docstring(name):
    """A type alias has no docstring of its own, so its module's has to show it."""
    value = NAMES[name]
    is_alias = not (inspect.isfunction(value) or inspect.isclass(value))
    return (MODULES[name.rpartition(".")[0]] if is_alias else value).__doc__ or ""


def examples(text):
    return doctest.DocTestParser().get_examples(text)


def test_each_module_exports_its_public_names_and_no_others():
    for module, names in PUBLIC.items():
        exported = {*MODULES[module].__all__} - {"__version__"}
        if module == "purerl":
            exported -= {name.partition(".")[2] for name in PUBLIC}
        if module == "purerl.agents":  # the agents themselves are public at the top
            exported -= {*PUBLIC["purerl"].split()}
        assert exported == {*names.split()}, module


def test_each_public_name_has_an_example_in_its_docstring():
    def shows(name):
        code = "".join(example.source for example in examples(docstring(name)))
        return re.search(rf"\b{name.rpartition('.')[2]}\b", code)

    assert [name for name in NAMES if not shows(name)] == []


@pytest.mark.parametrize("name", {docstring(name): name for name in NAMES}.values())
def test_an_example_gives_what_it_shows(name):
    names = {"jax": jax, "np": np, "purerl": purerl}
    example = doctest.DocTestParser().get_doctest(docstring(name), names, name, None, None)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_the_manuals_programs_use_only_public_names():
    pages = ["README.md", *(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
    code = "".join(text for page in pages for _, kind, text in blocks(page) if kind == "python")
    used = set(re.findall(r"\bpurerl\.[a-z_]+\.\w+|\bpurerl\.\w+", code))
    for module, names in re.findall(r"from (purerl[\w.]*) import (.+)", code):
        used |= {f"{module}.{name}" for name in names.split(", ")}
    assert len(used) > 20
    assert used - NAMES.keys() - PUBLIC.keys() == set()
