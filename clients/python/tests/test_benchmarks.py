"""A few episodes of each benchmark in tests/long, with a policy that has hardly been trained."""

import json
import os
import subprocess
import sys

import mt10
import numpy as np
import pusht
import pyarrow.parquet as pq
import pytest
from conftest import ROOT, TESTS


def run(script, work, *flags, config=TESTS / "tiny.toml", **variables):
    command = [ROOT / "tests/long" / script, config, *flags, "--", "--steps=6"]
    env = os.environ | {"WORK": str(work), "PYTHON": sys.executable} | variables
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=False)


def shoves(folder):
    """Writes demonstrations in which the agent runs into the block, and returns the keypoints that it saw."""
    scene, states, actions, keypoints = pusht.simulator(pixels=False).unwrapped, [], [], []
    for seed in range(6):
        reading = scene.reset(seed=seed)[0]
        for _ in range(24):
            states.append([*scene.agent.position, *scene.block.position, scene.block.angle])
            actions.append(0.7 * reading["agent_pos"] + 0.3 * np.array(scene.block.position))
            keypoints.append(reading["environment_state"])
            reading = scene.step(actions[-1])[0]
    (folder / "pusht").mkdir()
    arrays = {"state": np.float32(states), "action": np.float32(actions), "episode_ends": 24 * np.arange(1, 7)}
    np.savez(folder / "pusht/demonstrations.npz", **arrays)
    return np.array(keypoints)


@pytest.mark.parametrize("view", [[], ["--pixels"]])
def test_pusht_goes_from_demonstrations_to_a_score_and_can_miss_its_target(tmp_path, view):
    keypoints = shoves(tmp_path)
    flags = [*view, "--episodes", "2", "--first-seed", "5", "--delay", "3", "--at-least", "72"]
    done = run("pusht", tmp_path, *flags, LOCKSTEP_REAL_DATA=str(tmp_path))
    assert done.returncode == 1 and "CPU-seconds" in done.stdout and "FAILED  per cent" in done.stdout
    result = json.loads((tmp_path / "result-5-delay-3.json").read_text())
    assert [(episode["seed"], episode["steps"]) for episode in result["details"]] == [(5, 300), (6, 300)]
    if not view:
        recorded = pq.read_table(tmp_path / "recording/data/chunk-000")[pusht.ENVIRONMENT].to_pylist()
        np.testing.assert_allclose(recorded, keypoints, atol=1e-3)


def test_the_real_data_of_pusht_is_whole():
    if "LOCKSTEP_REAL_DATA" not in os.environ:
        pytest.skip("needs LOCKSTEP_REAL_DATA")
    episodes = list(pusht.demonstrations(f"{os.environ['LOCKSTEP_REAL_DATA']}/pusht/demonstrations.npz", pixels=False))
    assert (len(episodes), sum(len(episode["action"]) for episode in episodes)) == (206, 25_650)


@pytest.mark.parametrize("config", [TESTS / "tiny.toml", "metaworld_mt10"])
def test_metaworld_goes_from_the_experts_to_a_score_beside_them(tmp_path, config):
    flags = ["--demonstrations", "1", "--episodes", "1"]
    assert run("metaworld", tmp_path, *flags, config=config).returncode == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert list(result["tasks"]) == list(mt10.PROMPTS)
    assert result["experts"]["all"]["successes"] >= 9 > result["successes"]


def test_a_seed_picks_metaworlds_scene():
    first, again, other = (mt10.Scene("push-v3").reset(seed=seed)[0][mt10.ENVIRONMENT] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()
