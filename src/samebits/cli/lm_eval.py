"""`samebits lm-eval`"""

import importlib
import sys

import typer

from samebits.errors import RequestError, SamebitsError, first_line, import_extra

_OTHER_COMMANDS = ("ls", "validate")
_NAMES_A_MODEL = ("--model", "-M", "--config", "-C")


def register(app: typer.Typer) -> None:
    passed_on = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command("lm-eval", context_settings=passed_on, add_help_option=False)(lm_eval)


def lm_eval(context: typer.Context) -> None:
    """Run lm-evaluation-harness on this engine. It takes the harness's own arguments."""
    harness = import_extra("lm_eval.__main__", "eval")
    importlib.import_module("samebits.interop.lm_eval")  # registers the back end
    sys.argv = ["lm-eval", *harness_arguments(context.args)]
    try:
        harness.cli_evaluate()
    except SamebitsError:
        raise
    except ValueError as error:  # how the harness reports an unknown task or a bad argument
        raise RequestError(f"lm-eval: {first_line(error)}") from None


def harness_arguments(arguments: list[str]) -> list[str]:
    """The harness's default model is `hf`. Here it is this engine."""
    if arguments[:1] and arguments[0] in _OTHER_COMMANDS:
        return arguments
    options = arguments[1:] if arguments[:1] == ["run"] else arguments
    has_model = any(option.split("=")[0] in _NAMES_A_MODEL for option in options)
    return ["run", *([] if has_model else ["--model", "samebits"]), *(options or ["--help"])]
