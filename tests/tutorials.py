"""Following a tutorial: its files and commands are taken from its page and run in order."""

import re
import shlex
from pathlib import Path

from small import ROOT, command


def page(name):
    return (ROOT / "docs" / "tutorials" / name).read_text(encoding="utf-8")


def commands(name):
    """The words of each line that starts with a prompt."""
    return [shlex.split(line) for line in re.findall(r"^\$ (.*)", page(name), re.M)]


def follow(name, capsys, overrides=()):
    """What each command printed, by command. `overrides` go to every `run`, to make it short.

    RUN_ID stands for the latest run, and RUN_1 for the first.
    """
    files = re.findall(r"Save [^`]+ as `(\S+)`.*?```\w+\n(.*?)```", page(name), re.S)
    for file, text in files:
        Path(file).write_text(text, encoding="utf-8")
    ids, printed = {}, {}
    for program, verb, *words in commands(name):
        if program != "robust-transfer":
            continue
        words = [ids.get(word, word) for word in words] + list(overrides) * (verb == "run")
        code, out, errors = command(capsys, verb, *words)
        assert code == 0, errors
        if verb == "run" and (ran := re.search(r"^Run (\w+)", out, re.M)):
            ids["RUN_ID"] = ids[f"RUN_{len(ids) or 1}"] = ran[1]
        printed.setdefault(verb, []).append(out)
    return printed
