// Turns every feature on for BMv2. The tables have the sizes that their declarations give.
// BMv2 sets memory aside for every entry that a table may hold.

#define WITH_RULES 1
#define WITH_OTHER_TABLES 1
#define WITH_SOURCE_ROUTES 1
#define WITH_RESILIENT_GROUPS 1
#define WITH_HEADEND 1
#define WITH_INLINE 1
#define WITH_ENDPOINTS 1
#define WITH_PSP 1
#define WITH_NEXT_CSID 1
#define WITH_BINDING_SIDS 1
#define WITH_FIREWALL 1
#define WITH_SOURCE_LOOKUP 1
#define WITH_PORT_PUNTS 1
#define WITH_BRIDGES 1
#define WITH_TRAFFIC 1
#define WITH_ONE_ARMED 1
#define WITH_PROXY_NDP 1

#define POLICY_MEMBERS_SIZE 262144
#define MEMBERS_SIZE 262144
#define COUNTED_ADJACENCIES ADJACENCY_IDS
#define MAX_GROUP_SIZE 256

// Only algorithmic LPM has a use for these.
#define MAIN_IPV4_PARTITIONS 0
#define OTHER_IPV4_PARTITIONS 0
#define MAIN_IPV6_SUBTREES 0
#define OTHER_IPV6_SUBTREES 0
