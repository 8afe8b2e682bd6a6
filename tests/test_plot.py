import json
from pathlib import Path

import numpy as np
import pytest

from tools import plot
from tools.logs import read_run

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
    assert out.splitlines()[2:] == [
        "| Pong | ddqn_atari double=True | 2 | 1,500 | 14.6 ± 1.4 | 100% |",
        "| Pong | ddqn_atari double=False | 1 | 100 | -20.7 (only 10) | 0% |",
        "| Qbert (sticky actions) | ddqn_atari | 1 | 1,000 | 5.0 |  |",
    ]
    assert "e has finished no episode" in err and not Path("curves.png").exists()


def test_a_sweep_is_looked_into_and_annealed_budgets_are_told_apart(capsys):
    Path("sweep").mkdir()
    Path("agent.pt").touch()
    for name, env, budget in ("a", "qbert", 30), ("b", "Qbert-v4", 30), ("c", "Qbert", 300):
        write_run(
            f"sweep/{name}", [1], env, script="a3c_discrete", anneal_lr=True, total_steps=budget
        )
    assert plot.main(["*", "--table"]) == 0
    assert [line.split(" | ")[:3] for line in capsys.readouterr().out.splitlines()[2:]] == [
        ["| Qbert", "a3c_discrete total_steps=30", "2"],
        ["| Qbert", "a3c_discrete total_steps=300", "1"],
    ]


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
        MONITOR.replace(",", "\t").encode("utf-16"),
        b'"#{""t_start"": 5.0"," ""env_id"": ""Pong-v4""}",,\n'
        b"r,l,t,\n-20.5,1200,1.25,\n,,,\n1234,800,2.5,\n",
        b'"#{""t_start"": 5.0";" ""env_id"": ""Pong-v4""}";\n'
        b"r;l;t\n-20,5;1.200;1,25\n1.234;800;2,5\n",
        b'#{"env_id": "Pong-v4"}\nT, R, L\n2.5,"1,234.00",800\n1.25,-20.5,"1,200"\n',
    ],
    ids=["no last newline", "windows", "unicode text", "padded", "german", "sorted and formatted"],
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
        ("", "no header row"),
        ("PK\x03\x04", "workbook"),
        ("r,l,t\n1,2,3\n#REF!,2,3\n", "line 3: r is '#REF!'"),
        ("r,l,t\n1,2\n1,2,3\n", "line 2: 2 cells"),
        ("r;l;t\n1.234;2;3\n", "'1.234' on line 2 may be"),
        ("r;l;t\n1.5;2;3,5\n", "mixes decimal marks"),
    ],
)
def test_what_is_wrong_with_a_file_is_named(text, words, capsys):
    Path("monitor.csv").write_text(text)
    assert plot.main(["monitor.csv", "--table"]) == 2
    assert words in capsys.readouterr().err
