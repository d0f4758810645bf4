// Generated from controller/fibmirror/pipeline/reasons.py by `make p4`.

const bit<32> REASON_COUNT = 128;
#define REASON_DROP_POSITION 6

enum bit<8> Reason {
    FORWARDED = 0,
    NOT_IP = 1,
    NOT_ROUTED = 2,
    FORWARDING_OFF = 3,
    MALFORMED = 4,
    BAD_CHECKSUM = 5,
    IP_OPTIONS = 6,
    TTL_EXPIRED = 7,
    MARTIAN = 8,
    MULTICAST = 9,
    LINK_LOCAL = 10,
    LOCAL = 11,
    OWN_SOURCE = 12,
    NO_ROUTE = 13,
    UNREACHABLE = 14,
    PROHIBIT = 15,
    UNRESOLVED = 16,
    TOO_BIG = 17,
    SAME_LINK = 18,
    LINK_DOWN = 19,
    FOREIGN_LINK = 20,
    ENCAPSULATION = 21,
    UNSUPPORTED_ROUTE = 22,
    UNSUPPORTED_RULE = 23,
    UNSUPPORTED_SETTING = 24,
    LONG_CHAIN = 25,
    RP_FILTER = 26,
    FIREWALL = 27,
    NO_OFFLOAD = 28,
    VLAN_STRIPPING = 29,
    TABLE_FULL = 30,
    SYNCING = 31,
    BLACKHOLE = 64,
    POLICED = 65
}
