"""Every option, declared once. Its flag, its keyword and its configuration key all follow from its field.

The fields are grouped by the stage that reads them, and each group is one section of `--help`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from amp import options as parse
from amp.choices import Dtype, FileLayout, IoMode, Level, OutputKind, Padding
from amp.errors import InputError, unknown
from amp.options import Option, Pairs, Use, flag_of

ModelCommand = Literal["convert", "verify", "inspect"]
Command = Literal[ModelCommand, "lists"]

Progress = Callable[[str, int, int | None], None]
"""Called with the stage, the steps done, and the steps in all."""


def _no_progress(stage: str, done: int, total: int | None) -> None:
    pass


def _ops(summary: str) -> Option:
    return Option(summary, "OP", parse.op_names, repeats=True, in_plan=True)


def _globs(summary: str) -> Option:
    return Option(summary, "GLOB", parse.names, repeats=True, in_plan=True)


@dataclass(frozen=True)
class Section:
    title: ClassVar[str]
    commands: ClassVar[tuple[Command, ...]]


@dataclass(frozen=True)
class OpLists(Section):
    title = "lists"
    commands = ("convert", "inspect", "lists")

    dtype: Annotated[Dtype | None, Option("default: fp16", "fp16|bf16", parse.dtype)] = None
    allow: Annotated[tuple[str, ...], _ops("run this op in 16 bits")] = ()
    deny: Annotated[tuple[str, ...], _ops("keep this op in fp32")] = ()
    fallback: Annotated[tuple[str, ...], _ops("let this op follow its neighbours")] = ()
    lists: Annotated[
        Path | None,
        Option("TOML that extends or replaces the built-in lists", "FILE", parse.path, paths=Use.READ, in_plan=True),
    ] = None


@dataclass(frozen=True)
class Precision(Section):
    title = "precision"
    commands = ("convert", "inspect")

    level: Annotated[
        Level, Option("conservative, balanced (default), aggressive or weights", "LEVEL", parse.choice(Level))
    ] = Level.BALANCED
    keep_fp32: Annotated[tuple[str, ...], _globs("keep nodes in fp32, by name or an output's name")] = ()
    force_low: Annotated[tuple[str, ...], _globs("run nodes in 16 bits, whatever the hazards")] = ()
    io: Annotated[
        Pairs[IoMode],
        Option(
            "inputs and outputs stay fp32 (default) or become 16-bit",
            "[NAME=]keep|low",
            parse.pairs(parse.choice(IoMode), bare="*"),
            repeats=True,
            in_plan=True,
        ),
    ] = ()
    low_weights: Annotated[bool, Option("store the weights of fp32 nodes in 16 bits too", in_plan=True)] = False


@dataclass(frozen=True)
class Preparing(Section):
    title = "preparing the graph"
    commands = ("convert", "inspect")

    fuse: Annotated[
        bool, Option("fuse attention, norms and activations, and fold constants (default)", in_plan=True)
    ] = True
    opset: Annotated[int, Option("raise the opset to N, which opens its fused ops", "N", parse.count, in_plan=True)] = 0
    padding: Annotated[
        Padding,
        Option(
            "where masks have their zeros: anywhere (default), at the end, or nowhere",
            "any|right|none",
            parse.choice(Padding),
            in_plan=True,
        ),
    ] = Padding.ANY
    fuse_norms: Annotated[bool, Option("replace spelled-out norms by one op (default)", in_plan=True)] = True
    freeze_initializers: Annotated[
        bool, Option("make weights that are listed as inputs plain weights", in_plan=True)
    ] = False


@dataclass(frozen=True)
class Running(Section):
    title = "running"
    commands = ("convert", "verify", "inspect")

    data: Annotated[
        tuple[Any, ...],
        Option(
            "real inputs: text (a sample a line), pictures, sound, what `amp record` wrote, .npz, or a folder of them",
            "PATH",
            parse.sample_sources,
            repeats=True,
            paths=Use.READ,
        ),
    ] = ()
    target: Annotated[
        str | Path | None,
        Option(
            "onnx (default), cuda, tensorrt, directml, webgpu, openvino, cpu, arm, or a TOML file",
            "NAME",
            parse.name_or_toml,
            paths=Use.READ,
        ),
    ] = None
    custom_ops: Annotated[
        tuple[Path, ...],
        Option("a library of custom ops for onnxruntime", "LIB", parse.paths, repeats=True, paths=Use.READ),
    ] = ()
    also_read: Annotated[tuple[Path, ...], Option("", paths=Use.READ, is_flag=False, is_keyword=False)] = ()
    """What else the command reads: its configuration, and the files of its other models."""
    progress: Annotated[Progress, Option("", parse=parse.function, is_flag=False)] = _no_progress


@dataclass(frozen=True)
class Judging(Section):
    title = "verifying"
    commands = ("convert", "verify")

    shape: Annotated[
        Pairs[tuple[int, ...]],
        Option("the shape of a made-up input", "NAME=1x128", parse.pairs(parse.shape), repeats=True),
    ] = ()
    tolerance: Annotated[
        Pairs[float],
        Option(
            "relative error (default: 0.02 in fp16, 0.08 in bf16, 0.05 with --bits 8, 0.25 with --bits 4)",
            "[NAME=]X",
            parse.pairs(parse.margin, bare="*"),
            repeats=True,
        ),
    ] = ()
    judge: Annotated[
        Pairs[OutputKind],
        Option(
            f"how an output is read: {', '.join(OutputKind)}",
            "NAME=KIND",
            parse.pairs(parse.choice(OutputKind), bare="*"),
            repeats=True,
            needs_verifying=True,
        ),
    ] = ()
    max_shape: Annotated[
        Pairs[tuple[int, ...]],
        Option("the largest shape of an input in use", "NAME=1x4096", parse.pairs(parse.shape), repeats=True),
    ] = ()
    state: Annotated[
        Pairs[str], Option("feed an output back to an input, step after step", "IN=OUT", parse.pairs(str), repeats=True)
    ] = ()
    steps: Annotated[
        int | None, Option("how many steps the state is fed back; 0 for none", "N", parse.count, needs_verifying=True)
    ] = None
    atol: Annotated[float | None, Option("judge each element, as numpy.allclose does", "X", parse.margin)] = None
    rtol: Annotated[float | None, Option("see --atol", "X", parse.margin)] = None
    metric: Annotated[
        Callable[..., float] | str | None,
        Option("judge by your own score, not by output error", "MODULE:FUNCTION", parse.function, needs_verifying=True),
    ] = None
    max_drop: Annotated[float | None, Option("how much worse the metric may get", "X", parse.margin)] = None
    lower_is_better: Annotated[bool, Option("the metric is an error rate or a loss")] = False
    provider: Annotated[
        str | None, Option("verify on a real provider, such as cuda or webgpu", "NAME", str, needs_verifying=True)
    ] = None
    provider_option: Annotated[
        Pairs[str], Option("an option of that provider", "KEY=VALUE", parse.pairs(str, split_first=True), repeats=True)
    ] = ()
    trace: Annotated[bool, Option("measure the error of inner tensors (always done on failure and for HTML)")] = False

    def __post_init__(self) -> None:
        if (self.metric is None) != (self.max_drop is None):
            raise InputError("--metric and --max-drop go together")
        if self.provider_option and not self.provider:
            raise InputError("--provider-option needs --provider")


@dataclass(frozen=True)
class Gates(Section):
    title = "gates"
    commands = ("convert", "verify")

    min_top1: Annotated[
        float | None, Option("the least top-1 agreement", "SHARE", parse.share, needs_verifying=True)
    ] = None
    min_work: Annotated[float | None, Option("the least share of multiply-adds in 16 bits", "SHARE", parse.share)] = (
        None
    )
    max_size: Annotated[
        float | None, Option("the largest size, as a share of the original's or like 300MB", "SIZE", parse.size)
    ] = None
    strict: Annotated[bool, Option("exit 3 if the verdict is inconclusive", needs_verifying=True)] = False

    def most_bytes(self, original_size: int) -> float | None:
        return self.max_size * original_size if self.max_size is not None and self.max_size <= 1 else self.max_size


@dataclass(frozen=True)
class Converting(Section):
    title = "converting"
    commands = ("convert",)

    bits: Annotated[
        int | None,
        Option("quantise the weights, each to as few bits as it bears, and to no fewer than this", "8|4", parse.bits),
    ] = None
    verify: Annotated[bool, Option("verify the result (default)")] = True
    eval_data: Annotated[
        tuple[Any, ...],
        Option(
            "inputs that only the verdict sees",
            "PATH",
            parse.sample_sources,
            repeats=True,
            paths=Use.READ,
            needs_verifying=True,
        ),
    ] = ()
    tune: Annotated[bool, Option("move nodes to fp32 until the tolerance is met (default)", in_plan=True)] = True
    max_trials: Annotated[int, Option("the tuner's budget (default: 200)", "N", parse.count, in_plan=True)] = 200
    max_time: Annotated[
        float | None,
        Option("a limit for the whole conversion; tuning stops in time", "SECONDS", parse.margin, in_plan=True),
    ] = None
    plan: Annotated[Path | None, Option("replay a saved plan, with no search", "FILE", parse.path, paths=Use.READ)] = (
        None
    )


@dataclass(frozen=True)
class Writing(Section):
    title = "files"
    commands = ("convert",)

    output: Annotated[
        Path | None,
        Option("default: MODEL.fp16.onnx, or FOLDER.fp16", "OUT", parse.path, short="-o", paths=Use.WRITTEN),
    ] = None
    layout: Annotated[
        FileLayout, Option("file names: as they were (default), or the Hub's", "same|hub", parse.choice(FileLayout))
    ] = FileLayout.SAME
    data_file: Annotated[str | None, Option("the file for the weights, or none", "NAME|inline", parse.file_name)] = None
    keep_data_names: Annotated[bool, Option("", is_flag=False, is_keyword=False)] = False
    """Set for the models of a folder, whose data files keep their names."""
    keep_failed: Annotated[bool, Option("write the model even if it failed")] = False
    save_plan: Annotated[Path | None, Option("write every decision as JSON", "FILE", parse.path, paths=Use.WRITTEN)] = (
        None
    )


@dataclass(frozen=True)
class Scaling(Section):
    title = "loss scaling, for training steps"
    commands = ("convert",)

    loss_seed: Annotated[str, Option("the tensor that starts the backward pass", "NAME", str, in_plan=True)] = ""
    gradients: Annotated[tuple[str, ...], _globs("the outputs that are gradients")] = ()
    loss_scale: Annotated[float, Option("the first scale (default: 65536)", "X", parse.number, in_plan=True)] = 2.0**16
    scale_growth: Annotated[
        float, Option("the factor after good steps (default: 2)", "X", parse.number, in_plan=True)
    ] = 2.0
    growth_interval: Annotated[
        int, Option("good steps in a row before it grows (default: 2000)", "N", parse.count, in_plan=True)
    ] = 2000
    scale_backoff: Annotated[
        float, Option("the factor after overflow (default: 0.5)", "X", parse.number, in_plan=True)
    ] = 0.5
    backoff_interval: Annotated[
        int, Option("bad steps in a row before it shrinks (default: 1)", "N", parse.count, in_plan=True)
    ] = 1
    fixed_scale: Annotated[bool, Option("never change the scale", in_plan=True)] = False


@dataclass(frozen=True)
class Reporting(Section):
    title = "reports"
    commands = ("convert", "verify", "inspect")

    report: Annotated[
        tuple[Path, ...],
        Option("write a report: .json, .md, .xml (JUnit) or .html", "FILE", parse.paths, True, paths=Use.WRITTEN),
    ] = ()
    verbose: Annotated[bool, Option("print all that the summary leaves out", is_keyword=False)] = False
    json: Annotated[bool, Option("print the JSON report in place of the summary", is_keyword=False)] = False
    debug: Annotated[bool, Option("log each decision to stderr", is_keyword=False)] = False


@dataclass(frozen=True)
class Settings:
    op_lists: OpLists
    precision: Precision
    preparing: Preparing
    running: Running
    judging: Judging
    gates: Gates
    converting: Converting
    writing: Writing
    scaling: Scaling
    reporting: Reporting
    given: tuple["Given", ...] = field(default=(), repr=False)
    """The options that the user set."""

    def __post_init__(self) -> None:
        for name, option, value in self.given:
            if option.needs_verifying and value is not False and not self.converting.verify:
                raise InputError(f"{flag_of(name)} needs verification; drop --no-verify")

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Settings":
        """From values that their options have parsed."""
        sections = {}
        for attribute, section in _SECTIONS.items():
            own = {name: values[name] for name in options_of(section) if name in values}
            sections[attribute] = section(**own)
        given = tuple(Given(name, OPTIONS[name], value) for name, value in values.items())
        return cls(**sections, given=given)

    @classmethod
    def from_keywords(cls, command: Command, keywords: Mapping[str, Any]) -> "Settings":
        """A keyword that is None counts as not given."""
        known = [name for name, option in options_for(command).items() if option.is_keyword]
        if command == "verify":  # it returns its report whatever the verdict
            known.remove("strict")
        values = {}
        for name, value in keywords.items():
            if name not in known:
                raise unknown("keyword", name, sorted(known))
            if value is not None:
                values[name] = OPTIONS[name].parsed(name, value)
        return cls.of(values)

    @property
    def values(self) -> dict[str, Any]:
        """The options that are set, by name."""
        return {given.name: given.value for given in self.given}

    def but(self, **values: Any) -> "Settings":
        """The same settings with some parsed values replaced."""
        return self.of(self.values | values)

    def has(self, name: str) -> bool:
        return any(given.name == name for given in self.given)


class Given(NamedTuple):
    name: str
    option: Option
    value: Any

    @property
    def flag(self) -> str:
        return flag_of(f"no_{self.name}" if self.value is False else self.name)


def options_of(section: type[Section]) -> dict[str, Option]:
    return {name: annotation.__metadata__[0] for name, annotation in section.__annotations__.items()}


def sections_for(command: Command) -> list[type[Section]]:
    return [section for section in _SECTIONS.values() if command in section.commands]


def options_for(command: Command) -> dict[str, Option]:
    return {name: option for section in sections_for(command) for name, option in options_of(section).items()}


_SECTIONS: dict[str, Any] = {entry.name: entry.type for entry in fields(Settings) if entry.name != "given"}
OPTIONS = options_for("convert")
