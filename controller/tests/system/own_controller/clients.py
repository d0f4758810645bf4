"""The clients that stand for a user's controller: p4runtime-shell, and bare gRPC."""

import json
import queue
import subprocess
from pathlib import Path

import grpc
from finsy.proto import U128, p4r, p4r_grpc, rpc_code, rpc_status

HERE = Path(__file__).parent
SHELL_PYTHON = HERE.parents[3] / ".venv-shell/bin/python"
SECONDS = 30


class ShellError(Exception):
    pass


class Shell:
    def __init__(self, namespace):
        with namespace.entered():
            self.process = subprocess.Popen(
                [SHELL_PYTHON, "-I", HERE / "console.py"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )

    def __call__(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        if "error" in answer:
            raise ShellError(answer["error"])
        return answer["value"]

    def connect(self, address, more=""):
        self(f"setup(device_id=0, grpc_addr={address!r}, verbose=False, {more})")

    def acl_ports(self):
        low = "e.match['destination_port'].range.low"
        return sorted(self(f"[int.from_bytes({low}, 'big') for e in TableEntry('acl').read()]"))

    def close(self):
        self.process.kill()
        self.process.communicate()


class RawClient:
    """Reads its stream only when it is asked to."""

    def __init__(self, channel, role, election_id):
        self.stub, self.requests = p4r_grpc.P4RuntimeStub(channel), queue.Queue()
        self.identity = {"role": role, "election_id": U128.encode(election_id)}
        bid = {**self.identity, "role": {"name": role}}
        self.requests.put(p4r.StreamMessageRequest(arbitration=bid))
        self.stream = self.stub.StreamChannel(
            iter(self.requests.get, None), 10 * SECONDS, wait_for_ready=True
        )

    def status(self):
        return next(self.stream).arbitration.status.code

    def write(self, *entities, verb=p4r.Update.INSERT, **more):
        """The code of each update's outcome."""
        updates = [p4r.Update(type=verb, entity=each) for each in entities]
        try:
            self.stub.Write(p4r.WriteRequest(updates=updates, **self.identity, **more), SECONDS)
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.UNKNOWN:
                raise
            status = rpc_status.Status.FromString(error.trailing_metadata()[0].value)
            return [p4r.Error.FromString(each.value).canonical_code for each in status.details]
        return [rpc_code.OK] * len(entities)

    def read(self, **entity):
        replies = self.stub.Read(p4r.ReadRequest(entities=[entity]), SECONDS)
        return [each for reply in replies for each in reply.entities]
