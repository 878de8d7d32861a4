/* Linked into a sanitized build of the extension, whose allocations the linker sends here. */
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

// NOLINTBEGIN(misc-use-internal-linkage)
/* Tests set these through ctypes: the allocations from `first` up to `past_last` fail. */
_Atomic int64_t allocations, first_failure, past_last_failure;

#define WRAP(name, parameters, arguments)                                                          \
    void *__real_##name parameters;                                                                \
    void *__wrap_##name parameters {                                                               \
        int64_t number = allocations++;                                                            \
        return number >= first_failure && number < past_last_failure ? NULL                        \
                                                                     : __real_##name arguments;    \
    }

WRAP(malloc, (size_t size), (size))
WRAP(calloc, (size_t count, size_t size), (count, size))
WRAP(realloc, (void *old, size_t size), (old, size))
WRAP(aligned_alloc, (size_t alignment, size_t size), (alignment, size))
// NOLINTEND(misc-use-internal-linkage)
