"""Real PyTorch programs with one fault each. `benchmarks.doctor` also runs the slow cases."""

import pytest
import torch

from benchmarks.doctor.faults import actor_critic, cases, dqn, ppo

torch.set_num_threads(1)
SLOW = ("softmax twice", "policy loss sign flipped", "rate decays every update")
NAMED = [case for case in cases.FAULTS + cases.UNSEEN if case.id and case.fault not in SLOW]


@pytest.mark.parametrize("case", NAMED, ids=lambda case: case.fault)
@pytest.mark.long
def test_a_fault_is_the_first_finding(case):
    first = case.examine(case.fault).findings[0]
    assert first.id == case.id
    assert case.words in first.message


@pytest.mark.parametrize("program", [dqn, ppo, actor_critic], ids=lambda module: module.__name__)
@pytest.mark.long
def test_without_its_fault_a_program_has_no_finding(program):
    train = (
        cases.critic_run(15_000)
        if program is actor_critic
        else cases.run(program, cases.cartpole, 3_000)
    )
    assert cases.formulas(program)("")
    assert train("")


@pytest.mark.long
def test_the_breakout_wrappers_have_no_finding():
    assert cases.frames("")
