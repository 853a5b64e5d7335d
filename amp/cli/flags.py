"""The command line's grammar. A flag that is not given is absent, so the API's default holds."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from amp.errors import InputError
from amp.version import __version__

_EXIT_CODES = (
    "exit codes: 0 done, 1 failed, 2 bad usage or input, 3 inconclusive under --strict, "
    "70 internal error, 130 interrupted"
)
_Add = Callable[..., object]
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_REPEATED: dict[str, Any] = {"action": "append"}


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(**{"argument_default": argparse.SUPPRESS, "allow_abbrev": False, **settings})

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")

    def flags(self) -> dict[str, argparse.Action]:
        return {name[2:]: action for action in self._actions for name in action.option_strings if name[1] == "-"}

    def repeats(self, flag: str) -> bool:
        return isinstance(self.flags()[flag], argparse._AppendAction)


def make_parsers() -> tuple[Parser, dict[str, Parser]]:
    """The main parser, and each command's."""
    parser = Parser(
        prog="amp",
        description="Convert ONNX models to fp16 or bf16, and verify their numerics without a GPU.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=f"amp {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *sections: tuple[str, Callable[[_Add], None]]) -> Parser:
        made: Parser = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)
        for title, fill in sections:
            fill(made.add_argument_group(title).add_argument)
        made.add_argument("--config", metavar="FILE", help="options in TOML (default: [tool.amp] in ./pyproject.toml)")
        return made

    lists, nodes = ("lists", _lists), ("precision", _precision)
    running, judging, reports = ("running", _running), ("verifying", _judging), ("reports", _reports)
    converting = [("converting", _converting), ("loss scaling, for training steps", _loss_scaling)]
    convert = command(
        "convert",
        "convert a model, and verify the result",
        lists,
        nodes,
        running,
        judging,
        *converting,
        reports,
    )
    convert.add_argument("model", nargs="?", metavar="MODEL", help="default: every model in the configuration")
    verify = command("verify", "judge any tool's conversion against the original", running, judging, reports)
    verify.add_argument("model", metavar="ORIGINAL")
    verify.add_argument("converted", metavar="CONVERTED")
    inspect = command("inspect", "show a model's precisions, and why nodes are fp32", lists, nodes, running, reports)
    inspect.add_argument("model", metavar="MODEL")
    return parser, {
        "convert": convert,
        "verify": verify,
        "inspect": inspect,
        "lists": command("lists", "print the op lists in force", lists),
    }


def _lists(add: _Add) -> None:
    add("--dtype", choices=("fp16", "bf16"), help="default: fp16")
    add("--allow", metavar="OP", help="run this op in 16 bits", **_REPEATED)
    add("--deny", metavar="OP", help="keep this op in fp32", **_REPEATED)
    add("--fallback", metavar="OP", help="let this op follow its neighbours", **_REPEATED)
    add("--lists", metavar="FILE", help="a TOML file that extends or replaces the built-in lists")


def _precision(add: _Add) -> None:
    add("--level", choices=("conservative", "balanced", "aggressive", "weights"), help="default: balanced")
    add("--keep-fp32", metavar="GLOB", help="keep nodes in fp32, by name or an output's name", **_REPEATED)
    add("--force-low", metavar="GLOB", help="run nodes in 16 bits, whatever the hazards", **_REPEATED)
    add(
        "--io",
        metavar="[NAME=]keep|low",
        help="inputs and outputs stay fp32 (default) or become 16-bit",
        **_REPEATED,
    )
    add("--low-weights", help="store the weights of fp32 nodes in 16 bits too", **_SWITCH)
    add("--fuse-norms", help="replace spelled-out norms by one op where the opset has it (default)", **_SWITCH)
    add("--freeze-initializers", help="make weights that are listed as inputs plain weights", **_SWITCH)


def _running(add: _Add) -> None:
    add(
        "--data",
        metavar="PATH",
        help="real inputs: .npz, .npy, a folder of them, test_data_set_*, Polygraphy JSON",
    )
    add(
        "--target",
        metavar="NAME",
        help="onnx (default), cuda, tensorrt, directml, webgpu, cpu, or a TOML file",
    )
    add("--custom-ops", metavar="LIB", help="a library of custom ops for onnxruntime", **_REPEATED)


def _judging(add: _Add) -> None:
    add("--shape", metavar="NAME=1x128", help="the shape of a made-up input", **_REPEATED)
    add(
        "--tolerance",
        metavar="[NAME=]X",
        help="relative L2 error (default: 2e-2 in fp16, 8e-2 in bf16)",
        **_REPEATED,
    )
    add("--atol", type=float, metavar="X", help="judge each element, as numpy.allclose does")
    add("--rtol", type=float, metavar="X", help="see --atol")
    add("--metric", metavar="MODULE:FUNCTION", help="judge by your own score in place of output error")
    add("--max-drop", type=float, metavar="X", help="how much worse the metric may get")
    add("--lower-is-better", help="the metric is an error rate or a loss", **_SWITCH)
    add("--provider", metavar="NAME", help="verify on a real execution provider, such as cuda or webgpu")
    add("--provider-option", metavar="KEY=VALUE", **_REPEATED)
    add("--min-top1", metavar="SHARE", help="gate: the least top-1 agreement")
    add("--min-work", metavar="SHARE", help="gate: the least share of multiply-adds in 16 bits")
    add(
        "--max-size",
        metavar="SIZE",
        help="gate: the largest size, as a share of the original's or like 300MB",
    )
    add("--strict", help="exit 3 if the verdict is inconclusive", **_SWITCH)
    add("--trace", help="measure the error of inner tensors (always done on failure and for HTML)", **_SWITCH)


def _converting(add: _Add) -> None:
    add("-o", "--output", metavar="OUT", help="default: MODEL.fp16.onnx or MODEL.bf16.onnx")
    add("--verify", help="verify the result (default)", **_SWITCH)
    add("--eval-data", metavar="PATH", help="inputs that only the verdict sees")
    add("--keep-failed", help="write the model even if it failed", **_SWITCH)
    add("--tune", help="move nodes to fp32 until the tolerance is met (default)", **_SWITCH)
    add("--max-trials", type=int, metavar="N", help="the tuner's budget (default: 200)")
    add("--save-plan", metavar="FILE", help="write every decision as JSON")
    add("--plan", metavar="FILE", help="replay a saved plan, with no calibration or search")


def _loss_scaling(add: _Add) -> None:
    add("--loss-seed", metavar="NAME", help="the tensor that starts the backward pass")
    add("--gradients", metavar="GLOB", help="the outputs that are gradients", **_REPEATED)
    add("--loss-scale", type=float, metavar="X", help="the first scale (default: 65536)")
    add("--scale-growth", type=float, metavar="X", help="the factor after good steps (default: 2)")
    add("--growth-interval", type=int, metavar="N", help="good steps in a row before it grows (default: 2000)")
    add("--scale-backoff", type=float, metavar="X", help="the factor after overflow (default: 0.5)")
    add("--backoff-interval", type=int, metavar="N", help="bad steps in a row before it shrinks (default: 1)")
    add("--fixed-scale", help="never change the scale", **_SWITCH)


def _reports(add: _Add) -> None:
    add("--report", metavar="FILE", help="write a report: .json, .md, .xml (JUnit) or .html", **_REPEATED)
    add("--json", help="print the JSON report in place of the summary", **_SWITCH)
