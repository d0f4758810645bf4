// Generated from controller/fibmirror/pipeline/ by `python -m p4build definitions`.

#define TABLE_IDS 4096
#define VIEW_IDS 8192
#define INTERFACE_IDS 8192
#define SID_IDS 8192
#define RULE_SET_IDS 8192
#define SUBTREE_IDS 8192
#define NEXTHOP_IDS 65536
#define TUNNEL_IDS 65536
#define ADJACENCY_IDS 65536
#define HASH_BITS 16
#define MAX_SEGMENTS 6
#define MAX_PARSED_SEGMENTS 8

typedef bit<12> TableId;
typedef bit<16> ViewId;
typedef bit<13> InterfaceId;
typedef bit<13> SidId;
typedef bit<13> RuleSetId;
typedef bit<13> SubtreeId;
typedef bit<16> NexthopId;
typedef bit<16> TunnelId;
typedef bit<16> AdjacencyId;

enum bit<3> Shape {
    OTHER = 0,
    MORE_SEGMENTS = 1,
    LAST_SEGMENT = 2,
    IPV4 = 3,
    IPV6 = 4
}

#define ORDER_BITS 5
#define ORDER_OTHER_FIRST 5w0
#define ORDER_MAIN_FIRST 5w1
#define ORDER_MAIN_SKIP 5w2
#define ORDER_MAIN_LAST 5w4
#define ORDER_OTHER_SKIP 5w8
#define ORDER_OTHER_LAST 5w16

#define INSPECTED_BITS 4
#define INSPECTED_NOTHING 4w0
#define INSPECTED_IPV4_FRAGMENTS 4w1
#define INSPECTED_IPV6_FRAGMENTS 4w2
#define INSPECTED_IPV4_ICMP 4w4
#define INSPECTED_IPV6_ICMP 4w8

#define CSID_BITS 2
#define CSID_F32_16 2w0
#define CSID_F32_32 2w1
#define CSID_F48_16 2w2

#define LABEL_BITS 2
#define LABEL_ZERO 2w0
#define LABEL_COPY 2w1
#define LABEL_HASH 2w2

// The size of each table, unless the target's profile has given one.
#ifndef INTERFACES_SIZE
#define INTERFACES_SIZE 16384
#endif
#ifndef IPV4_DESTINATION_SCREEN_SIZE
#define IPV4_DESTINATION_SCREEN_SIZE 16384
#endif
#ifndef IPV6_DESTINATION_SCREEN_SIZE
#define IPV6_DESTINATION_SCREEN_SIZE 16384
#endif
#ifndef IPV4_SOURCE_SCREEN_SIZE
#define IPV4_SOURCE_SCREEN_SIZE 16384
#endif
#ifndef IPV6_SOURCE_SCREEN_SIZE
#define IPV6_SOURCE_SCREEN_SIZE 16
#endif
#ifndef IPV4_VRF_SCREEN_SIZE
#define IPV4_VRF_SCREEN_SIZE 16384
#endif
#ifndef IPV4_RULES_SIZE
#define IPV4_RULES_SIZE 8192
#endif
#ifndef IPV6_RULES_SIZE
#define IPV6_RULES_SIZE 8192
#endif
#ifndef MAIN_IPV4_ROUTES_SIZE
#define MAIN_IPV4_ROUTES_SIZE 1500000
#endif
#ifndef MAIN_IPV6_ROUTES_SIZE
#define MAIN_IPV6_ROUTES_SIZE 500000
#endif
#ifndef OTHER_IPV4_ROUTES_SIZE
#define OTHER_IPV4_ROUTES_SIZE 262144
#endif
#ifndef OTHER_IPV6_ROUTES_SIZE
#define OTHER_IPV6_ROUTES_SIZE 262144
#endif
#ifndef MAIN_IPV6_SOURCES_SIZE
#define MAIN_IPV6_SOURCES_SIZE 32768
#endif
#ifndef OTHER_IPV6_SOURCES_SIZE
#define OTHER_IPV6_SOURCES_SIZE 32768
#endif
#ifndef NEXTHOPS_SIZE
#define NEXTHOPS_SIZE 65535
#endif
#ifndef BUCKETS_SIZE
#define BUCKETS_SIZE 65536
#endif
#ifndef IPV4_NEIGHBOURS_SIZE
#define IPV4_NEIGHBOURS_SIZE 32768
#endif
#ifndef IPV6_NEIGHBOURS_SIZE
#define IPV6_NEIGHBOURS_SIZE 32768
#endif
#ifndef ADJACENCIES_SIZE
#define ADJACENCIES_SIZE 65535
#endif
#ifndef LOCAL_SIDS_SIZE
#define LOCAL_SIDS_SIZE 65536
#endif
#ifndef POLICIES_SIZE
#define POLICIES_SIZE 131072
#endif
#ifndef TUNNELS_SIZE
#define TUNNELS_SIZE 65535
#endif
#ifndef SEGMENT_LISTS_SIZE
#define SEGMENT_LISTS_SIZE 65535
#endif
