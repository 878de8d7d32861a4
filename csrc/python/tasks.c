#include "python/extension.h"

#include "core/tasks.h"
#include "python/tasks.h"
#include "python/thread_slots.h"

#define Py_BUILD_CORE
#include <internal/pycore_context.h>

#if PY_VERSION_HEX < 0x030D0000
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#endif

/* One open region. Links never change, since contexts share them. */
typedef struct region_link {
    PyObject_HEAD
    struct region_link *outer;
    tp_region_call *call;
    PyObject *name;
    uint64_t generation; /* of the engine that it was opened in */
    int32_t owner;
    int32_t depth;
} region_link;

static PyObject *open_regions;      /* the context variable: a region_link, or None */
static _Atomic int64_t open_count;  /* in all tasks */
static _Atomic int waiting_for_gil; /* threads */

/* ---- The chain of open regions ---- */

static void link_dealloc(PyObject *object) {
    region_link *link = (region_link *)object;
    tp_region_call_release(link->call);
    Py_DECREF(link->name);
    Py_XDECREF(link->outer);
    PyObject_Free(link);
}

static PyTypeObject link_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "torchprof._core.OpenRegion",
    .tp_basicsize = sizeof(region_link),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = link_dealloc,
};

/* Borrowed from the context; null if no region is open. */
static region_link *innermost_link(void) {
    PyObject *value = NULL;
    PyContextVar_Get(open_regions, NULL, &value);
    region_link *link = value && Py_IS_TYPE(value, &link_type) ? (region_link *)value : NULL;
    Py_XDECREF(value);
    return link;
}

/* Steals `outer`, and returns it if there is no memory or room for a link. */
static region_link *new_link(const region_link *like, region_link *outer) {
    int32_t depth = outer ? outer->depth + 1 : 1;
    region_link *link = depth <= TP_MAX_DEPTH ? PyObject_New(region_link, &link_type) : NULL;
    if (!link) {
        return outer;
    }
    link->outer = outer;
    link->call = tp_region_call_retain(like->call);
    link->name = Py_NewRef(like->name);
    link->generation = like->generation;
    link->owner = like->owner;
    link->depth = depth;
    return link;
}

/* A new reference to the chain without that call, and without those that have ended. */
static region_link *chain_without(region_link *link, const tp_region_call *call) {
    if (!link) {
        return NULL;
    }
    region_link *outer = chain_without(link->outer, call);
    if (link->call == call || TP_LOAD(&link->call->ended)) {
        return outer;
    }
    if (outer != link->outer) {
        return new_link(link, outer);
    }
    Py_XDECREF(outer);
    return (region_link *)Py_NewRef(link);
}

static void replace_chain(const tp_region_call *removed, const region_link *added) {
    int collecting = PyGC_Disable(); /* a finalizer could set a variable in the middle of this */
    region_link *chain = chain_without(innermost_link(), removed);
    chain = added ? new_link(added, chain) : chain;
    Py_XDECREF(PyContextVar_Set(open_regions, chain ? (PyObject *)chain : Py_None));
    Py_XDECREF(chain);
    if (PyErr_Occurred()) {
        PyErr_Clear();
        if (tp_live_engine()) {
            tp_tally_add(&tp_live_engine()->tallies, TP_TALLY_FAILED_ALLOCATIONS, 1);
        }
    }
    if (collecting) {
        PyGC_Enable();
    }
}

void tp_task_add_region(tp_region_call *call, void *name, int32_t owner, uint64_t generation) {
    replace_chain(
        call, &(region_link){.call = call, .name = name, .generation = generation, .owner = owner});
}

void tp_task_remove_region(const tp_region_call *call) { replace_chain(call, NULL); }

TP_EVERY_STEP static tp_region_call *innermost_call(bool of_request) {
    const region_link *link = TP_LOAD(&open_count) ? innermost_link() : NULL;
    while (link && (TP_LOAD(&link->call->ended) || (of_request && !link->call->request))) {
        link = link->outer;
    }
    return link ? link->call : NULL;
}

tp_region_call *tp_task_region(void) { return innermost_call(false); }
tp_region_call *tp_task_request(void) { return innermost_call(true); }

void tp_region_begin(void) { tp_bump(&open_count, 1); }

void tp_region_end(tp_region_call *call) {
    TP_STORE(&call->ended, true);
    tp_bump(&open_count, -1);
}

static void inherit(tp_thread *thread, int64_t now, const region_link *link) {
    if (link) {
        inherit(thread, now, link->outer);
        if (link->generation == tp_live_generation() && !TP_LOAD(&link->call->ended)) {
            tp_inherit_region(thread, now, PyBytes_AS_STRING(link->name), link->owner, link->call);
        }
    }
}

/* ---- Telling tasks apart ---- */

/* Each greenlet has its own stack of Python frames, whose first chunk lasts as long as it does. */
static uintptr_t stack_of(const PyThreadState *state) {
    const _PyStackChunk *chunk = state ? state->datastack_chunk : NULL;
    while (chunk && chunk->previous) {
        chunk = chunk->previous;
    }
    return (uintptr_t)chunk;
}

uintptr_t tp_stack_id(void) { return stack_of(PyGILState_GetThisThreadState()); }

/* The greenlet, and then the contexts that it has entered, outermost first. */
static tp_task identify_task(tp_task_watch *watch, const PyThreadState *state) {
    /* Autograd's threads get a new state for each call of Python, in the middle of their own calls.
     * So the first stack of every state has the same key. */
    uintptr_t stack = stack_of(state);
    if (watch->state_id != state->id || !watch->first_stack) {
        watch->first_stack = stack;
    }
    tp_task task = {.keys = {tp_mix(0, stack == watch->first_stack ? 0 : stack)}, .levels = 1};
    const PyContext *innermost = (const PyContext *)state->context;
    size_t entered = 0;
    for (const PyContext *at = innermost; at && at->ctx_entered; at = at->ctx_prev) {
        entered++;
    }
    task.levels += (size_t)tp_min((int64_t)entered, TP_MAX_TASK_LEVELS - 1);
    for (const PyContext *at = innermost; entered; at = at->ctx_prev, entered--) {
        if (entered < task.levels) {
            task.keys[entered] = tp_mix(task.keys[0], (uintptr_t)at);
        }
    }
    return task;
}

bool tp_is_outside_tasks(void) {
    static _Thread_local uintptr_t main_stack;
    const PyThreadState *state = PyThreadState_Get();
    const PyContext *context = (const PyContext *)state->context;
    uintptr_t stack = stack_of(state);
    if (context && context->ctx_entered) {
        return false;
    }
    if (stack == main_stack) {
        return true;
    }
    PyObject *module = Py_XNewRef(PyDict_GetItemString(PyImport_GetModuleDict(), "greenlet"));
    PyObject *current = module ? PyObject_CallMethod(module, "getcurrent", NULL) : NULL;
    PyObject *parent = current ? PyObject_GetAttrString(current, "parent") : NULL;
    bool is_main = !parent || parent == Py_None;
    PyErr_Clear();
    Py_XDECREF(parent);
    Py_XDECREF(current);
    Py_XDECREF(module);
    main_stack = is_main ? stack : main_stack;
    return is_main;
}

/* ---- Following switches ---- */

static void on_state_cleared(PyObject *capsule) {
    tp_task_watch *watch = &tp_find_slot()->task;
    if (watch->watched_state == PyCapsule_GetPointer(capsule, NULL)) {
        watch->watched_state = NULL;
        tp_forget_task(watch);
    }
}

/* A state may be freed while its thread lives on. A capsule in its dict tells us before that. */
void tp_watch_thread_state(void) {
    tp_task_watch *watch = &tp_find_slot()->task;
    PyThreadState *state = PyThreadState_Get();
    if (watch->watched_state == state || PyErr_Occurred()) {
        return;
    }
    int collecting = PyGC_Disable();
    PyObject *dict = PyThreadState_GetDict();
    PyObject *capsule = dict ? PyCapsule_New(state, NULL, on_state_cleared) : NULL;
    bool stored = capsule && PyDict_SetItem(dict, open_regions, capsule) == 0;
    Py_XDECREF(capsule);
    PyErr_Clear();
    watch->watched_state = stored ? state : NULL;
    if (collecting) {
        PyGC_Enable();
    }
}

bool tp_task_has_changed(const tp_task_watch *watch) {
    const PyThreadState *state = PyGILState_GetThisThreadState();
    return !state || state->id != watch->state_id || state->context_ver != watch->seen_version;
}

static void note_state(tp_task_watch *watch, const PyThreadState *state) {
    watch->state_id = state->id;
    watch->seen_version = state->context_ver;
    bool watched = watch->watched_state == state;
    watch->version_at = watched ? &state->context_ver : &TP_NO_VERSION;
    watch->version = watched ? state->context_ver : TP_NO_VERSION + 1;
}

/* Whoever stops the engine holds the GIL and waits for busy slots, so this one must be idle. */
static tp_thread *follow_with_gil(tp_thread_slot *self) {
    atomic_fetch_add(&waiting_for_gil, 1);
    tp_slot_release(self);
    PyGILState_STATE former = PyGILState_Ensure();
    if (tp_slot_acquire_thread(self)) {
        tp_follow_task(self, false);
    }
    tp_slot_release(self);
    PyGILState_Release(former);
    atomic_fetch_sub(&waiting_for_gil, 1);
    return tp_slot_acquire_thread(self);
}

tp_thread *tp_follow_task(tp_thread_slot *self, bool may_wait) {
    tp_thread *thread = self->thread;
    tp_task_watch *watch = &self->task;
    PyThreadState *state = PyGILState_GetThisThreadState();
    if (!state) {
        watch->version_at = &TP_NO_VERSION;
        watch->version = TP_NO_VERSION;
        return thread;
    }
    bool has_gil = PyThreadState_GetUnchecked() == state;
    if (has_gil) {
        tp_watch_thread_state();
    }
    if (tp_task_has_changed(watch)) {
        int64_t now = tp_now();
        tp_task task = identify_task(watch, state);
        tp_follow_autograd(thread);
        tp_switch_task(thread, now, &task);
        if (thread->suspended_operators) {
            self->fast_path_epoch = 0;
        }
        bool may_inherit = TP_LOAD(&open_count) && state->context && tp_task_is_empty(thread);
        if (may_inherit && has_gil) {
            inherit(thread, now, innermost_link());
        }
        tp_follow_position(self, thread);
        if (may_inherit && !has_gil) { /* the next event that may wait does it, if this one can't */
            watch->state_id = state->id;
            watch->seen_version = state->context_ver - 1;
            return may_wait ? follow_with_gil(self) : thread;
        }
    }
    note_state(watch, state);
    return thread;
}

void tp_wait_for_tasks(void) {
    while (atomic_load(&waiting_for_gil)) {
        Py_BEGIN_ALLOW_THREADS;
        sched_yield();
        Py_END_ALLOW_THREADS;
    }
}

static void on_fork_in_child(void) { atomic_store(&waiting_for_gil, 0); }

int tp_add_tasks(PyObject *Py_UNUSED(module)) {
    if (pthread_atfork(NULL, NULL, on_fork_in_child)) {
        PyErr_NoMemory();
        return -1;
    }
    open_regions = PyContextVar_New("torchprof.open_regions", NULL);
    return open_regions ? PyType_Ready(&link_type) : -1;
}
