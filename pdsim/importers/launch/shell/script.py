"""What each command of a script amounts to: a launch, another script, a value, or nothing."""

import posixpath
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tree_sitter import Node

from pdsim.importers.launch.launch import Found, Launch
from pdsim.importers.launch.programs import (
    NAMES_A_LAUNCH,
    NAMES_A_SERVER,
    FindFile,
    find_launch,
    unread_server,
)
from pdsim.importers.launch.shell import syntax
from pdsim.importers.launch.shell.builtins import output_of, set_variables
from pdsim.importers.launch.shell.conditions import Truth, decide
from pdsim.importers.launch.shell.statements import Jump, Statements
from pdsim.importers.launch.shell.syntax import source_of
from pdsim.importers.launch.shell.variables import ARGUMENTS, Variables, indexed
from pdsim.importers.launch.shell.wrappers import inner_script, script_named, spreading
from pdsim.importers.launch.unknown import described, is_known, unknown

# These name a server and start none.
_MENTIONS = re.compile(r"echo|printf|[ef]?grep|pgrep|pkill|killall|awk|sed|log\w*|info|warn|pip3?")
# Any other command is taken to succeed, unless an `if` or a `while` asks.
_PROBES = re.compile(r"[efp]?grep|curl|wget|ping|nc|which|type|ls|kill|hash|nvidia-smi|read")
_STOPS = re.compile(r"kill|scancel|docker (stop|rm)|kubectl delete")
_DEVICES = "CUDA_VISIBLE_DEVICES"
_SETS_UP_SHELL = re.compile(r"activate|bashrc|profile|conda\.sh|setvars|set_env")
_MAX_NESTING = 8


class _Output(NamedTuple):
    """Of the `$( )` that is being followed."""

    arms: int  # the undecided conditions around it; what is printed under a further one is unknown
    texts: list[str]


class Script(Statements):
    """`read_manifest` is for a here-document, and gives None unless that is YAML."""

    def __init__(
        self,
        variables: Variables,
        find_file: FindFile,
        read_manifest: Callable[[str, str], Found | None] = lambda text, name: None,
    ) -> None:
        super().__init__(variables)
        self._find_file, self._read_manifest = find_file, read_manifest
        # Of each node's tree: the file's name, or the place of a text within another.
        self._files: dict[Node, str] = {}
        self._places: dict[Node, str] = {}
        self._reached: set[Node] = set()
        self._output: _Output | None = None
        self._written: dict[str, str] = {}
        self._nesting = 0
        self._wrappers: list[list[str]] = []  # such as `ssh HOST`, around the present command
        # A benchmark may stop and start one server many times.
        self._stops = 0
        self._stops_before: dict[str, int] = {}

    def read_file(self, text: str, name: str) -> None:
        root = syntax.parse(syntax.as_typed(text))
        self._files[root] = name
        for line in syntax.error_lines(root)[:3]:
            self._warn(f"{name}:{line}", "this shell syntax was not understood; check what follows")
        self.until("exit", partial(self.until, "return", partial(self.run, root)))

    def read_inner(self, text: str, where: str) -> None:
        """A script that is held in a word."""
        root = syntax.parse(syntax.as_typed(text))
        self._places[root] = where
        if root.has_error:
            self._warn(where, "some shell syntax in this was not understood; check what follows")
        self.until("exit", partial(self.run, root))

    def call_unreached(self) -> None:
        """For a file of functions that is sourced, or that is told by name which one to run."""
        for name, function in list(self.functions.items()):
            if any(self._is_missed(node) for node in syntax.descendants(function)):
                with self.subshell(), self.doubting(f"nothing here calls {name}; it counts once"):
                    self.call(function, None)

    def missed(self) -> list[str]:
        """A warning for each server's command that was never come to."""
        nodes = (node for root in self._files | self._places for node in syntax.descendants(root))
        return [
            f"{self.place(node)}: the script does not come to this server, so it was left out"
            for node in filter(self._is_missed, nodes)
        ]

    def place(self, node: Node) -> str:
        root = node
        while root.parent:
            root = root.parent
        if root in self._files:
            return f"{self._files[root]}:{syntax.line_of(node)}"
        return self._places.get(root, "a here-document")

    def substitute(self, node: Node) -> str:
        output = _Output(len(self.arms), [])
        around, self._output = self._output, output
        with self.subshell():
            self.run_all(node.named_children)
        self._output = around
        if any(part.type in ("pipeline", "file_redirect") for part in syntax.descendants(node)):
            return unknown(f"$({''.join(source_of(node).strip('$(` )').split()[:1])} ...)")
        return "".join(output.texts).rstrip("\n")

    def command(self, node: Node) -> Truth:
        self._reached.add(node)
        redirects = syntax.redirects_of(node)
        # The grammar takes the words after `> log` for more files.
        late = [n for each in redirects for n in each.children_by_field_name("destination")[1:]]
        named = node.children_by_field_name("name") + node.children_by_field_name("argument")
        words = self.words.split(named + late)
        targets = filter(None, (each.child_by_field_name("destination") for each in redirects))
        files, fed = [*map(self.words.whole, targets)], self._fed(redirects)
        if words[:1] in (["cat"], ["tee"]) and fed and (written := files + words[1:]):
            self._written[posixpath.basename(written[0])] = fed
            return True
        if words == ["cat"] and self._output is None and not syntax.is_piped(node, redirects):
            return True  # it shows a text
        saved = {}
        for assignment in (part for part in node.children if part.type == "variable_assignment"):
            name = source_of(assignment.children[0])
            saved[name] = self.variables.values.get(name)
            self.assign(assignment)
        names, output, first = self.names, self._output, len(self.found.launches)
        variables = " ".join(re.findall(r"\$\{?\w+", source_of(node)))
        self.names = [syntax.comment_above(node), *names, variables, *files]
        self._output = None if files else output
        try:
            return self.execute(words, self.place(node), fed)
        finally:
            if _DEVICES in saved and is_known(devices := self.variables.text(_DEVICES)):
                for launch in self.found.launches[first : first + 1]:
                    launch.gpus = devices.count(",") + 1
            self.names, self._output = names, output
            self.restore(saved if words else {})

    def execute(self, words: list[str], where: str, fed: str | None = None) -> Truth:
        """`fed` is its standard input, where the script gives that."""
        if not words:
            return True
        name, rest = words[0], words[1:]
        if name in self.functions:
            return self.call(self.functions[name], rest)
        if name in ("break", "continue", "return", "exit"):
            return self._jump(name, rest[:1] in ([], ["0"]))
        if name in ("true", ":", "false"):
            return name != "false"
        if name == "getopts":
            return False if self.variables.assumes_unset else None
        if name == "test":
            return decide(rest, self.variables)
        if set_variables(words, fed, self.variables):
            return None if name == "read" else True
        if self._output is not None:
            text = fed if words == ["cat"] else output_of(words, self.variables)
            if text is None or len(self.arms) > self._output.arms:
                text = unknown(f"$({described(name)} ...)")
            self._output.texts.append(text)
        if name == "eval":
            self._nest(partial(self.read_inner, " ".join(rest), where), where)
        elif name in ("source", ".") and rest:
            self._read_named(rest[0], where, "its variables are not known")
        elif not _MENTIONS.fullmatch(name):
            self._wrappers.append(words)
            with self.doubting(spreading(words)):
                self._start(words, where, fed)
            self._wrappers.pop()
        self._stops += bool(_STOPS.search(" ".join(words[:4])))
        is_asked = self.is_testing or _PROBES.fullmatch(name) or words[:2] == ["command", "-v"]
        return None if is_asked else True

    def _start(self, words: list[str], where: str, fed: str | None) -> None:
        environment = {k: v for k, v in self.variables.values.items() if isinstance(v, str)}
        if inner := inner_script(words):
            with self.subshell():
                self._pass(words, inner[1])
                self._nest(partial(self.read_inner, inner[0], where), where)
        elif launch := find_launch(words, environment, self._text_of):
            self._add(launch, where)
        elif fed and NAMES_A_LAUNCH.search(fed) and self._output is None:
            if found := self._read_manifest(fed, where):
                for launch in found.launches:
                    self._add(launch, where)
                self.found.warnings += found.warnings
            else:
                with self.subshell():
                    self._nest(partial(self.read_inner, fed, where), where)
        elif (at := script_named(words)) is not None:
            with self.subshell():
                self._pass(words[:at], words[at + 1 :])
                self._read_named(words[at], where, "any server that it starts is left out")
        elif problem := unread_server(words):
            self._warn(where, problem)

    def _pass(self, wrapper: list[str], arguments: list[str]) -> None:
        """What a script gets from the command that starts it."""
        for word in wrapper:
            name, equals, value = word.removeprefix("--env=").partition("=")
            if equals and name.isidentifier():
                self.variables.set(name, value)
        self.variables.set(ARGUMENTS, indexed(arguments))

    def _add(self, launch: Launch, where: str) -> None:
        launch.where, launch.arms = where, self.arms
        launch.names = launch.names + self.names[::-1]
        launch.doubts = launch.doubts + self.all_doubts()
        self.variables.note_choice(launch.settings.get("--disaggregation-mode", ""), "decode")
        same = repr((launch.settings, self._wrappers, self.variables.values.get(_DEVICES)))
        if not launch.is_router and same in self._stops_before and not self.arms:
            if self._stops_before[same] < self._stops:
                self._warn(where, "it is stopped and started again, and was counted once")
                return
            launch.doubts.append("the very same command is run again, and counts as a replica")
        self._stops_before.setdefault(same, self._stops)
        self.found.launches.append(launch)

    def _jump(self, kind: str, succeeded: bool) -> Truth:
        # Before any launch, an exit guards against a missing argument, which a real run has.
        if kind == "exit" and not self.arms and not (succeeded and self.found.launches):
            return True
        raise Jump(kind, succeeded)

    def _fed(self, redirects: list[Node]) -> str | None:
        for redirect in redirects:
            parts = {part.type: source_of(part) for part in redirect.children}
            if redirect.type == "herestring_redirect":
                return self.words.whole(redirect.named_children[-1])
            if redirect.type == "heredoc_redirect":
                body, is_quoted = (
                    parts.get("heredoc_body", ""),
                    not parts["heredoc_start"][0].isalnum(),
                )
                return body if is_quoted else self.words.within(body)
        return None

    def _text_of(self, path: str) -> str | None:
        return self._written.get(posixpath.basename(path)) or self._find_file(path)

    def _read_named(self, path: str, where: str, otherwise: str) -> None:
        name = described(posixpath.basename(path))
        if _SETS_UP_SHELL.search(path):
            return
        if (text := self._text_of(path)) is None:
            self._warn(where, f"{name} was not found beside this file, so {otherwise}")
        else:
            self._nest(partial(self.read_file, text, name), where)

    def _nest(self, read: Callable[[], None], where: str) -> None:
        if self._nesting == _MAX_NESTING:
            self._warn(where, f"scripts within scripts are read only {_MAX_NESTING} deep")
            return
        self._nesting += 1
        try:
            read()
        finally:
            self._nesting -= 1

    def _is_missed(self, node: Node) -> bool:
        return (
            node.type == "command"
            and node not in self._reached
            and not _MENTIONS.fullmatch(source_of(node.child_by_field_name("name")))
            and bool(NAMES_A_SERVER.search(source_of(node)))
        )

    def _warn(self, where: str, problem: str) -> None:
        self.found.warnings.append(f"{where}: {problem}")
