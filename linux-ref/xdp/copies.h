// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Copies frames to the controller, for sampling and for a capture.
//
// A frame is set aside as it arrives, and is sent once its verdict is known. Nothing here wakes the
// controller, which polls, or waits for it: a copy that finds its ring full is counted as missed.
#pragma once

#include "pcap_filter.h"
#include "traffic.h"

// After a missed sample, the next gap is this many times as long.
#define BACKOFF 64
#define MOST_WEIGHT (1 << 30)

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, SAMPLES_BYTES);
} samples SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, CAPTURED_BYTES);
} captured SEC(".maps");

struct draft {
    struct copy head;
    __u8 frame[MAX_SNAP_LENGTH];
};

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, struct draft);
} draft SEC(".maps");

// The gap is random, with the rate as its mean, so that no pattern in the traffic is in step.
static __always_inline void draw_gap(struct sampler *sampler, __u32 rate) {
    sampler->gap = 1 + bpf_get_prandom_u32() % (2 * rate - 1);
    sampler->weight = rate;
}

static __always_inline bool set_aside(struct xdp_md *context, struct draft *copy, __u64 most) {
    __u64 length = whole_length(context), last = (length < most ? length : most) - 1;
    // Older verifiers learn nothing from a test that the size is not 0.
    asm volatile("" : "+r"(last));
    copy->head.length = length;
    return !load_bytes(context, 0, copy->frame, last % MAX_SNAP_LENGTH + 1);
}

static __always_inline bool send(void *ring, struct draft *copy, __u32 purpose, __u64 most) {
    __u64 size = copy->head.length < most ? copy->head.length : most;
    asm volatile("" : "+r"(size));
    copy->head.purpose = purpose;
    return size <= MAX_SNAP_LENGTH &&
           !bpf_ringbuf_output(ring, copy, sizeof(copy->head) + size, BPF_RB_NO_WAKEUP);
}

static __always_inline bool is_captured(const struct watch *plan, __u32 port, __u32 interface) {
    return plan->ports[port % PORT_SCOPES] || plan->interfaces[interface % INTERFACE_IDS];
}

// Returns the purposes for which `send_copies` may want this frame.
__noinline int note_arrival(struct xdp_md *context, __u64 watching) {
    __u32 zero = 0, rate = watching >> RATE_SHIFT, wanted = watching & (COPY_IN | COPY_OUT);
    struct control *settings = bpf_map_lookup_elem(&control, &zero);
    const struct watch *plan = bpf_map_lookup_elem(&watch, &zero);
    struct draft *copy = bpf_map_lookup_elem(&draft, &zero);
    union tallies *first = block_of_tallies(0);
    if (!settings || !plan || !copy || !first)
        return 0;
    // The controller has gone, and nobody would read the copies.
    if ((copy->head.time = bpf_ktime_get_ns()) > plan->until) {
        settings->watching = 0;
        return 0;
    }
    struct sampler *sampler = &first->sampler;
    // A gap that was drawn for another rate is abandoned, and this frame is the first of a new one.
    if (rate && sampler->watching >> RATE_SHIFT != rate) {
        draw_gap(sampler, rate);
        sampler->gap--;
    }
    if (rate && sampler->gap <= 0) {
        wanted |= COPY_SAMPLE;
        copy->head.weight = sampler->weight;
        draw_gap(sampler, rate);
    }
    sampler->watching = watching;
    if (wanted & COPY_IN && !passes_filter(context))
        wanted &= ~COPY_IN;
    __u32 most =
        wanted & COPY_IN && plan->snap_length > SAMPLE_BYTES ? plan->snap_length : SAMPLE_BYTES;
    if (wanted & (COPY_SAMPLE | COPY_IN) && !set_aside(context, copy, most))
        wanted &= COPY_OUT;
    return wanted;
}

// A full ring makes the samples rarer at once. The next one stands for the missed one's frames too.
static __always_inline void back_off(struct watch *plan, __u32 weight) {
    union tallies *first = block_of_tallies(0);
    __sync_fetch_and_add(&plan->missed_samples, 1);
    if (first && weight < MOST_WEIGHT) {
        draw_gap(&first->sampler, BACKOFF * (first->sampler.watching >> RATE_SHIFT));
        first->sampler.weight += weight;
    }
}

// `interfaces` has the way out above the way in. The frame is as it leaves, if it is forwarded.
__noinline int send_copies(struct xdp_md *context, __u32 wanted, __u32 reason, __u32 interfaces,
                           __u32 port) {
    __u32 zero = 0;
    struct watch *plan = bpf_map_lookup_elem(&watch, &zero);
    struct draft *copy = bpf_map_lookup_elem(&draft, &zero);
    if (!plan || !copy)
        return 0;
    struct copy *head = &copy->head;
    head->reason = reason;
    head->in_port = context->ingress_ifindex;
    head->in_interface = interfaces;
    head->out_port = port;
    head->out_interface = interfaces >> ID_BITS;
    if (wanted & COPY_SAMPLE && !send(&samples, copy, COPY_SAMPLE, SAMPLE_BYTES))
        back_off(plan, head->weight);
    if (wanted & COPY_IN && is_captured(plan, head->in_port, head->in_interface) &&
        !send(&captured, copy, COPY_IN, plan->snap_length))
        __sync_fetch_and_add(&plan->missed_frames, 1);
    if (wanted & COPY_OUT && reason == REASON_FORWARDED &&
        is_captured(plan, port, head->out_interface) && passes_filter(context)) {
        head->time = bpf_ktime_get_ns();
        if (!set_aside(context, copy, plan->snap_length) ||
            !send(&captured, copy, COPY_OUT, plan->snap_length))
            __sync_fetch_and_add(&plan->missed_frames, 1);
    }
    return 0;
}

// Whether the frame may be copied. All that it pays while nobody watches is the first test, and
// between samples the second.
static __always_inline bool watch_arrival(const struct packet *packet) {
    __u64 watching = packet->control->watching;
    if (!unlikely(watching))
        return false;
    struct sampler *sampler = &packet->tallies->sampler;
    if (!unlikely(--sampler->gap <= 0 || sampler->watching != watching || (__u32)watching))
        return false;
    return (packet->tallies->notes.wanted = note_arrival(packet->context, watching));
}

static __always_inline void watch_verdict(const struct packet *packet, __u32 reason) {
    volatile struct notes *notes = &packet->tallies->notes;
    __u32 wanted = notes->wanted;
    if (!unlikely(wanted))
        return;
    notes->wanted = 0;
    __u32 out = reason ? 0 : (__u32)notes->out_interface << ID_BITS;
    send_copies(packet->context, wanted, reason, out | packet->interface,
                reason ? 0 : packet->port);
}
