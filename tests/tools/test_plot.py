import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, rows, table_in, tiny
from toy_envs import Counter, Toy

import rdpg
from tools import plot
from tools.plotting.logs import read_run

MONITOR = '#{"t_start": 5.0, "env_id": "Pong-v4"}\nr,l,t\n-20.5,1200,1.25\n1234.0,800,2.5\n'


def write_run(name, scores, env="Pong", **config):
    Path(name).mkdir()
    rows = "".join(f"{r},10,{6 * i},{10 * i}\n" for i, r in enumerate(scores, 1))
    Path(name, "monitor.csv").write_text(f'#{{"t_start": 0}}\nr,l,t,step\n{rows}')
    Path(name, "progress.csv").write_text("step,seconds,mean_q\n10,6,\n20,12,0.5\n30,18,0.75\n")
    Path(name, "eval.csv").write_text("step,mean,std\n15,3,0\n")
    Path(name, "config.json").write_text(json.dumps({"script": "ddqn_atari", "env": env, **config}))
    return read_run(Path(name))


def test_the_table_groups_seeds_and_tells_experiments_apart(capsys):
    write_run("a", [0] * 50 + [13.6] * 100, seed=1, double=True)
    write_run("b", [15.6] * 150, "PongNoFrameskip-v4", seed=2, double=True)
    write_run("c", [-20.7] * 10, "pong", seed=1, double=False)
    write_run("d", [5] * 100, "ALE/Qbert-v5", seed=1)
    write_run("e", [])
    assert plot.main(["?", "--table"]) == 0
    out, err = capsys.readouterr()
    assert [[*row[:5], row[-1]] for row in table_in(out)] == [
        ["Pong", "ddqn_atari double=True", "2", "1,500", "14.6", "100%"],
        ["Pong", "ddqn_atari double=False", "1", "100", "-20.7", "0%"],
        ["Qbert (sticky actions)", "ddqn_atari", "1", "1,000", "5.0", ""],
    ]
    assert "e has finished no episode" in err and not Path("curves.png").exists()


def test_a_table_without_a_known_game_has_no_column_for_humans(capsys):
    write_run("a", [5] * 100, "CartPole-v1", seed=1)
    assert plot.main(["a", "--table"]) == 0
    out = capsys.readouterr().out
    assert "human" not in out and [len(row) for row in table_in(out)] == [7]


def test_a_sweep_is_looked_into_and_annealed_budgets_are_told_apart(capsys):
    Path("sweep").mkdir()
    Path("agent.pt").touch()
    for name, env, budget in ("a", "qbert", 30), ("b", "Qbert-v4", 30), ("c", "Qbert", 300):
        write_run(
            f"sweep/{name}", [1], env, script="a3c_discrete", anneal_lr=True, total_steps=budget
        )
    assert plot.main(["*", "--table"]) == 0
    assert [row[:3] for row in table_in(capsys.readouterr().out)] == [
        ["Qbert", "a3c_discrete total_steps=30", "2"],
        ["Qbert", "a3c_discrete total_steps=300", "1"],
    ]


def rows_of(capsys, *argv):
    """The label and the number of seeds in each row of the table."""
    capsys.readouterr()
    assert plot.main([*argv, "--table"]) == 0
    return [" ".join(row[1:3]) for row in table_in(capsys.readouterr().out)]


def test_a_copy_of_a_script_goes_by_its_name_and_an_edit_between_sweeps_by_its_digest(capsys):
    for seed, name in enumerate(["rdpg", "rdpg", "mine", "mine"]):
        shutil.copy(ROOT / "rdpg.py", f"{name}.py")
        flags = tiny("rdpg", "--seed", seed, "--total-steps", 10, "--run-dir", f"runs/{seed}")
        assert runpy.run_path(f"{name}.py")["main"](flags) == 0
    assert rows_of(capsys, "runs/*") == ["rdpg 2", "mine 2"]
    for seed, code in enumerate("abc"):
        Path(f"runs/{seed}/code.json").write_text(json.dumps({"code": code}))
    assert rows_of(capsys, "runs/*") == ["rdpg code=a 1", "rdpg code=b 1", "mine 2"]


def test_a_copied_folder_is_no_new_seed_and_a_link_is_no_new_run(capsys):
    for seed in 1, 2:
        write_run(f"s{seed}", [seed], seed=seed)
    shutil.copytree("s1", "s1 copy")
    assert rows_of(capsys, "s*", "s2/../s2") == ["ddqn_atari 2", "ddqn_atari (s1 copy) 1"]


def test_a_zoos_runs_pool_only_within_an_algorithm_and_its_settings(capsys):
    runs = [("a2c", 1, "a"), ("a2c", 2, "a"), ("dqn", 1, "a"), ("ppo", 1, "a"), ("ppo", 2, "b")]
    for i, (algorithm, number, settings) in enumerate(runs):
        (folder := Path(f"logs/{algorithm}/Pong_{number}/Pong")).mkdir(parents=True)
        (folder / "config.yml").write_text(settings)
        (folder.parent / "0.monitor.csv").write_text(MONITOR.replace("1.25", f"1.0{i}"))
    shutil.copytree("logs/dqn/Pong_1", "logs/dqn/Pong_2")
    a2c, dqn, copy, *ppo = rows_of(capsys, "logs")
    assert (a2c, dqn, copy) == ("a2c/Pong 2", "dqn/Pong 1", "dqn/Pong (dqn/Pong_2) 1")
    assert len(set(ppo)) == 2


def test_an_exponent_in_a_name_is_no_seed(capsys):
    for i, name in enumerate(["lr1e-3", "lr1e-4"]):
        Path(name).mkdir()
        Path(name, "monitor.csv").write_text(MONITOR.replace("1.25", f"1.0{i}"))
    assert rows_of(capsys, "lr*") == ["lr1e-3 1", "lr1e-4 1"]


def test_runs_on_ones_own_environments_go_by_their_classes(capsys):
    for seed, make_env in enumerate([Counter, Counter, Toy]):
        rdpg.train(rdpg.parse_args(tiny("rdpg", "--seed", seed, "--total-steps", 9)), make_env)
    assert [row[-1] for row in rows_of(capsys, "runs")] == ["2", "1"]


def test_labels_name_and_pool_runs_and_stay_text(capsys):
    for name, gamma in ("lr[1]", 0.9), ("lr1", 0.8), ("c", 0.7):
        write_run(name, [0.04], "Cost$-$v0", gamma=gamma)
    labels = "--label", "_a|$\\x$", "b", "b"
    assert rows_of(capsys, "lr[1]", "lr1", "c", *labels) == [r"\_a\|\$\\x\$ 1", "b 2"]
    assert plot.main(["lr[1]", "lr1", "c", *labels]) == 0, "as maths, \\x would not parse"
    axes = plot.draw(plot.group([read_run(Path("c"))], ["_a"]), "steps", "return", 1).axes[0]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["_a"]
    assert plot.main(["lr1", "c", "--label", "one"]) == 2
    assert plot.main(["lr[1]", "--table"]) == 0 and "| 0.040 " in capsys.readouterr().out


def test_a_noframeskip_monitors_frames_are_shown_as_steps():
    Path("monitor.csv").write_text(MONITOR.replace("Pong-v4", "PongNoFrameskip-v4"))
    assert read_run(Path("monitor.csv")).episodes["step"].tolist() == [300, 500]


def test_seeds_are_drawn_as_a_median_by_steps_or_minutes():
    logs = [write_run(str(i), [0, top, top], seed=i) for i, top in enumerate([2, 4, 60])]
    groups = plot.group([*logs, write_run("other", [1], "Breakout")])
    for x_axis, xs in ("steps", [10, 20, 30]), ("minutes", [0.1, 0.2, 0.3]):
        pong, breakout = plot.draw(groups, x_axis, "return", window=2).axes
        assert (pong.get_title(), breakout.get_title()) == ("Pong", "Breakout")
        assert np.allclose(pong.lines[0].get_xydata().T, [xs, [0, 2, 4]])
        assert pong.collections[0].get_paths()[0].vertices[:, 1].max() == 60
    assert plot.draw(groups, "steps", "mean_q", 2).axes[0].lines[0].get_xydata().tolist() == [
        [20, 0.5],
        [30, 0.75],
    ]
    assert plot.draw(groups, "minutes", "eval", 2).axes[0].lines[0].get_xydata().tolist() == [
        [0.15, 3]
    ]


def test_the_seed_that_ends_last_does_not_become_the_median():
    scores = [[0, 18], [0, 9, 19], [0, 1, 2, 3]]
    logs = [write_run(str(i), returns, seed=i) for i, returns in enumerate(scores)]
    (axes,) = plot.draw(plot.group(logs), "steps", "return", window=1).axes
    assert axes.lines[0].get_ydata().tolist() == [0, 9, 18, 18]


def test_real_runs_are_drawn(trained, capsys):
    runs = [str(trained(script)) for script in ("ddqn_atari", "rdpg")]
    assert plot.main([*runs, "--y", "mean_q", "--out", "q.png"]) == 0
    assert Path("q.png").read_bytes().startswith(b"\x89PNG")
    assert plot.main([*runs, "--y", "meanq"]) == 2
    assert "mean_q" in capsys.readouterr().err


@pytest.mark.parametrize("tail", ["7", "7,10,", "7,10,3.5,", "7,10,3.5,3"])
def test_a_row_that_is_still_being_written_is_left_out(tail):
    write_run("run", [1, 2])
    with open("run/monitor.csv", "a") as file:
        file.write(tail)
    assert read_run(Path("run")).episodes["r"].tolist() == [1, 2]


def test_stable_baselines3s_monitors_are_merged_in_time():
    Path("0.monitor.csv").write_text(MONITOR)
    Path("1.monitor.csv").write_text('#{"t_start": 6.0, "env_id": "Pong-v4"}\nr,l,t\n3,50,1.0\n')
    log = read_run(Path())
    assert log.episodes["r"].tolist() == [-20.5, 3, 1234]
    assert log.episodes["step"].tolist() == [1200, 1250, 2050]


@pytest.mark.parametrize(
    "saved",
    [
        MONITOR.rstrip().encode(),
        MONITOR.replace("\n", "\r\n").encode("utf-8-sig"),
        MONITOR.replace(",", "\t").encode(),
        b'"#{""t_start"": 5.0"," ""env_id"": ""Pong-v4""}",,\n'
        b"r,l,t,\n-20.5,1200,1.25,\n,,,\n1234,800,2.5,\n",
        b'"#{""t_start"": 5.0";" ""env_id"": ""Pong-v4""}";\n'
        b"r;l;t\n-20,5;1200;1,25\n1234;800;2,5\n",
        b'#{"env_id": "Pong-v4"}\nT, R, L\n2.5,"1234.00",800\n1.25,-20.5,1.2E+03\n',
    ],
    ids=["no last newline", "windows", "tabs", "padded", "german", "sorted and formatted"],
)
def test_a_monitor_that_a_spreadsheet_saved_again(saved):
    Path("monitor.csv").write_bytes(saved)
    log = read_run(Path("monitor.csv"))
    assert log.config["env"] == "Pong-v4"
    assert {name: values.tolist() for name, values in log.episodes.items()} == {
        "r": [-20.5, 1234],
        "step": [1200, 2000],
        "t": [1.25, 2.5],
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "with r, l, t on top"),
        ("r,l,t\n1,2,3\n".encode("utf-16"), "UTF-8"),
        ("r,l,t\n1,2,3\n#REF!,2,3\n", "line 3: r is '#REF!'"),
        ("r,l,t\n1,2\n1,2,3\n", "line 2: t is ''"),
        ("r;l;t\n1.234;2;3,5\n", "line 2: t is '3,5'"),
        ('r,l,t\n"1,234",2,3.5\n', "line 2: r is '1,234'"),
    ],
)
def test_what_is_wrong_with_a_file_is_named(text, words, capsys):
    Path("monitor.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    assert plot.main(["monitor.csv", "--table"]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("y", "shown"), [("eval", "3.0"), ("mean_q", "0.75")])
def test_the_table_shows_the_value_that_is_asked_for(y, shown, capsys):
    write_run("a", [-20] * 3, env="CartPole-v1")
    assert plot.main(["a", "--table", "--y", y]) == 0
    header, _, row, *_ = capsys.readouterr().out.splitlines()
    assert row.split(" | ")[4] == shown and y in header and "episodes" not in header
    assert (
        plot.main(["a", "--table", "--y", "nothing"])
        == plot.main(["a", "--table", "--x", "minutes"])
        == 2
    )


def test_a_label_stays_text_in_a_table(capsys):
    write_run("a", [1])
    assert plot.main(["a", "--table", "--label", r"![x](y) _a_ b_c &lt; ~~d~~ \|"]) == 0
    assert r"!\[x\](y) \_a\_ b_c \&lt; \~\~d\~\~ \\\|" in capsys.readouterr().out


def write_study(seeds=5):
    """On both tasks every run of "new" beats every run of "old", on scales far apart."""
    for env, unit in ("CartPole-v1", 100), ("Acrobot-v1", 1):
        for gamma, level in (0.9, 0), (0.99, 6):
            for seed in range(seeds):
                name = f"{env}-{gamma}-{seed}"
                write_run(name, [-1] * 3, env, gamma=gamma, seed=seed)
                score = {"mean": unit * (level + seed), "training_episodes": 3}
                Path(name, "score.json").write_text(json.dumps(score))


def test_the_table_compares_final_evaluations_on_each_task_and_over_all(capsys):
    write_study()
    assert plot.main(["*-v1-*", "--table", "--csv", "runs.csv"]) == 0
    out = capsys.readouterr().out
    assert [(row[0], row[4], row[6]) for row in table_in(out)] == [
        ("Acrobot-v1", "2.0", "baseline"),
        ("Acrobot-v1", "8.0", "1.00, better"),
        ("CartPole-v1", "200.0", "baseline"),
        ("CartPole-v1", "800.0", "1.00, better"),
        ("all tasks", "0.20", "baseline"),
        ("all tasks", "0.80", "1.00, better"),
    ]
    assert table_in(out)[0][5] == "0.3 to 3.7" and "0 is its worst run here" in out
    written = rows("runs.csv")
    assert len(written) == 20 and (written[-1]["seed"], written[-1]["score"]) == ("4", "1000.0")
    assert plot.main(["*-v1-*", "--csv", "Acrobot-v1-0.9-0/monitor.csv"]) == 2


def test_a_task_on_which_all_runs_tie_is_left_out_of_the_aggregate(capsys):
    write_study()
    for path in Path().glob("CartPole-*/score.json"):
        path.write_text(json.dumps({"mean": 500, "training_episodes": 3}))
    assert plot.main(["*-v1-*", "--table"]) == 0
    out = capsys.readouterr().out
    assert [row[4] for row in table_in(out) if row[0] == "all tasks"] == ["0.20", "0.80"]
    assert "CartPole-v1 is left out" in out


def test_the_picture_has_each_interval():
    write_study()
    groups = plot.group([read_run(path) for path in sorted(Path().iterdir())])
    *_, overall = plot.draw(groups, "steps", "return", 1, plot.summarise(groups, "return")).axes
    (low, _), (high, _) = overall.collections[1].get_segments()[0]
    assert overall.get_title() == "all tasks" and 0.6 < low < 0.8 < high < 1


def test_few_seeds_get_no_interval_and_a_stale_evaluation_is_not_used(capsys):
    write_study(seeds=3)
    with open("Acrobot-v1-0.9-0/monitor.csv", "a") as file:
        file.write("-1,10,24,40\n")
    assert plot.main(["*", "--table"]) == 0
    out = capsys.readouterr().out
    assert {row[5] for row in table_in(out)} == {"too few seeds"} and "needs 5 seeds" in out
    assert "last episodes" in out and "1 of the runs lack a final evaluation" in out


def test_a_short_runs_score_is_that_of_its_end(capsys):
    write_run("a", [-1200] * 20 + [-150] * 55, env="Pendulum-v1")
    assert plot.main(["a", "--table"]) == 0 and table_in(capsys.readouterr().out)[0][4] == "-150.0"
