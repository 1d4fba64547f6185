"""Help in the manual's notation, and a way on from the usual slips."""

import re
from typing import Any

from typer.core import TyperCommand, TyperGroup

_RANGE = re.compile(r"; [\d.<=]*x[\d.<>=]+(?=\]$)|  \[[\d.<=]*x[\d.<>=]+\]$")
_OTHER_TOOLS_WORDS = {
    **dict.fromkeys(("start", "run", "up", "launch", "deploy"), "serve"),
    **dict.fromkeys(("ps", "ls", "list"), "status"),
    **dict.fromkeys(("down", "kill", "rm"), "stop"),
}
_STRAY_WORDS = re.compile("No such option|Got unexpected extra")
_AFTER_STRAY_WORDS = {
    "serve": "The engine's own flags go after --, and a recipe's keys in --set KEY=VALUE.",
    "import": "To import a command, run `launcher import` alone, and paste it.",
}


class Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (meant := _OTHER_TOOLS_WORDS.get(args[0])) and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean {meant!r}?")
        return super().resolve_command(ctx, args)


class Command(TyperCommand):
    """Each argument's metavar says all: `[NAME]`, `HOST...`. Typer would add its own marks."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(argument.metavar for argument in self._of_kind(ctx, "argument"))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(each.metavar, each.help) for each in self._of_kind(ctx, "argument")]
        records = (option.get_help_record(ctx) for option in self._of_kind(ctx, "option"))
        options = [(names, _RANGE.sub("", text)) for names, text in records]
        for title, rows in (("Arguments", arguments), ("Options", options)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as problem:  # typer does not export its classes for usage errors
            said = problem.format_message() if hasattr(problem, "format_message") else ""
            if _STRAY_WORDS.match(said) and (hint := _AFTER_STRAY_WORDS.get(self.name or "")):
                ctx.fail(f"{said}\n{hint}")
            raise

    def _of_kind(self, ctx: Any, kind: str) -> list[Any]:
        return [each for each in self.get_params(ctx) if each.param_type_name == kind]
