"""The command line's grammar, built with click from the declared options."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import click
from click.core import ParameterSource

from amp.cli.exits import INTERRUPTED
from amp.cli.launch import Program
from amp.options import Option, flag_of
from amp.settings import Command, options_for, options_of, sections_for
from amp.version import __version__

_EXIT_CODES = (
    "exit codes: 0 done, 1 failed, 2 bad usage or input, 3 inconclusive under --strict, "
    "70 internal error, 130 interrupted"
)
_EVERYDAY = ["data", "output", "target", "dtype", "bits", "layout", "tolerance", "strict", "report", "verbose"]


class _ModelCommand(click.Command):
    """A command whose options are those that `amp.settings` declares for it, shown in sections."""

    def __init__(self, command: Command, summary: str, arguments: Sequence[click.Argument] = ()) -> None:
        self._command, self._arguments = command, arguments
        self._options = {name: option for name, option in options_for(command).items() if option.is_flag}
        config = click.Option(
            ["--config"],
            type=click.Path(readable=False),
            metavar="FILE",
            help="options in TOML (default: ./amp.toml, or [tool.amp] in ./pyproject.toml)",
        )
        flags = [_flag(name, option) for name, option in self._options.items()]
        super().__init__(command, params=[*arguments, *flags, config], help=summary, epilog=_EXIT_CODES)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        return super().parse_args(ctx, [*map(_with_long_output_flag, args[:end]), *args[end:]])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {parameter.name: parameter.get_help_record(ctx) for parameter in self.get_params(ctx)}
        titled = {section.title: list(options_of(section)) for section in sections_for(self._command)}
        for title, names in {"everyday options": _EVERYDAY, **titled, "other": ["config", "help"]}.items():
            if section := [row for name in names if (row := rows.pop(name, None))]:
                with formatter.section(title):
                    formatter.write_dl(section, col_max=32)

    def invoke(self, ctx: click.Context) -> int:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # amp's own process loads onnxruntime too
        from amp.cli.commands import run  # here, so that --help does not wait for onnx

        # A flag that is not given stays absent, so that the configuration, or the default, holds.
        flags = {}
        for name, option in self._options.items():
            if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE:
                flags[name] = option.parsed(name, ctx.params[name])
        models: list[str] = []
        for argument in self._arguments:
            given = ctx.params[argument.name or ""]
            models += given if argument.nargs == -1 else [given]
        try:
            return run(self._command, [model for model in models if model], flags, ctx.params["config"])
        except BrokenPipeError:  # as in `amp lists | head`; click would exit with 1, which means "failed"
            return INTERRUPTED


def _flag(name: str, option: Option) -> click.Option:
    if not option.metavar:
        return click.Option([f"{flag_of(name)}/{flag_of(f'no_{name}')}"], help=option.help)
    spellings = [*filter(None, [option.short]), flag_of(name)]
    kind: Any = click.Path(readable=False) if option.paths else str  # so that shells complete file names
    return click.Option(spellings, type=kind, metavar=option.metavar, multiple=option.repeats, help=option.help)


def _model(name: str) -> click.Argument:
    return click.Argument([name], type=click.Path(readable=False))


@click.group(no_args_is_help=False, context_settings={"help_option_names": ["-h", "--help"]}, epilog=_EXIT_CODES)
@click.version_option(__version__, message="amp %(version)s")
def amp() -> None:
    """Convert ONNX models to fp16, bf16 or fewer bits, and verify them without a GPU."""


amp.add_command(
    _ModelCommand(
        "convert",
        "Convert models, or a folder of them, and verify the results.\n\n"
        "OWNER/NAME is fetched from Hugging Face. With no model, all those in the configuration are converted.",
        [
            click.Argument(
                ["models"], type=click.Path(readable=False), nargs=-1, metavar="[MODEL... | FOLDER | OWNER/NAME]"
            )
        ],
    )
)
amp.add_command(
    _ModelCommand(
        "verify",
        "Judge any tool's conversion against the original: two models, or two folders.",
        [_model("original"), _model("converted")],
    )
)
amp.add_command(
    _ModelCommand(
        "inspect", "Show the precisions of a model, or of a folder's, and why nodes are fp32.", [_model("model")]
    )
)
amp.add_command(_ModelCommand("lists", "Print the op lists in force."))


class _ScriptCommand(click.Command):
    """A command that runs a Python program. All that follows the program's name is the program's, as under python."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.allow_interspersed_args = False
        self.params += [
            click.Option(["-m", "is_module"], is_flag=True, help="run a module, as `python -m MODULE` does"),
            click.Argument(["script"], type=click.Path(readable=False), metavar="(SCRIPT | -m MODULE)"),
            click.Argument(["arguments"], nargs=-1, type=click.UNPROCESSED, metavar="[ARG]..."),
        ]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own, rest = list[str](), list(args)
        while rest and rest[0].startswith("-") and rest[0] != "--":
            word = rest.pop(0)
            if word.startswith("-m"):  # python also takes -mMODULE
                return super().parse_args(ctx, [*own, "-m", "--", *filter(None, [word[2:]]), *rest])
            takes_value = any(word in option.opts for option in self.params if option.metavar)
            own += [_with_long_output_flag(word), *([rest.pop(0)] if takes_value and rest else [])]
        return super().parse_args(ctx, [*own, *rest])


@amp.command(cls=_ScriptCommand)
@click.option("-o", "--output", type=click.Path(readable=False), metavar="DIR", default="samples", show_default=True)
def record(output: str, is_module: bool, script: str, arguments: tuple[str, ...]) -> int:
    """Run a Python script, and save samples of what it feeds to its models.

    DIR gets a folder for each model file, and is what `amp convert --data` takes. The samples hold the data
    that the script was given. The exit code is the script's own, or 2 if nothing was recorded or saved.
    """
    from amp.cli.script import record_script

    return record_script(output, Program(script, arguments, is_module))


@amp.command(cls=_ScriptCommand)
@click.option("--target", metavar="NAME", help="whose arithmetic; default: the target of each model's conversion")
def emulate(target: str | None, is_module: bool, script: str, arguments: tuple[str, ...]) -> int:
    """Run a Python script with its 16-bit models really in 16 bits, on a CPU.

    Each fp16 or bf16 model that the script loads is replaced by an emulation that rounds as the target does.
    fp32 models run as they are. The exit code is the script's own.
    """
    from amp.cli.script import emulate_script

    return emulate_script(target, Program(script, arguments, is_module))


def _with_long_output_flag(word: str) -> str:
    """`-o=FILE` names FILE, but click would take the equals sign for a part of the name."""
    return f"--output={word[3:]}" if word.startswith("-o=") else word
