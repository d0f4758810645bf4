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
#define element_with(name, byte) element_of(name, (byte) / sizeof(name##_element))
#define element_after(name, first, id) element_of(name, (first) + (__u16)(id))
#define has_several(name) (element_of(name, 1) != NULL)
#else
#define ARRAY(name, element) typedef element name##_element

// These instructions have the array's marker, which the controller replaces before it loads them:
// by a mask that shows the verifier that an element is in the array, or by the array's address.
// libbpf gives such addresses only for global data, which it cannot share between objects.
#define masked(number, marker)                                                                     \
    ({                                                                                             \
        __u64 inside = (number);                                                                   \
        asm("%0 &= %1" : "+r"(inside) : "i"(marker));                                              \
        inside;                                                                                    \
    })
#define placed(name, first, byte)                                                                  \
    ({                                                                                             \
        __u64 place = (byte);                                                                      \
        void *start;                                                                               \
        asm volatile("%0 = %1 ll"                                                                  \
                     : "=r"(start)                                                                 \
                     : "i"((__u64)(first) * sizeof(name##_element) << 32 | MARKER_##name));        \
        start += place;                                                                            \
        __builtin_assume(start != NULL);                                                           \
        (name##_element *)start;                                                                   \
    })

#define element_of(name, index)                                                                    \
    placed(name, 0, masked(index, MARKER_##name) * sizeof(name##_element))
// The one that has this byte of the array. An element's size must be a power of two.
#define element_with(name, byte) placed(name, 0, masked(byte, MARKER_##name + MARKER_OF_BYTES))
// `first` is a constant, and the array has room for every id after it.
#define element_after(name, first, id)                                                             \
    placed(name, first, (__u64)(__u16)(id) * sizeof(name##_element))
#define has_several(name) masked(1, MARKER_##name)
#endif
