"""Serves the calls that write. Each may be repeated, and is answered once the device has it."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import SkipValidation, ValidationError

from fibmirror.api.encoding import TakesBody
from fibmirror.api.queries import Parameters
from fibmirror.api.turns import on_mirror
from fibmirror.errors import FibmirrorError
from fibmirror.mirror.interface import Controller
from fibmirror.provision import batch, specs
from fibmirror.provision.fields import Id, LinkName, Spec, explain
from fibmirror.provision.session import WriteResult
from fibmirror.provision.specs import Batch
from fibmirror.provision.tenants import gateway
from fibmirror.provision.tenants.specs import Gateway, OneTenant
from fibmirror.report.answers import Written

log = logging.getLogger(__name__)

_MAX_WAITING = 64
_TIMEOUT_SECONDS = 60
# Checking a large body takes long, so it is left to `_checked`, which holds up no other call.
_LATER = SkipValidation()  # type: ignore[type-arg]

S = TypeVar("S", bound=Spec)


class Carrier(Spec):
    up: bool


class RouteToDelete(Parameters, specs.RouteKey):
    model_config = Parameters.model_config


async def _checked(kind: type[S], body: object) -> S:
    try:
        return await asyncio.to_thread(kind.model_validate, body)
    except ValidationError as error:
        raise HTTPException(422, explain(error.errors())) from None


def _apply(wanted: Gateway, **how: Any) -> WriteResult:
    return WriteResult(gateway.apply(wanted, **how))


class _WriteQueue:
    """One write at a time, in a thread, since the kernel may take seconds over one."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._thread = ThreadPoolExecutor(1, "writes")
        self._waiting = 0

    @on_mirror
    async def write(self, response: Response, job: Callable[[], WriteResult]) -> Written:
        changes, left = await self._run(job)
        if changes:
            more = f" and {len(changes) - 1} more" if len(changes) > 1 else ""
            log.info("API: %s%s", changes[0], more)
        written = await self.answer(response, changes)
        return {**written, "left": list(left)} if left else written

    @on_mirror
    async def pretend(self, job: Callable[[], WriteResult]) -> Written:
        changes, _ = await self._run(job)
        return {"changed": bool(changes), "changes": changes, "waiting_for": None}

    async def _run(self, job: Callable[[], WriteResult]) -> WriteResult:
        if self._waiting >= _MAX_WAITING:
            raise HTTPException(429, f"{_MAX_WAITING} writes are waiting; use /v1/batch")
        self._waiting += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(job))
        finally:
            self._waiting -= 1

    async def answer(self, response: Response, changes: list[str]) -> Written:
        waiting_for = None
        timeout = _TIMEOUT_SECONDS if self._controller.sync_status().connected else 0
        try:
            await self._controller.wait(timeout)
        except FibmirrorError:
            response.status_code = 202
            waiting_for = self._controller.sync_status().waiting_for or "a round"
        return {"changed": bool(changes), "changes": changes, "waiting_for": waiting_for}


def router(controller: Controller) -> APIRouter:
    late = {"model": Written, "description": "The kernel has it, and the device not yet."}
    api = APIRouter(prefix="/v1", tags=["write"], responses={202: late}, route_class=TakesBody)
    writer = _WriteQueue(controller)

    async def write_batch(
        changes: Batch, response: Response, only: batch.Kind | None = None
    ) -> Written:
        return await writer.write(response, partial(batch.write, changes, only))

    @api.post("/batch")
    async def post_batch(changes: Annotated[Batch, _LATER], response: Response) -> Written:
        """Many objects, wholly or not at all."""
        return await write_batch(await _checked(Batch, changes), response)

    @api.put("/routes")
    async def put_route(route: specs.Route, response: Response) -> Written:
        """Adds it, or replaces the static route of that destination, table and metric."""
        return await write_batch(Batch(routes=[route]), response)

    @api.put("/policies")
    async def put_policy(policy: specs.Policy, response: Response) -> Written:
        return await write_batch(Batch(policies=[policy]), response)

    @api.put("/sids")
    async def put_sid(sid: specs.Sid, response: Response) -> Written:
        return await write_batch(Batch(sids=[sid]), response)

    @api.delete("/routes")
    async def delete_route(key: Annotated[RouteToDelete, Query()], response: Response) -> Written:
        """Deletes the static route of that destination, table and metric, if there is one."""
        return await write_batch(Batch(delete_routes=[key]), response)

    @api.delete("/policies")
    async def delete_policy(key: Annotated[RouteToDelete, Query()], response: Response) -> Written:
        """As for a route, which must have `encap seg6`."""
        return await write_batch(Batch(delete_routes=[key]), response, "policy")

    @api.delete("/sids")
    async def delete_sid(key: Annotated[RouteToDelete, Query()], response: Response) -> Written:
        """As for a route, which must have `encap seg6local`."""
        return await write_batch(Batch(delete_routes=[key]), response, "SID")

    @api.put("/nexthops")
    async def put_nexthop(nexthop: specs.Nexthop, response: Response) -> Written:
        return await write_batch(Batch(nexthops=[nexthop]), response)

    @api.put("/groups")
    async def put_group(group: specs.Group, response: Response) -> Written:
        return await write_batch(Batch(groups=[group]), response)

    @api.delete("/nexthops/{id}")
    async def delete_nexthop(id: Id, response: Response) -> Written:
        """Its static routes go too, and it leaves its groups. Refused while a daemon uses it."""
        return await write_batch(Batch(delete_nexthops=[id]), response, "nexthop")

    @api.delete("/groups/{id}")
    async def delete_group(id: Id, response: Response) -> Written:
        """Its static routes go too. Refused while a daemon uses it."""
        return await write_batch(Batch(delete_nexthops=[id]), response, "group")

    @api.put("/tenants")
    async def put_tenants(
        wanted: Annotated[Gateway, _LATER],
        response: Response,
        check: bool = False,
        prune: bool = False,
    ) -> Written:
        """As `fibmirror apply`. `check` changes nothing, and `prune` removes all other tenants."""
        job = partial(_apply, await _checked(Gateway, wanted), check=check, prune=prune)
        if not check:
            return await writer.write(response, job)
        return await writer.pretend(job)

    @api.put("/tenants/{name}")
    async def put_tenant(
        name: LinkName, tenant: Annotated[OneTenant, _LATER], response: Response
    ) -> Written:
        """Makes or changes its VLAN, VRF, SID and routes."""
        fields = {**dict(await _checked(OneTenant, tenant)), "name": name}
        alone = {"tunnel_source": fields.pop("tunnel_source"), "tenants": [fields]}
        return await writer.write(response, partial(_apply, await _checked(Gateway, alone)))

    @api.delete("/tenants/{name}")
    async def delete_tenant(name: LinkName, response: Response) -> Written:
        job = partial(_apply, Gateway(tenants=[]), remove=[name])
        return await writer.write(response, job)

    @api.put("/ports/{name}/carrier")
    @on_mirror
    async def put_carrier(name: LinkName, carrier: Carrier, response: Response) -> Written:
        """For a P4 port whose link state neither gNMI nor a link of Linux reports."""
        changed = controller.set_carrier(name, carrier.up)
        change = f"set the carrier of {name} {'up' if carrier.up else 'down'}"
        log.info("API: %s", change)
        return await writer.answer(response, [change] * changed)

    return api
