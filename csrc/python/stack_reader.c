#define Py_BUILD_CORE
#include <Python.h>

#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif

#include "cuda/other_threads.h"
#include "python/stack_reader.h"

#include "core/names.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>

enum {
    MAX_CHUNK_BYTES = 1 << 15,
    CHUNK_SLACK_BYTES = 1 << 10, /* for frames that are pushed between two copies */
    MAX_TEXT = 512,
    MAX_LINE_TABLE_BYTES = 1 << 16,
    MAX_PLACES = 1 << 15,
    ATTEMPTS = 3,
    OPEN_FILES = 4,
    FRAME_BYTES = offsetof(_PyInterpreterFrame, localsplus),
    CODE_BYTES = offsetof(PyCodeObject, co_code_adaptive),
    /* In a place's line: it is the profiler's, and so is all that it calls. */
    OWN_PLACE = 1U << 29U,
    OWN_WORK = 1U << 30U,
};

typedef struct {
    uintptr_t code, instruction;
    bool of_generator;
} raw_frame;

struct tp_stack_reader {
    tp_samples *samples;
    tp_lock *lock;
    const char *own_folder;
    tp_map places; /* from a code object and an instruction to a function and a line */
    struct {
        int32_t thread; /* 0 for none */
        int file;
    } calls_of[OPEN_FILES]; /* opening one takes longer than all the rest of a sample */
    size_t files_opened;
    uintptr_t chunk_address;
    size_t chunk_bytes;
    raw_frame raw[TP_MAX_STACK_DEPTH];
    PyCodeObject codes[TP_MAX_STACK_DEPTH];
    struct iovec local[TP_MAX_STACK_DEPTH], remote[TP_MAX_STACK_DEPTH];
    tp_stack_frame calls[TP_MAX_STACK_DEPTH];
    char chunk[MAX_CHUNK_BYTES];
    uint8_t line_table[MAX_LINE_TABLE_BYTES];
};

/* ---- Copying ---- */

static _Atomic pid_t process;
static _Atomic uintptr_t gil_address; /* 0 if its layout is not that of our headers */

static struct iovec span(uintptr_t address, size_t bytes) {
    return (struct iovec){(void *)address, bytes}; // NOLINT(performance-no-int-to-ptr)
}

static bool copy_all(const struct iovec *to, const struct iovec *from, size_t count) {
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        bytes += to[i].iov_len;
    }
    return process_vm_readv(process, to, count, from, count, 0) == (ssize_t)bytes;
}

static bool copy(void *to, uintptr_t from, size_t bytes) {
    struct iovec remote = span(from, bytes);
    return copy_all(&(struct iovec){to, bytes}, &remote, 1);
}

/* ---- Threads and the GIL ---- */

tp_python_thread tp_own_python_thread(void) {
    return (tp_python_thread){(uintptr_t)PyThreadState_Get(), (int32_t)syscall(SYS_gettid)};
}

static uintptr_t holder_of(uintptr_t address) {
    struct _gil_runtime_state gil;
    uintptr_t holder = 0;
    int locked = 0;
    if (address && copy(&gil, address, offsetof(struct _gil_runtime_state, switch_number))) {
        memcpy(&holder, (const void *)&gil.last_holder, sizeof holder);
        memcpy(&locked, (const void *)&gil.locked, sizeof locked);
    }
    return locked == 1 ? holder : 0;
}

uintptr_t tp_gil_holder(void) { return holder_of(gil_address); }

int tp_prepare_stack_reading(void) {
    PyThreadState *own = PyThreadState_Get();
    uintptr_t address = 0;
    process = getpid();
    if (!copy(&address, (uintptr_t)&own, sizeof address)) {
        return errno;
    }
#if PY_VERSION_HEX >= 0x030C0000
    copy(&address, (uintptr_t)&own->interp->ceval.gil, sizeof address);
#else
    address = (uintptr_t)&_PyRuntime.ceval.gil;
#endif
    gil_address = holder_of(address) == (uintptr_t)own ? address : 0;
    return gil_address ? 0 : ENOTSUP;
}

static bool read_text(int file, char *text, size_t room) {
    ssize_t length = file < 0 ? -1 : pread(file, text, room - 1, 0);
    text[tp_max(length, 0)] = '\0';
    return length > 0;
}

static void close_calls(tp_stack_reader *reader, size_t place) {
    if (reader->calls_of[place].thread && reader->calls_of[place].file >= 0) {
        close(reader->calls_of[place].file);
    }
    reader->calls_of[place].thread = 0;
}

/* The file that says which system call the thread is in, or -1. */
static int calls_of(tp_stack_reader *reader, int32_t thread) {
    for (size_t i = 0; i < OPEN_FILES; i++) {
        if (reader->calls_of[i].thread == thread) {
            return reader->calls_of[i].file;
        }
    }
    size_t place = reader->files_opened++ % OPEN_FILES;
    close_calls(reader, place);
    reader->calls_of[place].thread = thread;
    return reader->calls_of[place].file = tp_open_thread_file(thread, "syscall");
}

tp_thread_state tp_state_without_gil(tp_stack_reader *reader, int32_t thread, bool gil_is_held) {
    char text[128];
    /* "running", or the number of the system call that it is blocked in, and its arguments. */
    if (read_text(calls_of(reader, thread), text, sizeof text)) {
        char *rest = NULL;
        long call = strtol(text, &rest, 10);
        uintptr_t offset = strtoull(rest, NULL, 16) - gil_address;
        if (call == SYS_futex && offset < sizeof(struct _gil_runtime_state)) {
            return TP_STATE_GIL;
        }
        return rest == text || call < 0 ? TP_STATE_NATIVE : TP_STATE_SLEEPING;
    }
    /* Sandboxes lack that file. There a thread that sleeps while the GIL is held may want it. */
    char state = tp_scheduler_state(thread);
    if (!state || state == 'R') {
        return TP_STATE_NATIVE;
    }
    return gil_is_held ? TP_STATE_GIL : TP_STATE_SLEEPING;
}

/* ---- Names and lines ---- */

/* As UTF-8. Overlong text keeps its end, which says most about a path or a qualified name. */
static bool copy_text(uintptr_t address, char out[MAX_TEXT]) {
    enum { MOST = (MAX_TEXT - 1) / 4 };
    static const unsigned char LEADS[] = {0x00, 0xC0, 0xE0, 0xF0};
    PyASCIIObject head;
    if (!copy(&head, address, sizeof head) || head.ob_base.ob_type != &PyUnicode_Type ||
        !head.state.compact || head.length < 0) {
        return false;
    }
    size_t width = head.state.kind;
    size_t length = (size_t)tp_min(head.length, head.state.ascii ? MAX_TEXT - 1 : MOST);
    address += head.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
    Py_UCS4 data[MAX_TEXT];
    if ((width != 1 && (head.state.ascii || (width != 2 && width != 4))) ||
        !copy(data, address + (((size_t)head.length - length) * width), length * width)) {
        return false;
    }
    for (size_t i = 0; i < length; i++) {
        Py_UCS4 point = PyUnicode_READ((int)width, data, (Py_ssize_t)i);
        bool valid = point && point <= (head.state.ascii ? 0x7FU : 0x10FFFFU) &&
                     !Py_UNICODE_IS_SURROGATE(point);
        point = valid ? point : '?';
        int trailing = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
        *out++ = (char)(LEADS[trailing] | (point >> (6 * trailing)));
        while (trailing-- > 0) {
            *out++ = (char)(0x80 | ((point >> (6 * trailing)) & 0x3F));
        }
    }
    *out = '\0';
    return true;
}

static int64_t signed_varint(const uint8_t *at, const uint8_t *end) {
    uint64_t value = 0;
    for (unsigned shift = 0; at < end && shift < 32; shift += 6) {
        value |= (uint64_t)(*at & 63U) << shift;
        if (!(*at++ & 64U)) {
            break;
        }
    }
    return value & 1 ? -(int64_t)(value >> 1U) : (int64_t)(value >> 1U);
}

/* Each entry of a location table starts with a byte that has its top bit set, its form, and how
 * many instructions it covers. Gives -1 if the table is gone. */
static int32_t find_line(tp_stack_reader *reader, const PyCodeObject *code, int64_t instruction) {
    enum { ONE_LINE = 10, NO_COLUMNS = 13, LONG_FORM = 14 };
    PyVarObject head;
    uintptr_t address = (uintptr_t)code->co_linetable;
    if (!copy(&head, address, sizeof head) || head.ob_base.ob_type != &PyBytes_Type ||
        head.ob_size < 0) {
        return -1;
    }
    size_t bytes = (size_t)tp_min(head.ob_size, MAX_LINE_TABLE_BYTES);
    if (!copy(reader->line_table, address + offsetof(PyBytesObject, ob_sval), bytes)) {
        return -1;
    }
    int64_t line = code->co_firstlineno;
    const uint8_t *end = reader->line_table + bytes;
    for (const uint8_t *at = reader->line_table; at < end && instruction >= 0; at++) {
        if (*at & 128U) {
            unsigned form = *at >> 3U & 15U;
            if (form == NO_COLUMNS || form == LONG_FORM) {
                line += signed_varint(at + 1, end);
            } else if (form >= ONE_LINE && form < NO_COLUMNS) {
                line += form - ONE_LINE;
            }
            instruction -= (*at & 7U) + 1;
        }
    }
    return line > 0 && line < OWN_PLACE ? (int32_t)line : 0;
}

/* The function plus 2 (1 if there is no room for it) above the line, or 0 if the code is gone. */
static uint64_t find_place(tp_stack_reader *reader, uintptr_t address, const PyCodeObject *code,
                           int64_t instruction) {
    /* A freed code object's address is soon used again, so the key has more of it. */
    uint64_t key = tp_mix(tp_mix(address, (uintptr_t)code->co_qualname),
                          tp_pair((uint32_t)code->co_firstlineno, (uint32_t)instruction));
    key = tp_mix(tp_mix(key, (uintptr_t)code->co_filename), (uintptr_t)code->co_linetable);
    key = tp_mix(key, (uint64_t)code->ob_base.ob_size);
#if PY_VERSION_HEX >= 0x030C0000
    key = tp_mix(key, code->co_version);
#endif
    uint64_t place = tp_map_get(&reader->places, key).number;
    if (place) {
        return place;
    }
    char name[MAX_TEXT];
    char file[MAX_TEXT];
    int32_t line = find_line(reader, code, instruction);
    if (line < 0 || !copy_text((uintptr_t)code->co_qualname, name) ||
        !copy_text((uintptr_t)code->co_filename, file)) {
        return 0;
    }
    tp_lock_take(reader->lock);
    int32_t function =
        tp_samples_function(reader->samples, name, file, (int32_t)tp_max(0, code->co_firstlineno));
    tp_lock_give(reader->lock);
    uint32_t own = tp_starts_with(file, reader->own_folder) ? OWN_PLACE : 0;
    own |=
        own && strcmp(file + strlen(reader->own_folder), "record/session.py") == 0 ? OWN_WORK : 0;
    place = tp_pair((uint32_t)function + 2, (uint32_t)line | own);
    if (reader->places.count >= MAX_PLACES) {
        tp_map_free(&reader->places);
    }
    tp_map_put(&reader->places, key, (tp_value){.number = place});
    return place;
}

/* ---- Walking ---- */

#if PY_VERSION_HEX >= 0x030E0000
#define CODE_OF(frame) ((frame).f_executable.bits & ~(uintptr_t)3)
#define IS_ENTRY(frame) ((frame).owner >= FRAME_OWNED_BY_INTERPRETER)
#elif PY_VERSION_HEX >= 0x030D0000
#define CODE_OF(frame) ((uintptr_t)(frame).f_executable)
#else
#define CODE_OF(frame) ((uintptr_t)(frame).f_code)
#endif
#if PY_VERSION_HEX < 0x030C0000
#define IS_ENTRY(frame) false
#elif PY_VERSION_HEX < 0x030E0000
#define IS_ENTRY(frame) ((frame).owner == FRAME_OWNED_BY_CSTACK)
#endif
#if PY_VERSION_HEX >= 0x030D0000
#define INSTRUCTION_OF(frame) ((uintptr_t)(frame).instr_ptr)
#define TOP_FRAME_PLACE(address, state) ((address) + offsetof(PyThreadState, current_frame))
#else
#define INSTRUCTION_OF(frame) ((uintptr_t)(frame).prev_instr)
#define TOP_FRAME_PLACE(address, state)                                                            \
    ((void)(address), (uintptr_t)(state)->cframe + offsetof(_PyCFrame, current_frame))
#endif

/* Most frames lie in one chunk of memory. Copying it together with the pointer to the top frame
 * leaves the thread the least time to change either. */
static bool copy_top(tp_stack_reader *reader, uintptr_t address, const PyThreadState *state,
                     uintptr_t *top) {
    uintptr_t start = (uintptr_t)state->datastack_chunk;
    uintptr_t end = (uintptr_t)state->datastack_top + CHUNK_SLACK_BYTES;
    end = end < (uintptr_t)state->datastack_limit ? end : (uintptr_t)state->datastack_limit;
    reader->chunk_address = start;
    reader->chunk_bytes = start && end - start <= MAX_CHUNK_BYTES ? end - start : 0;
    struct iovec to[] = {{top, sizeof *top}, {reader->chunk, reader->chunk_bytes}};
    struct iovec from[] = {span(TOP_FRAME_PLACE(address, state), sizeof *top),
                           span(start, reader->chunk_bytes)};
    return copy_all(to, from, TP_COUNT_OF(to));
}

/* The number of frames, or -1. Generators' frames, and those by which C enters the interpreter,
 * lie outside the chunk. */
static int walk(tp_stack_reader *reader, uintptr_t address) {
    int count = 0;
    for (int hops = 0; address; hops++) {
        _PyInterpreterFrame frame;
        size_t offset = address - reader->chunk_address;
        if (offset < reader->chunk_bytes && offset + FRAME_BYTES <= reader->chunk_bytes) {
            memcpy(&frame, reader->chunk + offset, FRAME_BYTES);
        } else if (!copy(&frame, address, FRAME_BYTES)) {
            return -1;
        }
        if (count == TP_MAX_STACK_DEPTH || hops == 2 * TP_MAX_STACK_DEPTH) {
            return -1;
        }
        if (!IS_ENTRY(frame)) {
            reader->raw[count++] = (raw_frame){CODE_OF(frame), INSTRUCTION_OF(frame),
                                               frame.owner == FRAME_OWNED_BY_GENERATOR};
        }
        address = (uintptr_t)frame.previous;
    }
    /* A generator that has yielded meanwhile has no caller, and so hides the root. */
    return count && reader->raw[count - 1].of_generator ? -1 : count;
}

/* The number of calls, or -1. */
static int name_frames(tp_stack_reader *reader, int frames) {
    for (int i = 0; i < frames; i++) {
        reader->local[i] = (struct iovec){&reader->codes[i], CODE_BYTES};
        reader->remote[i] = span(reader->raw[i].code, CODE_BYTES);
    }
    if (!copy_all(reader->local, reader->remote, (size_t)frames)) {
        return -1;
    }
    int count = 0;
    for (int i = 0; i < frames; i++) {
        const PyCodeObject *code = &reader->codes[i];
        const raw_frame *raw = &reader->raw[i];
        int64_t instruction = (int64_t)(raw->instruction - raw->code - CODE_BYTES) / 2;
        if (code->ob_base.ob_base.ob_type != &PyCode_Type || instruction < -1 ||
            instruction > code->ob_base.ob_size) {
            return -1;
        }
        if (instruction < code->_co_firsttraceable && !raw->of_generator) {
            continue; /* it has not begun, or only cleans up after __init__ */
        }
        uint64_t place = find_place(reader, raw->code, code, instruction);
        if (!place) {
            return -1;
        }
        count = place & OWN_WORK ? 0 : count;
        if (!(place & OWN_PLACE) || !count) {
            reader->calls[count++] = (tp_stack_frame){.function = (int32_t)(place >> 32U) - 2,
                                                      .line = (int32_t)(place & (OWN_PLACE - 1))};
        }
    }
    return count;
}

tp_stack_result tp_read_stack(tp_stack_reader *reader, tp_python_thread *thread, int32_t *frame) {
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        PyThreadState state;
        if (!copy(&state, thread->state, sizeof state) ||
            (thread->id && state.native_thread_id != (unsigned long)thread->id)) {
            return TP_STACK_GONE;
        }
        thread->id = (int32_t)state.native_thread_id;
        uintptr_t top = 0;
        int frames = copy_top(reader, thread->state, &state, &top) ? walk(reader, top) : -1;
        int calls = frames < 0 ? -1 : name_frames(reader, frames);
        if (calls >= 0) {
            tp_lock_take(reader->lock);
            *frame = tp_samples_stack(reader->samples, reader->calls, (size_t)calls);
            tp_lock_give(reader->lock);
            return TP_STACK_READ;
        }
    }
    return TP_STACK_TORN;
}

tp_stack_reader *tp_stack_reader_new(tp_samples *samples, tp_lock *lock, const char *own_folder) {
    tp_stack_reader *reader = malloc(sizeof *reader); /* most of it is never touched */
    if (reader) {
        reader->samples = samples;
        reader->lock = lock;
        reader->own_folder = own_folder;
        reader->places = (tp_map){0};
        reader->files_opened = 0;
        memset(reader->calls_of, 0, sizeof reader->calls_of);
    }
    return reader;
}

void tp_stack_reader_free(tp_stack_reader *reader) {
    for (size_t i = 0; reader && i < OPEN_FILES; i++) {
        close_calls(reader, i);
    }
    if (reader) {
        tp_map_free(&reader->places);
    }
    free(reader);
}
