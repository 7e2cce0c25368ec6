import json
import socket
import subprocess
import sys
from pathlib import Path
from pkgutil import iter_modules

import pytest

from robust_transfer.cli import commands
from small import command, plugin_file, small_file


def test_help_imports_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "robust_transfer", "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "mlflow", "numpy", "pandas", "scipy"}
    assert all(name in done.stdout for name in ("run", "plugins", "configs", "ui"))


def test_every_command_has_help_and_a_missing_argument_is_named(capsys):
    for module in iter_modules(commands.__path__):
        code, out, _ = command(capsys, module.name, "--help")
        assert code == 0 and f"robust-transfer {module.name}" in out
    code, _, error = command(capsys, "predict")
    assert code == 2 and "Missing argument" in error


def test_json_is_alone_on_stdout_even_if_a_plugin_prints(capsys, store):
    file = plugin_file("def perturb(self, problem):\n    print('hello')\n    return problem.x")
    code, out, err = command(
        capsys, "run", small_file(), store, "attack=mine", "--plugin", file, "--json"
    )
    assert code == 0 and "hello" in err
    assert {"format", "run_id", "metrics", "bounds", "baselines", "warnings"} <= set(
        json.loads(out)
    )


def test_the_table_shows_the_results_figures(capsys, store):
    config = small_file(baselines={"[bold]plain": {"attack": "none"}})
    metrics = json.loads(command(capsys, "run", config, store, "--json")[1])["metrics"]
    code, out, _ = command(capsys, "run", config, store)
    row = next(line for line in out.splitlines() if line.startswith("mtrl"))
    levels = ("clean", "attacked", "certified")
    assert code == 0
    assert row.split()[-3:] == [f"{metrics[f'target/test/{level}_error']:.1%}" for level in levels]
    for words in (
        "[bold]plain",
        "best constant",
        "95% confidence",
        "independent",
        "http://127.0.0.1",
    ):
        assert words in " ".join(out.split())


def test_what_the_reader_inferred_is_shown_and_stored(capsys, store):
    rows = "".join(
        f"{i},{i * 37 % 11},{'ab'[i % 3 > 0]},{'no' if i % 5 < 2 else 'yes'}\n" for i in range(60)
    )
    Path("rows.csv").write_text(f",size,colour,label\n{rows}")
    data = "data={name: table, path: rows.csv, label_column: label}"
    arguments = ("run", small_file(), data, "algorithm=scratch", "algorithm.target.epochs=1", store)
    _, out, err = command(capsys, *arguments, "--json")
    notes = json.loads(out)["details"]["notes"]
    assert any("colour" in note for note in notes)
    preview = command(capsys, *arguments, "--dry-run")[1]
    assert all(note in preview and note in err for note in notes)


def test_an_evaluation_without_the_default_attack_says_so(capsys, store):
    out = command(capsys, "run", small_file(), store, "evaluation.attacks=fgsm")[1]
    assert "The attacks were: fgsm." in out


@pytest.mark.parametrize(("attack", "exact"), [("none", False), ("exact_linear", True)])
def test_a_stronger_attack_is_advised_only_if_one_can_exist(capsys, store, attack, exact):
    linear = ("representation=identity", "algorithm=scratch", "algorithm.target.epochs=5")
    out = command(capsys, "run", small_file(), store, *linear, f"evaluation.attacks={attack}")[1]
    said = " ".join(out.split())
    assert ("no attack can find more" in said, "much stronger" in said) == (exact, not exact)


def test_a_dry_run_describes_the_job_and_creates_nothing(capsys):
    code, out, _ = command(capsys, "run", "quickstart", "--dry-run")
    assert code == 0 and not list(Path().iterdir())
    for words in ("40 training, 279 test", "shape (1, 8, 8), from 0 to 1", "holdout", "scratch"):
        assert words in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "quikstart"], "'quickstart'"),
        (["run", "quickstart", "threat.esp=1"], "threat.esp"),
        (["run", "quickstart", "--plugin", "gone.py"], "gone.py"),
        (["configs", "nothing"], "nothing"),
        (["plugins", "list", "atack"], "'attack'"),
        (["ui", "--port", "0"], "no store"),
    ],
)
def test_a_mistake_exits_2_with_one_line_and_no_run(arguments, words, capsys):
    code, out, err = command(capsys, *arguments)
    assert (code, out) == (2, "")
    assert words in err and len(err.splitlines()) == 1
    assert not Path("mlruns").exists()


def test_a_store_that_is_not_a_database_is_refused_and_kept(capsys):
    Path("notes.db").write_text("not a database, but precious" * 10)
    code, _, err = command(capsys, "run", small_file(), "tracking.uri=sqlite:///notes.db")
    assert code == 2 and "notes.db" in err
    assert "precious" in Path("notes.db").read_text()


def test_a_busy_port_is_explained(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = command(capsys, "ui", "--port", taken.getsockname()[1])
    assert code == 2 and "--port" in err


def test_plugins_lists_settings_and_origins(capsys):
    file = plugin_file('"""Does little."""\ndraws: int = 7\ndef perturb(self, p):\n    return p.x')
    code, out, _ = command(capsys, "plugins", "--plugin", file)
    assert code == 0
    for words in ("Does little. [from mine.py]", "draws=7", "eps=(required)", "source.objective="):
        assert words in out


def test_a_printed_config_can_be_saved_and_used(capsys):
    assert "quickstart" in command(capsys, "configs")[1]
    Path("mine.yaml").write_text(command(capsys, "configs", "quickstart")[1])
    ours, shipped = (command(capsys, "run", c, "--dry-run")[1] for c in ("mine.yaml", "quickstart"))
    assert ours == shipped
