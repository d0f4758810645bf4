// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Defines what the maps contain. The controller reads this file too, as C declarations.
//
// Every table of the pipeline is a set of tries, one for each scope. A value is 32 bits. What needs
// more is an immutable record, and the value is its index.
#pragma once

#include <linux/types.h>

#include "constants.h"

enum {
    RECORDS = 1 << 18,
    MAX_LINKS = 1 << 12, // ports and the members of bonds
    // A tunnel's segments take one record or two.
    SEGMENTS_IN_RECORD = (MAX_SEGMENTS + 1) / 2,
    // An ifindex's low 16 bits are its scope, and the key has room for 12 more.
    MAX_IFINDEX = (1 << 28) - 1,
};

// The bits of the keys that are not addresses. An interface's is its VLAN, whether it is for IPv6,
// and the top of its port unless that is 0. A policy's is the view, which one skip matches, and
// then the flow's hash.
enum {
    VLAN_KEY_BITS = 13,
    INTERFACE_KEY_BITS = 25,
    VIEW_BITS = 15,
};

// A value's top two bits are its tag, and most keep an id in their low bits. constants.h has the
// tags and fields of the actions that are packed into one. A plain value may be a record's index.
//
// A policy's member needs all 32: its nexthop above its tunnel, with the tag's bits inverted. No
// nexthop is 0, so no member looks like a stop.
enum {
    ID_MASK = (1 << ID_BITS) - 1,
};

// What stands for each array in the program's instructions until they are loaded. See arrays.h.
enum marker {
    MARKER_trie = 0x7a5c3e01,
    MARKER_records,
    MARKER_slices,
    MARKER_sieves,
    MARKER_OF_BYTES = 0x100, // added to one of those
};

struct search {
    __u16 main_table;
    __u16 other_table;
    __u16 order;
    __u16 fallback;
};

// Beside the kinds of `enum inspected`, for an interface under proxy_ndp.
enum {
    INSPECTED_DISCOVERY = 128,
};

struct interface {
    __u8 mac[6];
    __u16 bridge_port;
    struct search search;
    __u16 stop; // a reason, in place of all but the MAC
    __u16 interface;
    __u16 vrf;
    __u16 rule_set;
    __u16 hash_ports;
    __u32 hash_seed;
    __u16 view;
    __u16 inspected;
    __u16 firewall;
    __u16 zone;
    __u16 checks_source;
    __u32 linux_seed;
    __u32 port;
    __u32 express_root; // of the table that is searched first, or 0 if express.h must decline
};

// Addresses are numbers, left-aligned in 128 bits, and ports are in host order.
struct rule {
    __u64 source[2];
    __u64 destination[2];
    __u8 source_length;
    __u8 destination_length;
    __u8 tos[2]; // value and mask
    __u8 protocol[2];
    __u16 source_ports[2]; // first and last
    __u16 destination_ports[2];
    struct search search;
};

struct reverse_path {
    struct search search;
    __u16 vrf;
    __u16 rule_set;
    __u16 named_by_rules;
};

struct adjacency {
    __u8 destination_mac[6];
    __u8 source_mac[6];
    __u16 vlan;
    __u16 interface;
    __u32 port;
    __u32 subnet;
    __u32 netmask;
    __u64 gateway[2]; // a number, as in a rule
};

enum behaviour {
    NEXT_SEGMENT,
    POP_SEGMENT,
    BIND,
    SHIFT_SID,
    DECAPSULATE,
};

struct endpoint {
    struct search search;
    __u16 rule_set;
    __u16 nexthop;
    __u16 sid;
    __u16 tunnel;
    __u16 vrf;
    __u8 hash_ports;
    __u8 behaviour;
    __u8 block_bits;
    __u8 function_bits;
};

// From here on, addresses are as they go on the wire.
struct tunnel {
    __u64 source[2];
    __u64 destination[2];
    __u8 inserts;
    __u8 hop_limit;
    __u8 label;
    __u8 count;
    __u8 segments_left;
    // The rest is only in the model of a shortcut.
    __u16 nexthop;
    __u64 places[2]; // what a shortcut's word is multiplied by in each half of the destination
};

// A *shortcut* stands for all the entries of a nexthop that leads into one tunnel, with no choice
// and one segment. Reading those would miss the cache five times in a row. Tunnels that differ only
// in one 32-bit word of their SID share a record, their model.
//
//   63     32 31   19 18      0
//   |  word  |  view  |  model  |
enum {
    SHORTCUT_VIEW_SHIFT = 19,
    SHORTCUT_WORD_SHIFT = 32,
};

struct segments {
    __u64 list[SEGMENTS_IN_RECORD][2];
};

// The rules of a set, and the segments of a tunnel, are chains of records.
struct chain {
    __u32 record[15];
    __u32 next; // 0 ends it
};

union record {
    struct interface interface;
    struct rule rule;
    struct reverse_path reverse_path;
    struct adjacency adjacency;
    struct endpoint endpoint;
    struct tunnel tunnel;
    struct segments segments;
    struct chain chain;
};

// What the firewall's rows test, with each field as it would go on the wire. An IPv4 address is at
// the start of its field.
struct firewall_key {
    __u64 source[2];
    __u64 destination[2];
    __u32 source_sets;
    __u32 destination_sets;
    __u16 in_zone;
    __u16 out_zone;
    __u16 length;
    __u16 source_ports;
    __u16 destination_ports;
    __u8 protocol;
    __u8 tos;
    __u8 ttl;
    __u8 tcp_flags;
    __u8 fragment;
    __u8 traits;
};

enum {
    TRAIT_OPAQUE = 1,
    TRAIT_TUNNEL = 2,
    TRAIT_STATE_SHIFT = 2,
    TRAIT_REVERSE_SHIFT = 4,
    BLOCK_WORDS = 4,
    BLOCK_ROWS = 64 * BLOCK_WORDS,
    MAX_BLOCKS = 256,
};

// A block is a chain of these. The first has the rows' actions, and nothing else.
struct slice {
    union {
        __u64 rows[256][BLOCK_WORDS];
        __u32 actions[BLOCK_ROWS];
    };
    __u64 open[BLOCK_WORDS]; // the rows that test a byte of a later slice
    __u32 offset;
    __u32 unused[6];
    __u32 next;
};

// What a frame may be like, by the link that it came in on. A way out refuses those that it would
// lose or damage. A native frame goes to the driver's ndo_xdp_xmit, and a generic one, which is an
// skb, to its ndo_start_xmit without the checks that Linux makes before that.
enum trait {
    NATIVE_FRAME = 1,
    NATIVE_PIECES = 2, // in more than one buffer
    GENERIC_PIECES = 4,
    NATIVE_UNFINISHED = 8, // its checksum is still to be made, or it is several segments in one
    GENERIC_UNFINISHED = 16,
    HIGH_CPU = 32,    // on a CPU that has no queue on the way out
    SHORT_FRAME = 64, // no link has this trait; a way out that refuses it gets padded frames
    HIDDEN_TAG = 128, // its VLAN tag is beside it, which concerns the way in alone
};

// All zeros is a link with no limits.
struct port {
    union {
        struct {
            __u8 refuses;
            __u8 failed; // traits that it has lost frames of, which it refuses as well
        };
        __u16 refusals;
    };
    __u8 traits;
    __u8 queues;
    __u32 seen; // changes in each jiffy in which the link was found in this namespace
};

// Why the kernel dropped a frame after the program had redirected it.
enum loss {
    LOSS_UNSUPPORTED,
    LOSS_NO_QUEUE,
    LOSS_QUEUE_FULL,
    LOSS_LINK_DOWN,
    LOSS_TOO_BIG,
    LOSS_OTHER,
    LOSSES,
};

struct losses {
    __u64 frames[LOSSES];
};

// Where this kernel keeps the fields that the tracepoints' programs read, in bytes.
struct offsets {
    __u32 device_ifindex;
    __u32 device_net;
    __u32 net_inode;
    __u32 skb_protocol;
    __u32 skb_vlan_protocol;
};

// The same for a port's carrier. Both are 0 if the kernel does not tell.
struct carrier_offsets {
    __u16 entry_value; // from the device in a DEVMAP's entry
    __u16 device_state;
};

// Each reason for a punt has a policer, and on each link a count.
enum {
    POLICERS = 64,
    PUNT_COUNTS = 4 * MAX_LINKS,
};

struct punt_key {
    __u32 ifindex;
    __u16 reason;
    __u16 policed;
};

enum {
    UNSCREENED_START_BITS = 8,
    UNSCREENED_END_BITS = 12,
    UNSCREENED_FLAGS = (1 << UNSCREENED_START_BITS) + (1 << UNSCREENED_END_BITS),
};

// A flag for each value of an IPv4 address's first bits, and then for each of its last. No prefix
// of a screen has an address whose two flags are set. Short prefixes clear flags of the first kind.
struct unscreened {
    __u8 flags[UNSCREENED_FLAGS];
};

// Times are nanoseconds of the monotonic clock. What is written often has a cache line to itself.
struct control {
    __u64 stale_at; // from when everything is punted; 0 for never
    __u64 policed;  // a bit for each reason
    __u64 punt_gap; // between policed punts of one reason
    __u64 punt_burst;
    __u64 watching; // the sampling rate, and below it the directions that a capture wants
    __u64 has_shortcuts;
    __u64 a_gap[2];
    __u64 next_punt[POLICERS];
    __u64 ledger_start; // the program never reads these three
    __u64 ledger_end;
    __u64 ledger_whole;
    __u64 lost;      // frames that were redirected and not sent, on present and former ports
    __u64 forwarded; // the controller's: the highest count that it has reported
    __u64 another_gap[3];
    // Set by each packet and cleared by the controller, which keeps the neighbours in use fresh.
    __u8 used[ADJACENCY_IDS];
    __u8 heard[STATION_MARKS]; // the same, for the stations on bridges
    // The guard's: the interfaces that punt in both directions, with 0 for them all.
    __u8 closed[INTERFACE_IDS];
    // By the low bits of the ifindex. Links that share those share their limits.
    struct port ports[PORT_SCOPES];
    __u8 unfinished[PORT_SCOPES]; // set when a frame from that link is punted for being so
    struct offsets offsets;
    __u8 identity[32]; // of the program, the layout and the namespace
    __u32 namespace_inode;
    __u32 present_id; // of the map of that name
    __u32 load_error; // why this is the flat program, if it is
    struct carrier_offsets carrier_offsets;
    // By ifindex, where the program last found the port's device in the kernel's memory.
    __u64 carriers[PORT_SCOPES];
    __u64 shortcuts[NEXTHOP_IDS];
    struct unscreened unscreened_destinations;
    struct unscreened unscreened_sources; // by the screens of the VRFs too
};

// Packet counts, in blocks that are small enough to be per-CPU values. A forwarded packet has
// tallies instead of a reason.
enum {
    COUNTS_IN_BLOCK = 2048,
    REASON_COUNTS = 0,
    HITS_COUNTS = COUNTS_IN_BLOCK,
    COUNTS = HITS_COUNTS + HITS_IDS,
};

// Packets and bytes by id. Ids are given from 1 up, and the first block has the low ones of every
// kind, so most packets make one lookup for all their tallies.
enum {
    TALLIES_IN_BLOCK = 2048,
    // No multiples of 256, which would have the CPU mistake equal ids of two kinds for one.
    IN_LOW_RECEIVED = 1100,
    IN_LOW_SENT = 400,
    IN_LOW_ADJACENCIES = 500,
    IN_LOW_SIDS = 40,
    LOW_RECEIVED = 4,
    LOW_SENT = LOW_RECEIVED + IN_LOW_RECEIVED,
    LOW_ADJACENCIES = LOW_SENT + IN_LOW_SENT,
    LOW_SIDS = LOW_ADJACENCIES + IN_LOW_ADJACENCIES,
    HIGH_RECEIVED = TALLIES_IN_BLOCK,
    HIGH_SENT = HIGH_RECEIVED + INTERFACE_IDS,
    HIGH_ADJACENCIES = HIGH_SENT + INTERFACE_IDS,
    HIGH_SIDS = HIGH_ADJACENCIES + ADJACENCY_IDS,
    TALLIES = HIGH_SIDS + SID_IDS,
};

struct tally {
    __u64 packets;
    __u64 bytes;
};

struct sampler {
    __u64 watching; // as it was when the gap was drawn
    int gap;        // the frames until the next sample
    __u32 weight;   // the frames that it will stand for
};

enum {
    WAYS_OUT = 8,
};

// What is known of the frame that a CPU has now, and is needed only at its end. On the stack, older
// verifiers would walk the whole program again for each range that these can have.
struct notes {
    __u32 length; // of the whole frame, as it came and as it leaves
    __u32 out_length;
    __u16 out_interface;
    __u16 adjacency;
    __u32 wanted; // the purposes that it may be copied for
    __u64 link_state;
    // These outlast the frame. See prediction.h.
    __u16 ways_out[WAYS_OUT];
    __u8 unlisted[2];
};

// Only the first block has the sampler and the notes.
union tallies {
    struct tally of[TALLIES_IN_BLOCK];
    struct {
        struct sampler sampler;
        volatile struct notes notes;
    };
};

// As in controller/fibmirror/traffic/.
enum {
    COPY_SAMPLE = 1,
    COPY_IN = 2,
    COPY_OUT = 4,
    SAMPLE_BYTES = 128,
    MAX_SNAP_LENGTH = 16384,
    FILTER_INSTRUCTIONS = 512,
    FILTER_MEMORY = 16,
};

enum {
    RATE_SHIFT = 32,
    SAMPLES_BYTES = 1 << 20,
    CAPTURED_BYTES = 8 << 20,
};

// Of classic BPF.
struct instruction {
    __u16 code;
    __u8 if_true;
    __u8 if_false;
    __u32 k;
};

struct watch {
    __u64 until; // when the copies stop, unless the controller puts it off
    __u32 snap_length;
    struct instruction filter[FILTER_INSTRUCTIONS];
    __u8 ports[PORT_SCOPES]; // those that are captured
    __u8 interfaces[INTERFACE_IDS];
    __u64 missed_samples;
    __u64 missed_frames;
};

// In a ring, the start of the frame follows this.
struct copy {
    __u64 time;
    __u32 length;
    __u32 weight;
    __u32 in_port;
    __u32 out_port;
    __u16 in_interface;
    __u16 out_interface;
    __u8 purpose;
    __u8 reason;
};

enum {
    LEDGER_PAGE_BYTES = 3968, // with the kernel's header, just under its largest allocation
    LEDGER_PAGES = 1 << 16,
};
