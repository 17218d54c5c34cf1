"""Prints what a version offers its users and what it requires of them. The arguments are dotted names.

Every version runs this file, so it names no internal module.
"""

import ast
import inspect
import io
import json
import pkgutil
import re
import runpy
import sys
import textwrap
from contextlib import redirect_stdout
from unittest import mock

import typer

import egopipe

offers = set()
hidden = set()  # flags that `--help` leaves out
requires = {}  # for each command, function or config section, what a user must give it


def command_line():
    """Takes the application that `python -m egopipe` calls, since `--help` leaves out hidden flags."""
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        runpy.run_module("egopipe", run_name="__main__")
    return typer.main.get_command(call.call_args.args[0])


def add_command(name, command):
    offers.add(f"command: {name}")
    required = requires[f"command: {name}"] = []
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in arguments:
            forms = [f"argument {arguments.index(parameter)}"]
        else:
            value = "" if parameter.is_flag else " VALUE"
            forms = [flag + value for flag in (*parameter.opts, *parameter.secondary_opts)]
        if parameter.required:
            required.append(forms[0])
        # The choices come from the help, as each release of typer keeps them somewhere else.
        usage, _ = parameter.get_help_record(command.context_class(command)) or ("", "")
        choices = re.findall(r"[\w-]+(?=\|)|(?<=\|)[\w-]+", usage)
        forms += [f"{forms[0]} = {choice}" for choice in choices]
        forms += [f"{forms[0]} repeated"] if parameter.multiple else []
        forms += [f"{forms[0]} from ${parameter.envvar}"] if parameter.envvar else []
        (hidden if parameter.hidden else offers).update(f"flag: {name} {form}" for form in forms)
    for word, subcommand in getattr(command, "commands", {}).items():
        add_command(f"{name} {word}", subcommand)


def add_config_keys(command):
    with redirect_stdout(io.StringIO()) as page:
        command.main(["reference"], standalone_mode=False)
    for section in re.split(r"^## ", page.getvalue(), flags=re.MULTILINE)[1:]:
        heading = f"key: {section.splitlines()[0].replace('`', '')}"
        rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*)", section, re.MULTILINE)
        requires[heading] = [key for key, default, _ in rows if default == "required"]
        for key, _, meaning in rows:
            choices = re.findall(r"`(.*?)`", meaning.partition("Choices:")[2])
            offers.update([f"{heading}: {key}", *(f"{heading}: {key} = {choice}" for choice in choices)])


def add_function(name, function):
    required = requires[f"python: {name}"] = []
    signature = inspect.signature(function)
    for position, each in enumerate(signature.parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            offers.add(f"python: {name}({each.kind.description})")
            continue
        if each.kind != each.KEYWORD_ONLY:
            offers.add(f"python: {name}({each.name} at position {position})")
        if each.kind != each.POSITIONAL_ONLY:
            offers.add(f"python: {name}({each.name}=)")
        if each.default is each.empty:
            required.append(each.name)
    return signature.return_annotation


def is_ours(value):
    return inspect.isclass(value) and value.__module__.partition(".")[0] == "egopipe"


def add_members(name, cls):
    for base in filter(is_ours, cls.__mro__):
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base))))
        assigned = [
            node.attr
            for node in nodes
            if isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
        ]
        for member in {*vars(base), *inspect.get_annotations(base), *assigned}:
            if member.startswith("_") and member not in ("__len__", "__iter__", "__getitem__", "__enter__"):
                continue
            offers.add(f"python: {name}.{member}")
            if not member.startswith("_") and inspect.isroutine(method := getattr(cls, member, None)):
                add_function(f"{name}.{member}", method)


def add_name(name):
    try:
        value = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return
    offers.add(f"python: {name}")
    if inspect.isclass(value):
        add_members(name, value)
        if issubclass(value, Exception):
            offers.update(f"python: {name} is caught as {base.__name__}" for base in value.__mro__)
        else:
            add_function(name, value)
    elif callable(value) and is_ours(result := add_function(name, value)):
        add_members(f"{name}()", result)


if __name__ == "__main__":
    root = command_line()
    add_command("egopipe", root)
    add_config_keys(root)
    offers.update(f"__all__: {name}" for name in egopipe.__all__)
    for name in {*sys.argv[1:], *(f"egopipe.{name}" for name in egopipe.__all__)}:
        add_name(name)
    print(json.dumps({"offers": sorted(offers), "hidden": sorted(hidden), "requires": requires}))
