"""Fills a user's own tables during a test."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import ptf

from fibmirror.errors import FibmirrorError
from fibmirror.targets.p4runtime.channel import Channel
from fibmirror.targets.p4runtime.endpoint import ServerEndpoint
from fibmirror.targets.p4runtime.program import P4Program
from fibmirror.targets.p4runtime.user_tables import UserTables
from fibmirror.targets.p4runtime.wire import Schema
from harness import targets


def write_entries(document: Mapping[str, object]) -> None:
    """Makes the tables that `document` names equal to it, as if it were an entries file."""
    options = targets.bmv2_options()
    schema = Schema(P4Program.load(options.pipeline).p4info)
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(document, file)
        file.flush()
        try:
            tables = UserTables(schema, Path(file.name), shared=False)
        except FibmirrorError as error:
            raise FibmirrorError(str(error).replace(file.name, "the entries")) from None
    ptf.config["router"].call(_fill(tables, ServerEndpoint.of(options)))


async def _fill(tables: UserTables, endpoint: ServerEndpoint) -> None:
    channel = Channel(endpoint)
    try:
        await tables.fill(channel)
    finally:
        await channel.close()
