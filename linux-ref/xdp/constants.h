// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Generated from controller/fibmirror/pipeline/ by `python -m p4build definitions`.
#pragma once

enum {
    TABLE_IDS = 4096,
    VIEW_IDS = 8192,
    INTERFACE_IDS = 8192,
    BRIDGE_PORT_IDS = 8192,
    SID_IDS = 8192,
    HITS_IDS = 32768,
    FIREWALL_IDS = 1024,
    RULE_SET_IDS = 8192,
    SUBTREE_IDS = 8192,
    NEXTHOP_IDS = 65536,
    TUNNEL_IDS = 65536,
    ADJACENCY_IDS = 65536,
    ZONE_BITS = 13,
    SET_BITS = 24,
    HASH_BITS = 16,
    STATION_MARKS = 65536,
    MAX_SEGMENTS = 6,
    MAX_PARSED_SEGMENTS = 8,
    MAX_MTU = 16383,
    MAX_RULES_IN_SET = 256,
    MAX_MACS_ON_VLAN = 256,
    PORT_SCOPES = 65536,
    TAG_SHIFT = 30,
    ID_BITS = 16,
    FINGERPRINT = 2106772740,
};

enum shape {
    SHAPE_OTHER = 0,
    SHAPE_MORE_SEGMENTS = 1,
    SHAPE_LAST_SEGMENT = 2,
    SHAPE_IPV4 = 3,
    SHAPE_IPV6 = 4,
};

enum order {
    ORDER_OTHER_FIRST = 0,
    ORDER_MAIN_FIRST = 1,
    ORDER_MAIN_SKIP = 2,
    ORDER_MAIN_LAST = 4,
    ORDER_OTHER_SKIP = 8,
    ORDER_OTHER_LAST = 16,
};

enum inspected {
    INSPECTED_NOTHING = 0,
    INSPECTED_IPV4_FRAGMENTS = 1,
    INSPECTED_IPV6_FRAGMENTS = 2,
    INSPECTED_IPV4_ICMP = 4,
    INSPECTED_IPV6_ICMP = 8,
};

enum label {
    LABEL_ZERO = 0,
    LABEL_COPY = 1,
    LABEL_HASH = 2,
};

enum state {
    STATE_UNASKED = 0,
    STATE_ABSENT = 1,
    STATE_ORIGINAL = 2,
    STATE_REPLY = 3,
};

enum reverse {
    REVERSE_UNKNOWN = 0,
    REVERSE_BACK = 1,
    REVERSE_ELSEWHERE = 2,
    REVERSE_NOWHERE = 3,
};

// The trie array starts with the roots. A table's root for scope n is its constant + n.
enum directory {
    IPV4_DESTINATION_SCREEN = 0,
    IPV6_DESTINATION_SCREEN = 1,
    IPV4_SOURCE_SCREEN = 2,
    IPV6_SOURCE_SCREEN = 3,
    IPV6_ON_LINK = 4,
    IPV4_NEXTHOP_OBJECTS = 5,
    IPV6_NEXTHOP_OBJECTS = 6,
    IPV4_SOURCE_SETS = 7,
    IPV4_DESTINATION_SETS = 8,
    IPV6_SOURCE_SETS = 9,
    IPV6_DESTINATION_SETS = 10,
    IPV4_SOURCE_ROUTES = 11,
    IPV6_SOURCE_ROUTES = 12,
    CONNTRACK = 13,
    INTERFACES = 64,
    STATIONS = 65600,
    IPV4_VRF_SCREEN = 73792,
    IPV4_RULES = 77888,
    IPV6_RULES = 86080,
    MAIN_IPV4_ROUTES = 94272,
    MAIN_IPV6_ROUTES = 98368,
    OTHER_IPV4_ROUTES = 102464,
    OTHER_IPV6_ROUTES = 106560,
    MAIN_IPV6_SOURCES = 110656,
    OTHER_IPV6_SOURCES = 118848,
    NEXTHOPS = 127040,
    BUCKETS = 192576,
    BUCKET_COUNTS = 258112,
    IPV4_NEIGHBOURS = 323648,
    IPV6_NEIGHBOURS = 331840,
    ADJACENCIES = 340032,
    IPV4_ON_LINK = 405568,
    LOCAL_SIDS = 413760,
    POLICIES = 454720,
    TUNNELS = 520256,
    SEGMENT_LISTS = 585792,
    RP_FILTERS = 651328,
    REVERSE_PATHS = 659520,
    REVERSE_HOPS = 667712,
    ADJACENCY_WATCHES = 675904,
    TUNNEL_WATCHES = 741440,
    BACKUPS = 806976,
    IPV4_FIREWALL = 872512,
    IPV6_FIREWALL = 873536,
    FIREWALL_ZONES = 874560,
    SOURCE_HOPS = 875584,
    DIRECTORY_WORDS = 941120,
};

// The tags of the actions that are packed into a value, and then their fields.
enum tag {
    TAG_PLAIN = 0,
    TAG_STOP = 3,
    TAG_HEARD = 1,
    TAG_USE_NEXTHOP = 1,
    TAG_THROW = 0,
    TAG_USE_SUBTREE = 2,
    TAG_VIA = 1,
    TAG_CONNECTED = 2,
    TAG_MODULO = 1,
    TAG_USE_ADJACENCY = 1,
    TAG_SHADOW = 1,
    TAG_RP_FILTER = 1,
    TAG_ACCEPT = 0,
    TAG_WATCH = 1,
    TAG_BACKUP = 1,
    TAG_PERMIT = 1,
    TAG_INTERCEPT = 2,
    TAG_IN_ZONE = 1,
    TAG_IN_SETS = 1,
    TAG_LEADS = 1,
    TAG_TRACK = 1,
};

#define heard_mark(value) ((value) >> 0 & 0xffff)
#define use_nexthop_nexthop(value) ((value) >> 0 & 0xffff)
#define use_nexthop_is_short(value) ((value) >> 16 & 0x1)
#define use_subtree_subtree(value) ((value) >> 0 & 0xffff)
#define via_adjacency(value) ((value) >> 0 & 0xffff)
#define via_mtu(value) ((value) >> 16 & 0x3fff)
#define connected_interface(value) ((value) >> 0 & 0xffff)
#define connected_mtu(value) ((value) >> 16 & 0x3fff)
#define modulo_buckets(value) ((value) >> 0 & 0xffff)
#define use_adjacency_adjacency(value) ((value) >> 0 & 0xffff)
#define rp_filter_strict(value) ((value) >> 0 & 0x1)
#define watch_port(value) ((value) >> 0 & 0xfffffff)
#define backup_nexthop(value) ((value) >> 0 & 0xffff)
#define backup_sweep_bits(value) ((value) >> 16 & 0xf)
#define permit_hits(value) ((value) >> 0 & 0xffff)
#define intercept_reason(value) ((value) >> 0 & 0x7f)
#define intercept_hits(value) ((value) >> 7 & 0xffff)
#define in_zone_zone(value) ((value) >> 0 & 0x1fff)
#define in_sets_sets(value) ((value) >> 0 & 0xffffff)
#define leads_reverse(value) ((value) >> 0 & 0x3)
#define track_seconds(value) ((value) >> 0 & 0x7fffff)
#define track_checksum(value) ((value) >> 23 & 0x1)
