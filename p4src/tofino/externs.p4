// Defines what the shared stages need, in terms of TNA.

#define DECLARE_SELECTOR(name, members, groups) \
    Hash<bit<16>>(HashAlgorithm_t.IDENTITY) name##_hash; \
    ActionProfile(members) name##_members; \
    ActionSelector(name##_members, name##_hash, SelectorMode_t.FAIR, MAX_GROUP_SIZE, groups) name;
#define DECLARE_DIRECT_COUNTER(name) DirectCounter<bit<32>>(CounterType_t.PACKETS) name;
#define DECLARE_COUNTER(name, size, index_type) \
    Counter<bit<64>, index_type>(size, CounterType_t.PACKETS) name;
#define DECLARE_BYTE_COUNTER(name, size, index_type) \
    Counter<bit<64>, index_type>(size, CounterType_t.PACKETS_AND_BYTES) name;
#define COUNT(name, index) name.count(index)
#define FCS_BYTES 4
#define COUNT_BYTES(name, index) name.count(index, FCS_BYTES)
#define DECLARE_HASH(name, algorithm) Hash<bit<16>>(HashAlgorithm_t.algorithm) name;
#define HASH(name, result, ...) result = name.get(__VA_ARGS__)
#define DECLARE_RANDOM(name, bits) Random<bit<bits>>() name;
#define RANDOM(name, result, bits) result = name.get()
#define CLONE_ARRIVAL(meta)  // mirrors.p4 does that after the verdict
#define DECLARE_METER(name, size) Meter<bit<8>>(size, MeterType_t.PACKETS) name;
#define METER(name, index, colour) colour = name.execute(index)
#define DECLARE_IPV4_VERIFIER(name) Checksum() name;
#define VERIFY_IPV4(name, ipv4, noted) name.add(ipv4); noted.bad_checksum = name.verify();

// Algorithmic LPM: a TCAM finds the subtree, and SRAM holds its routes. A slot that holds only
// some bits below the subtree's root lets two or three routes share a word.
#define DECLARE_IPV4_LPM(name, partitions) \
    Alpm(number_partitions = partitions, subtrees_per_partition = IPV4_SUBTREES, \
         atcam_subset_width = 16, shift_granularity = 1) name;
#if WITH_LONG_ROUTES
// Each shift is an action, and a stage has room for 32.
#define DECLARE_IPV6_LPM(name, subtrees) \
    Alpm(number_partitions = IPV6_PARTITIONS, subtrees_per_partition = subtrees, \
         atcam_subset_width = 32, shift_granularity = 2) name;
#else
#define DECLARE_IPV6_LPM(name, subtrees) \
    Alpm(number_partitions = 1024, subtrees_per_partition = subtrees) name;
#endif
#define USE_LPM(name) implementation = name;

// A range takes up to seven TCAM lines. With room for more of them, a table would take two stages.
#define FEW_RANGES @entries_with_ranges(64)
