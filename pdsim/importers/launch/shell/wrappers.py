"""Commands that start others: `bash -c`, `ssh`, `tmux`, `srun` and their like."""

import re

from pdsim.importers.launch.programs import NAMES_A_LAUNCH, program_end

_SHELL = re.compile(r"(\S*[/=])?(ba|z|da)?sh")
_SCRIPT = re.compile(r"\.(sh|slurm|sbatch)\b")
_SPREADERS = ("srun", "mpirun", "mpiexec", "pdsh", "pssh", "clush", "parallel", "xargs")
_RUNNERS = ("nohup", "exec", "env", "sudo", "ssh", "sbatch", "timeout", "setsid", *_SPREADERS)
_TASKS = re.compile(r"(?<!\S)(?:-[nN]p? ?|--(?:ntasks|nodes|ntasks-per-node)[= ])(\S+)")


def inner_script(words: list[str]) -> tuple[str, list[str]] | None:
    """The text and the arguments of a script that is held in one word."""
    follows_shell = False
    for at, word in enumerate(words[: program_end(words)]):
        if follows_shell and re.fullmatch(r"-[a-z]*c[a-z]*", words[at - 1]) and word != "--":
            return word, words[at + 2 :]
        if len(word.split()) > 1 and (NAMES_A_LAUNCH.search(word) or _SCRIPT.search(word)):
            if re.match(r"\w+=", word) and words[at - 1] in ("-e", "--env"):
                continue
            rest = words[at + 1 :] if "ssh" in words[:at] or not at else []
            return " ".join([re.sub(r"^--\w+=", "", word), *rest]), []
        follows_shell |= bool(_SHELL.fullmatch(word))
    return None


def script_named(words: list[str]) -> int | None:
    """The place among the words of a script's file that they run."""
    for at, word in enumerate(words):
        is_run = not at or words[0] in _RUNNERS or any(map(_SHELL.fullmatch, words[:at][-3:]))
        if is_run and _SCRIPT.fullmatch(word, max(0, word.rfind("."))):
            return at
    return None


def spreading(words: list[str]) -> str | None:
    """A doubt, if the command may start its program more than once."""
    spreader = next((word for word in words if word in _SPREADERS), None)
    if spreader is None or set(_TASKS.findall(" ".join(words[: program_end(words)]))) == {"1"}:
        return None
    return f"{spreader} may start it any number of times, and it was counted once"
