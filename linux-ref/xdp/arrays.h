// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Declares the large arrays, which the controller maps into its memory, and finds their elements.
//
// A map lookup takes a dozen instructions, and a packet makes twenty. So each array is the single
// value of its map, and is indexed directly. Before Linux 6.0 a value cannot be that large, and
// never over 512 MiB, so the PORTABLE build has ordinary maps with the same bytes.
#pragma once

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

#include "layout.h"

#ifdef PORTABLE
#define ARRAY(name, element)                                                                       \
    struct {                                                                                       \
        __uint(type, BPF_MAP_TYPE_ARRAY);                                                          \
        __uint(max_entries, 1); /* the controller puts its own map in the place of this one */     \
        __uint(key_size, sizeof(__u32));                                                           \
        __uint(value_size, sizeof(element));                                                       \
    } name SEC(".maps");                                                                           \
    typedef element name##_element

// NULL beyond the end.
#define element_of(name, index)                                                                    \
    ({                                                                                             \
        __u32 key = (index);                                                                       \
        (name##_element *)bpf_map_lookup_elem(&name, &key);                                        \
    })
#define has_several(name) (element_of(name, 1) != NULL)
#else
#define ARRAY(name, element) typedef element name##_element

// Both instructions have the array's marker, which the controller replaces before it loads them:
// by a mask that shows the verifier that the element is in the array, and by the array's address.
// libbpf gives such addresses only for global data, which it cannot share between objects.
#define element_of(name, index)                                                                    \
    ({                                                                                             \
        __u64 place = (index);                                                                     \
        name##_element *start;                                                                     \
        asm("%0 &= %1" : "+r"(place) : "i"(MARKER_##name));                                        \
        asm volatile("%0 = %1 ll" : "=r"(start) : "i"(MARKER_##name));                             \
        start += place;                                                                            \
        __builtin_assume(start != NULL);                                                           \
        start;                                                                                     \
    })
#define has_several(name)                                                                          \
    ({                                                                                             \
        __u64 second = 1;                                                                          \
        asm("%0 &= %1" : "+r"(second) : "i"(MARKER_##name));                                       \
        second;                                                                                    \
    })
#endif
