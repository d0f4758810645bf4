"""Describes where a P4Runtime server is, how to connect to it, and how servers differ."""

import json
import ssl
from dataclasses import asdict, dataclass
from pathlib import Path

import grpc

from fibmirror.config.options import DEFAULT_GRPC, Options
from fibmirror.errors import FibmirrorError, TargetError
from fibmirror.sync.target import LARGEST_WRITE

BMV2, STRATUM, SDE = "bmv2", "stratum", "sde"
BATCH = 1000
# A round of a first fill is one request, which costs the switch less than three.
QUEUED_BATCH = LARGEST_WRITE
CONNECT_SECONDS = 5

ChannelOptions = tuple[tuple[str, int], ...]
_OPTIONS: ChannelOptions = (
    # A whole table comes back as one message, and a failed batch with a status for each update.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_metadata_size", 8192 + 1000 * QUEUED_BATCH),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_HOW_TO_START = {
    BMV2: "start simple_switch_grpc with --no-p4 and `-- --cpu-port 255`",
    STRATUM: "start Stratum",
    SDE: "start bf_switchd with --p4rt-server=ADDRESS:PORT",
}


@dataclass(frozen=True)
class ServerEndpoint:
    address: str = DEFAULT_GRPC
    server: str = BMV2
    device_id: int = 0
    tls_ca: str = ""
    tls_cert: str = ""
    tls_key: str = ""

    @staticmethod
    def of(options: Options) -> "ServerEndpoint":
        server = options.server if options.target == "tofino" else BMV2
        usual_id = 1 if server == STRATUM else 0
        if server == STRATUM and options.device_id == 0:
            raise FibmirrorError("Stratum has no --device-id 0; give the id of its chassis's node")
        endpoint = ServerEndpoint(
            options.grpc or DEFAULT_GRPC,
            server,
            usual_id if options.device_id is None else options.device_id,
            *(
                str(path.absolute() if path else "")
                for path in (options.tls_ca, options.tls_cert, options.tls_key)
            ),
        )
        endpoint._check_tls()
        return endpoint

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def takes_weights(self) -> bool:
        """Stratum refuses any weight but 1, and the SDE's server makes hidden members for them."""
        return self.server == BMV2

    @property
    def keeps_order(self) -> bool:
        """Whether each update of a batch takes effect before the next, which no server must do."""
        return self.server == BMV2

    @property
    def resets_meters(self) -> bool:
        """Whether a meter with no config passes everything. In the SDE's it passes nothing."""
        return self.server != SDE

    @property
    def syncs_whole_tables(self) -> bool:
        """Stratum fetches a whole table's counters from the chip for each entity of a read."""
        return self.server == STRATUM

    @property
    def punt_queue(self) -> int | None:
        """How many packet-ins a Tofino's server buffers: Stratum's channel, or the DMA ring."""
        return {STRATUM: 128, SDE: 1008}.get(self.server)

    def _check_tls(self) -> None:
        """gRPC would take a bad file, and then only fail to connect."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self.tls_ca:
                context.load_verify_locations(self.tls_ca)
        except OSError:
            raise FibmirrorError(f"--tls-ca {self.tls_ca} holds no PEM certificate") from None
        try:
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError:
            raise FibmirrorError(
                f"--tls-cert {self.tls_cert} and --tls-key {self.tls_key} are not a certificate "
                "and its key; give both in PEM, the key without a passphrase"
            ) from None

    def _credentials(self) -> grpc.ChannelCredentials:
        """Read at each connection, so that renewed files are taken up."""
        paths = self.tls_ca, self.tls_key, self.tls_cert
        try:
            ca, key, cert = (Path(path).read_bytes() if path else None for path in paths)
        except OSError as error:
            raise TargetError(f"cannot read {error.filename}: {error.strerror}") from None
        return grpc.ssl_channel_credentials(ca, key, cert)

    def _options(self) -> ChannelOptions:
        # A server hangs up on a client that pings more often than it allows: 10 s, or gRPC's 300.
        seconds = 15 if self.server == STRATUM else 310
        return *_OPTIONS, ("grpc.keepalive_time_ms", 1000 * seconds)

    def dial(self, extra: ChannelOptions = ()) -> grpc.Channel:
        if self.tls_ca:
            return grpc.secure_channel(self.address, self._credentials(), self._options() + extra)
        return grpc.insecure_channel(self.address, self._options() + extra)

    def dial_async(self) -> grpc.aio.Channel:
        if self.tls_ca:
            return grpc.aio.secure_channel(self.address, self._credentials(), self._options())
        return grpc.aio.insecure_channel(self.address, self._options())

    def unreachable(self) -> str:
        remedy = f"{_HOW_TO_START[self.server]}, or correct --grpc"
        if self.tls_ca:
            remedy += (
                "; its certificate must come from --tls-ca and name that host, "
                "and it must accept --tls-cert"
            )
        elif self.server == STRATUM:
            remedy += "; if it has TLS, give --tls-ca, --tls-cert and --tls-key"
        return f"no P4Runtime switch answers at {self.address}; {remedy}"
