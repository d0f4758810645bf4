"""A flag that takes one value may be given once. Click would keep the last and say nothing."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand


class Verb(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(given).items():
            if count > 1 and not (flag.multiple or ctx.resilient_parsing):
                ctx.fail(f"{flag.opts[0]} is given {count} times, and takes one value")
        return super().parse_args(ctx, args)
