"""Which functions an exercise leaves blank, and the project's own tests of them as one file."""

import ast
import re

from tools.bundle import SCRIPTS
from tools.bundling.preamble import import_block
from tools.bundling.source import ROOT, Source, bound_name, defined_by, names

A3C_RETURNS = ["test_returns_do_not_cross_an_episodes_end", "test_gae_equals_its_definition"]
A3C_UPDATE = ["test_an_update_gives_the_shared_optimiser_a_fresh_and_clipped_gradient"]
EXERCISES = {  # from the easiest function to the hardest
    "ddqn_atari": {
        "soft_update": ["test_a_soft_update_moves_only_the_target_and_by_tau"],
        "double_q_target": ["test_the_online_network_chooses_and_the_target_values"],
        "n_step_return": ["test_n_step_returns_discount_by_the_steps_really_taken"],
        "epsilon_at": ["test_default_epsilon_schedule"],
        "update": [
            "test_an_update_moves_only_the_actions_taken_by_the_huber_slope",
            "test_each_update_steps_along_its_own_gradient",
        ],
    },
    "a2c_atari": {
        "sample_action": ["test_actions_are_drawn_from_the_softmax"],
        "n_step_returns": [
            "test_returns_stop_at_an_episodes_end",
            "test_a_truncated_episodes_return_bootstraps_from_its_cut_value",
        ],
        "loss_terms": [
            "test_loss_terms_and_their_gradients",
            "test_loss_terms_are_means_over_steps_and_games",
        ],
        "update": [
            "test_each_update_steps_along_its_own_weighted_gradient",
            "test_the_entropy_bonus_evens_the_policy_out_and_the_gradient_is_clipped",
            "test_the_entropy_bonus_falls_with_the_step",
        ],
    },
    "a3c_discrete": {
        "sample_action": ["test_actions_are_drawn_from_the_softmax"],
        "update": A3C_UPDATE,
        "discounted_sums": ["test_discounted_sums_run_backwards_within_each_episode"],
        "returns_and_advantages": A3C_RETURNS,
        "a3c_loss": ["test_discrete_loss_is_summed_over_time"],
    },
    "a3c_continuous": {
        "gaussian_entropy": ["test_the_gaussians_entropy"],
        "gaussian_log_density": ["test_the_gaussians_log_density_even_far_out"],
        "update": A3C_UPDATE,
        "returns_and_advantages": A3C_RETURNS,
        "a3c_loss": ["test_continuous_loss_is_summed_over_time_and_action_dimensions"],
    },
    "rdpg": {
        "masked_mean": ["test_a_masked_mean_counts_only_what_the_mask_keeps"],
        "soft_update": ["test_a_soft_update_moves_only_the_target_and_by_tau"],
        "ornstein_uhlenbeck": ["test_noise_is_correlated_and_pulled_back_to_zero"],
        "q_targets": ["test_targets_unroll_from_the_first_observation_without_gradients"],
        "update": [
            "test_the_critic_steps_down_the_huber_loss_of_the_actions_taken",
            "test_the_actor_steps_up_the_new_critic_through_tanh_and_back_from_saturation",
            "test_both_targets_move_after_both_steps",
            "test_both_recurrences_are_trained",
        ],
    },
}


def own_tests(script: str) -> Source:
    """The script's test file. A test that the two A3C scripts share is left with only this one."""
    path = ROOT / "tests" / "scripts" / f"test_{script.split('_')[0]}.py"
    shared = r"@both\n(def \w+)\(script\):((?:\n(?: .*)?)*)"
    name = script.split("_")[-1]
    text = path.read_text(encoding="utf-8")
    text = re.sub(shared, lambda test: f"{test[1]}():{test[2].replace('script', name)}", text)
    return Source(path, text, joined=["common", *SCRIPTS])


def code_of(source: Source, nodes: list[ast.stmt]) -> str:
    return "\n\n".join(map(source.text_of, nodes)).rstrip("\n")


def lifted_tests(script: str) -> str:
    """The exercise's tests in its order, with the helpers and imports that they use."""
    source = own_tests(script)
    homes = {name: node for node in source.statements for name in defined_by(node)}
    tests = {name: [homes[t] for t in listed] for name, listed in EXERCISES[script].items()}
    used = set().union(*(names(test) for listed in tests.values() for test in listed))
    helpers: list[ast.stmt] = []
    while found := [homes[name] for name in used & homes.keys() if homes[name] not in helpers]:
        helpers += found
        used = used.union(*map(names, found))

    imports = []
    for link in source.links:
        for alias in (alias for alias in link.names if bound_name(alias) in used):
            from_core = isinstance(link, ast.ImportFrom)  # the bare file holds the core too
            imports.append(f"from {script} import {alias.name}" if from_core else ast.unparse(link))
    blocks = [
        f'"""Tests of {script}.py, from the easiest function to the hardest."""\n\n'
        + "\n".join([import_block([source], used, ""), *imports]),
        code_of(source, sorted(helpers, key=lambda node: node.lineno)),
    ]
    for number, (function, listed) in enumerate(tests.items(), 1):
        blocks += [f"# ---- {number}. {function} ----", code_of(source, listed)]
    return "\n\n\n".join(filter(None, blocks)) + "\n"
