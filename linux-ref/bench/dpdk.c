// SPDX-License-Identifier: Apache-2.0
// Holds one family's routes in DPDK's rte_fib or rte_fib6, and times lookups in them for dpdk.py.
// Its input is a `struct table`, the routes, the addresses, and then any number of requests.
// It drives no device, and the arguments are those of DPDK's EAL.

#include <err.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include <rte_byteorder.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_fib.h>
#include <rte_fib6.h>
#include <rte_malloc.h>
#include <rte_version.h>

#define HUGE_PAGE ((size_t)2 << 20)

// dpdk.py has the same layouts.
struct table {
    uint32_t address_bytes, routes, addresses;
    uint32_t entry_shift; // an entry has 1 << entry_shift bytes
    uint32_t groups;      // of 256 entries, below the first 24 bits
    uint32_t no_route;
    uint32_t heap_pages;
};

struct route {
    uint8_t address[16];
    uint32_t length, hop;
};

// The `warm_up` addresses before `first` are looked up untimed. The reply is the nanoseconds that
// the `count` from there on took, and their answers.
struct request {
    uint32_t first, count, warm_up, batch, vector;
};

static struct table table;
static struct rte_fib *fib;
static struct rte_fib6 *fib6;
static uint8_t *addresses;
static uint64_t *answers;

static void *received(size_t size, size_t count) {
    void *items = calloc(count, size);

    if (!items || fread(items, size, count, stdin) != count)
        errx(1, "cannot read %zu items of %zu bytes", count, size);
    return items;
}

// EAL's --no-huge memory is shared, and so never gets transparent huge pages. This heap does.
static int huge_heap(size_t size) {
    int access = PROT_READ | PROT_WRITE, private = MAP_PRIVATE | MAP_ANONYMOUS;
    void *memory = mmap(NULL, size, access, private | MAP_HUGETLB, -1, 0);

    if (memory == MAP_FAILED) {
        memory = aligned_alloc(HUGE_PAGE, size);
        if (!memory)
            err(1, "cannot allocate %zu bytes", size);
        // dpdk.py finds out whether this took effect.
        madvise(memory, size, MADV_HUGEPAGE);
        memset(memory, 0, size);
    }
    if (rte_malloc_heap_create("fib") ||
        rte_malloc_heap_memory_add("fib", memory, size, NULL, 0, HUGE_PAGE))
        errx(1, "cannot make a heap: %s", rte_strerror(rte_errno));
    return rte_malloc_heap_get_socket("fib");
}

static void create(int socket) {
    // The RIB behind the FIB needs a node for each route and each fork.
    int nodes = 2 * table.routes;

    if (table.address_bytes == 4) {
        struct rte_fib_conf conf = {
            .type = RTE_FIB_DIR24_8,
            .default_nh = table.no_route,
            .max_routes = nodes,
            .dir24_8 = {.nh_sz = table.entry_shift, .num_tbl8 = table.groups},
        };
        fib = rte_fib_create("routes", socket, &conf);
    } else {
        struct rte_fib6_conf conf = {
            .type = RTE_FIB6_TRIE,
            .default_nh = table.no_route,
            .max_routes = nodes,
            .trie = {.nh_sz = table.entry_shift, .num_tbl8 = table.groups},
        };
        fib6 = rte_fib6_create("routes", socket, &conf);
    }
    if (!fib && !fib6)
        errx(1, "cannot make the FIB: %s", rte_strerror(rte_errno));
}

static void add(struct route *route) {
    void *address = route->address;
    int error =
        fib ? rte_fib_add(fib, rte_be_to_cpu_32(*(uint32_t *)address), route->length, route->hop)
            : rte_fib6_add(fib6, address, route->length, route->hop);

    if (error)
        errx(1, "cannot add a /%u: %s", route->length, strerror(-error));
}

// The default is the vector code where the processor has it, and otherwise the scalar code.
static void select_code(bool vector) {
    int error = fib ? rte_fib_select_lookup(fib, vector ? RTE_FIB_LOOKUP_DEFAULT
                                                        : RTE_FIB_LOOKUP_DIR24_8_SCALAR_MACRO)
                    : rte_fib6_select_lookup(fib6, vector ? RTE_FIB6_LOOKUP_DEFAULT
                                                          : RTE_FIB6_LOOKUP_TRIE_SCALAR);

    if (error)
        errx(1, "cannot select a lookup: %s", strerror(-error));
}

static void look_up(size_t first, size_t count, size_t batch) {
    for (size_t at = first, end = first + count; at < end; at += batch) {
        size_t size = RTE_MIN(batch, end - at);

        if (fib)
            rte_fib_lookup_bulk(fib, (void *)(addresses + 4 * at), answers + at, size);
        else
            rte_fib6_lookup_bulk(fib6, (void *)(addresses + 16 * at), answers + at, size);
    }
}

static uint64_t now(void) {
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static void serve(struct request request) {
    size_t before = RTE_MIN(request.warm_up, request.first), wrapped = request.warm_up - before;

    select_code(request.vector);
    memset(answers + request.first, 0xff, request.count * sizeof(*answers));
    look_up(table.addresses - wrapped, wrapped, request.batch);
    look_up(request.first - before, before, request.batch);

    uint64_t started = now();
    look_up(request.first, request.count, request.batch);
    uint64_t spent = now() - started;

    fwrite(&spent, sizeof(spent), 1, stdout);
    fwrite(answers + request.first, sizeof(*answers), request.count, stdout);
    fflush(stdout);
}

int main(int argc, char **argv) {
    struct request request;

    // The standard output carries the replies.
    rte_openlog_stream(stderr);
    if (rte_eal_init(argc, argv) < 0)
        errx(1, "cannot start EAL: %s", rte_strerror(rte_errno));
    if (fread(&table, sizeof(table), 1, stdin) != 1)
        errx(1, "no table was given");
    struct route *routes = received(sizeof(*routes), table.routes);
    addresses = received(table.address_bytes, table.addresses);
    answers = calloc(table.addresses, sizeof(*answers));
    if (!answers)
        err(1, "cannot allocate the answers");

    create(huge_heap(table.heap_pages * HUGE_PAGE));
    for (size_t n = 0; n < table.routes; n++)
        add(routes + n);
    free(routes);
    // rte_fib takes addresses in the host's byte order.
    for (size_t n = 0; fib && n < table.addresses; n++)
        ((uint32_t *)addresses)[n] = rte_be_to_cpu_32(((uint32_t *)addresses)[n]);
    puts(rte_version());
    fflush(stdout);

    while (fread(&request, sizeof(request), 1, stdin) == 1)
        serve(request);
    return 0;
}
