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
        __uint(map_flags, BPF_F_MMAPABLE);                                                         \
        __uint(max_entries, 1); /* the controller sets the real size */                            \
        __uint(key_size, sizeof(__u32));                                                           \
        __uint(value_size, sizeof(element));                                                       \
    } name SEC(".maps");                                                                           \
    typedef element name##_element

// NULL beyond the end.
#define element_of(name, index, mask)                                                              \
    ({                                                                                             \
        __u32 key = (index);                                                                       \
        (name##_element *)bpf_map_lookup_elem(&name, &key);                                        \
    })
#else
// The controller makes the map, and puts it in the place of this section.
#define ARRAY(name, element)                                                                       \
    __u64 name SEC(".data." #name);                                                                \
    typedef element name##_element

// The mask shows the verifier that the element is in the array. The controller writes the real one
// over each of `enum masks` before it loads the program.
#define element_of(name, index, mask)                                                              \
    ({                                                                                             \
        __u64 place = (index);                                                                     \
        name##_element *start;                                                                     \
        asm("%0 &= %1" : "+r"(place) : "i"(mask));                                                 \
        asm volatile("%0 = %1 ll" : "=r"(start) : "i"(&name));                                     \
        start += place;                                                                            \
        __builtin_assume(start != NULL);                                                           \
        start;                                                                                     \
    })
#endif
