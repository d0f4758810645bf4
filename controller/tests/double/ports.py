"""Serves each port's number and state over gNMI, on the paths that Stratum supports."""

import queue
from collections.abc import Iterator, Mapping

import grpc
from finsy.proto import gnmi


class GnmiPorts:
    def __init__(self, numbers: Mapping[str, int]) -> None:
        self._numbers = numbers
        self._up = dict.fromkeys(numbers, True)
        self._subscribers: list[queue.SimpleQueue[str | None]] = []

    def set(self, name: str, *, up: bool) -> None:
        self._up[name] = up
        for changes in self._subscribers:
            changes.put(name)

    def hang_up(self) -> None:
        while self._subscribers:
            self._subscribers.pop().put(None)

    def _notice(self, name: str, leaf: str) -> gnmi.Notification:
        notice = gnmi.Notification()
        update = notice.update.add()
        for word in ("interfaces", "interface", "state", leaf):
            update.path.elem.add(name=word, key={"name": name} if word == "interface" else {})
        if leaf == "ifindex":
            update.val.uint_val = self._numbers[name]
        else:
            update.val.string_val = "UP" if self._up[name] else "DOWN"
        return notice

    def _names(self, path: gnmi.Path, context: grpc.ServicerContext) -> list[str]:
        """Only ifindex takes a wildcard."""
        words, name = "/".join(each.name for each in path.elem), path.elem[1].key["name"]
        if words == "interfaces/interface/state/ifindex" and name == "*":
            return list(self._numbers)
        if words != "interfaces/interface/state/oper-status" or name not in self._numbers:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the path is unsupported")
        return [name]

    def Set(self, request: object, context: grpc.ServicerContext) -> None:
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "only Get and Subscribe are supported")

    Capabilities = Set

    def Get(self, request: gnmi.GetRequest, context: grpc.ServicerContext) -> gnmi.GetResponse:
        if request.encoding != gnmi.PROTO:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "only PROTO is supported")
        return gnmi.GetResponse(
            notification=[
                self._notice(name, path.elem[-1].name)
                for path in request.path
                for name in self._names(path, context)
            ]
        )

    def Subscribe(
        self, requests: Iterator[gnmi.SubscribeRequest], context: grpc.ServicerContext
    ) -> Iterator[gnmi.SubscribeResponse]:
        asked = next(requests).subscribe.subscription
        names = [name for each in asked for name in self._names(each.path, context)]
        changes: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._subscribers.append(changes)
        context.add_callback(lambda: changes.put(None))
        for name in names:
            yield gnmi.SubscribeResponse(update=self._notice(name, "oper-status"))
        yield gnmi.SubscribeResponse(sync_response=True)
        while (changed := changes.get()) is not None:
            if changed in names:
                yield gnmi.SubscribeResponse(update=self._notice(changed, "oper-status"))
