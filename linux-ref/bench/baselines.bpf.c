// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Builds the product's program with parts left out, so that what each costs can be measured.

#define WITH_OTHER_PROGRAMS
#include "fibmirror.bpf.c"

SEC("xdp.frags")
int without_copies(struct xdp_md *context) {
    return run(context, MULTI_BUFFER | ALL_TALLIES | EXPRESS);
}

SEC("xdp.frags")
int without_bytes(struct xdp_md *context) {
    return run(context, MULTI_BUFFER | EXPRESS);
}
