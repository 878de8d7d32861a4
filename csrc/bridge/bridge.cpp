// Hands torch's operator and CPU allocator events straight to the engine. It is compiled on the
// user's machine, against their torch, and never unloaded: callbacks outlive their removal.
#include "bridge/collectives.h"
#include "core/entrance.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>

#include <array>
#include <atomic>
#include <cxxabi.h>
#include <exception>

namespace {

const tp_entrance *engine;

// ---- Inputs ----

constexpr size_t MAX_ARGS = TP_MAX_ARGS;
constexpr size_t MAX_LISTED_TENSORS = 8 * size_t{TP_MAX_LIST_ITEMS};

std::array<tp_dtype, c10::NumScalarTypes> dtypes;

void name_dtypes() {
    for (size_t i = 0; i < dtypes.size(); i++) {
        auto type = static_cast<c10::ScalarType>(i);
        bool defined = type != c10::ScalarType::Undefined;
        dtypes[i] = {c10::toString(type),
                     static_cast<uint32_t>(defined ? c10::elementSize(type) : 0)};
    }
}

[[gnu::always_inline]] inline bool describe_tensor(const c10::TensorImpl *tensor, tp_arg &arg) {
    const uint64_t opaque =
        (c10::sparse_ks | c10::sparse_csr_ks | c10::DispatchKeySet(c10::DispatchKey::Python))
            .raw_repr() &
        ~c10::full_backend_mask;
    const uint64_t nested = c10::DispatchKeySet(c10::DispatchKey::NestedTensor).raw_repr();
    uint64_t keys = tensor->key_set().raw_repr();
    // sizes() throws for nested and symbolic tensors, and may call Python for others.
    if (C10_UNLIKELY(tensor == c10::UndefinedTensorImpl::singleton() || (keys & nested) != 0 ||
                     tensor->has_symbolic_sizes_strides())) {
        arg.kind = TP_ARG_OTHER;
        return false;
    }
    c10::IntArrayRef sizes = tensor->sizes_default();
    caffe2::TypeMeta type = tensor->dtype();
    arg.sizes = sizes.data();
    arg.count = static_cast<uint32_t>(sizes.size());
    arg.dtype = &dtypes[static_cast<size_t>(type.isScalarType() ? type.toScalarType()
                                                                : c10::ScalarType::Undefined)];
    arg.kind = (keys & opaque) != 0 ? TP_ARG_OPAQUE_TENSOR : TP_ARG_TENSOR;
    return true;
}

[[gnu::noinline]] size_t describe_list(c10::ArrayRef<c10::IValue> list, tp_arg *items, size_t room,
                                       tp_arg &arg) {
    if (list.size() > std::min<size_t>(room, TP_MAX_LIST_ITEMS)) {
        return 0;
    }
    for (size_t i = 0; i < list.size(); i++) {
        if (!list[i].isTensor()) {
            return 0;
        }
        if (!describe_tensor(list[i].toTensor().unsafeGetTensorImpl(), items[i])) {
            return 0;
        }
    }
    arg.items = items;
    arg.count = static_cast<uint32_t>(list.size());
    arg.kind = TP_ARG_TENSOR_LIST;
    return list.size();
}

bool read_int(const c10::IValue &value, int64_t *out) {
    if (!value.isInt() && !value.isBool()) {
        return false;
    }
    *out = value.isInt() ? value.toInt() : static_cast<int64_t>(value.toBool());
    return true;
}

size_t read_ints(const void *source, size_t position, int64_t *out, size_t room) {
    auto values = static_cast<const at::RecordFunction *>(source)->inputs();
    if (position >= values.size()) {
        return 0;
    }
    const c10::IValue &value = values[position];
    auto items = value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>(value);
    size_t count = 0;
    while (count < room && count < items.size() && read_int(items[count], out + count)) {
        count++;
    }
    return count;
}

// ---- Operators ----

std::atomic<bool> watching_memory;

bool find_storage(const c10::TensorImpl *tensor, tp_storage *found) {
    const c10::StorageImpl *storage = tensor->unsafe_storage().unsafeGetStorageImpl();
    if (storage == nullptr || storage->sym_nbytes().is_heap_allocated()) {
        return false;
    }
    // Without the checks, which would copy a copy-on-write tensor or throw for a fake one.
    const c10::DataPtr &data =
        const_cast<c10::StorageImpl *>(storage)->_mutable_data_ptr_no_checks();
    if (data.get() == nullptr || !(data.device().is_cpu() || data.device().is_cuda())) {
        return false;
    }
    *found = {data.device().is_cpu() ? 0 : data.device().index() + 1,
              reinterpret_cast<uintptr_t>(data.get()), static_cast<int64_t>(storage->nbytes())};
    return true;
}

void report_gradient(const at::RecordFunction &call) {
    tp_storage storage;
    if (call.inputs().size() == 1 && call.inputs()[0].isTensor() &&
        find_storage(call.inputs()[0].toTensor().unsafeGetTensorImpl(), &storage)) {
        engine->gradient(storage.device, storage.address);
    }
}

[[gnu::noinline]] void enter_other(const at::RecordFunction &call, const tp_inputs *inputs) {
    tp_entry entry{};
    entry.token = reinterpret_cast<uintptr_t>(&call);
    entry.sequence = call.seqNr();
    entry.inputs = inputs;
    if (call.scope() == at::RecordScope::USER_SCOPE) {
        entry.scope = TP_SCOPE_RANGE;
        entry.issue = collectives::current_issue();
    } else {
        entry.scope = TP_SCOPE_BACKWARD_NODE;
        entry.forward_thread = call.forwardThreadId();
        entry.grad_enabled = c10::GradMode::is_enabled();
        // Only AccumulateGrad has no number.
        if (inputs != nullptr && entry.sequence < 0 &&
            watching_memory.load(std::memory_order_relaxed)) {
            report_gradient(call);
        }
    }
    engine->enter(call.name(), &entry);
}

[[gnu::always_inline]] inline void enter(const at::RecordFunction &call, const tp_inputs *inputs) {
    if (C10_UNLIKELY(call.scope() == at::RecordScope::USER_SCOPE ||
                     call.scope() == at::RecordScope::BACKWARD_FUNCTION)) {
        enter_other(call, inputs);
    } else {
        engine->enter_op(call.name(), reinterpret_cast<uintptr_t>(&call), call.seqNr(), inputs);
    }
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction &call) {
    enter(call, nullptr);
    return nullptr;
}

std::unique_ptr<at::ObserverContext> on_start_with_inputs(const at::RecordFunction &call) {
    std::array<tp_arg, MAX_ARGS + MAX_LISTED_TENSORS> args;
    auto values = call.inputs();
    size_t count = std::min(values.size(), MAX_ARGS);
    size_t used = MAX_ARGS;
    uint64_t hash = count;
    bool has_object = false;
    for (size_t i = 0; i < count; i++) {
        const c10::IValue &value = values[i];
        tp_arg &arg = args[i];
        if (value.isTensor()) {
            if (describe_tensor(value.toTensor().unsafeGetTensorImpl(), arg)) {
                hash = tp_hash_tensor(hash, &arg, i);
            }
            continue;
        }
        arg.kind = TP_ARG_OTHER;
        if (value.isList()) {
            auto list = value.toListRef();
            if (C10_UNLIKELY(!list.empty() && list[0].isTensor())) {
                size_t items = describe_list(list, args.data() + used, args.size() - used, arg);
                hash = items != 0 ? tp_hash_list(hash, &arg, i) : hash;
                used += items;
            }
        } else if (C10_UNLIKELY(value.isObject())) {
            has_object = true;
        }
    }
    tp_inputs inputs{args.data(), count, read_ints, &call, tp_finish_hash(hash)};
    enter(call, &inputs);
    if (C10_UNLIKELY(has_object) && collectives::issues(call.name())) {
        return collectives::issue(engine, call);
    }
    return nullptr;
}

void on_end(const at::RecordFunction &call, at::ObserverContext * /*unused*/) {
    auto token = reinterpret_cast<uintptr_t>(&call);
    if (C10_UNLIKELY(call.scope() == at::RecordScope::USER_SCOPE || call.isAsync())) {
        engine->leave_range(token, call.threadId());
    } else {
        engine->leave(token);
    }
}

at::CallbackHandle callback;

void listen_to_calls(unsigned sources) {
    if (callback != 0) {
        at::removeCallback(callback);
        callback = 0;
    }
    if ((sources & TP_LISTEN_RANGES) == 0) {
        return;
    }
    std::unordered_set<at::RecordScope, std::hash<at::RecordScope>> scopes{
        at::RecordScope::USER_SCOPE, at::RecordScope::BACKWARD_FUNCTION};
    if ((sources & TP_LISTEN_OPS) != 0) {
        scopes.insert({at::RecordScope::FUNCTION, at::RecordScope::TORCHSCRIPT_FUNCTION});
    }
    bool with_inputs = (sources & TP_LISTEN_INPUTS) != 0;
    callback = at::addGlobalCallback(
        at::RecordFunctionCallback(with_inputs ? on_start_with_inputs : on_start, on_end)
            .needsInputs(with_inputs)
            .scopes(scopes));
}

// ---- The CPU allocator ----

c10::Allocator *inner_allocator;
c10::DeleterFnPtr inner_deleter;

void watching_deleter(void *data) {
    if (watching_memory.load(std::memory_order_relaxed)) {
        engine->release(0, reinterpret_cast<uintptr_t>(data), 0);
    }
    inner_deleter(data);
}

// Only the deleter is swapped: raw_allocate and copy-on-write need the context to be the data.
struct WatchingAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        if (!watching_memory.load(std::memory_order_relaxed)) {
            return inner_allocator->allocate(bytes); // older storages still come here to grow
        }
        try {
            c10::DataPtr data = inner_allocator->allocate(bytes);
            if (data.compare_exchange_deleter(inner_deleter, watching_deleter)) {
                engine->allocate(0, reinterpret_cast<uintptr_t>(data.get()),
                                 static_cast<int64_t>(bytes));
            }
            return data;
        } catch (...) {
            engine->out_of_memory(0, static_cast<int64_t>(bytes));
            throw;
        }
    }

    c10::DeleterFnPtr raw_deleter() const override { return watching_deleter; }

    bool is_simple_data_ptr(const c10::DataPtr &data) const override {
        return inner_allocator->is_simple_data_ptr(data);
    }

    void copy_data(void *target, const void *source, size_t bytes) const override {
        inner_allocator->copy_data(target, source, bytes);
    }
};

bool listen_to_memory(bool on) {
    static auto *const wrapper = new WatchingAllocator; // storages keep pointing at it
    watching_memory = on;
    c10::Allocator *current = c10::GetCPUAllocator();
    if (!on) {
        if (current == wrapper) {
            c10::SetCPUAllocator(inner_allocator);
        }
        return true;
    }
    if (inner_allocator == nullptr && current->raw_deleter() != nullptr) {
        inner_allocator = current;
        inner_deleter = current->raw_deleter();
    }
    if (current == inner_allocator) {
        c10::SetCPUAllocator(wrapper);
    }
    return c10::GetCPUAllocator() == wrapper;
}

bool watch(void *address, tp_storage *found) {
    const auto *tensor = static_cast<c10::TensorImpl *>(address);
    if (!find_storage(tensor, found)) {
        return false;
    }
    if (found->device == 0 && inner_deleter != nullptr) {
        c10::DataPtr &data =
            tensor->unsafe_storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
        // Mapped or shared memory has another deleter, and counts as alive until stop.
        std::ignore = data.compare_exchange_deleter(inner_deleter, watching_deleter);
    }
    return true;
}

bool listen(unsigned sources) {
    static unsigned call_sources;
    try {
        if (call_sources != (sources & ~unsigned{TP_LISTEN_MEMORY})) {
            call_sources = sources & ~unsigned{TP_LISTEN_MEMORY};
            listen_to_calls(call_sources);
        }
        return listen_to_memory((sources & TP_LISTEN_MEMORY) != 0);
    } catch (const std::exception &) {
        return false;
    }
}

int64_t next_sequence() { return static_cast<int64_t>(at::sequence_number::peek()); }

// std::uncaught_exceptions() would look this up each time. The layout is the Itanium C++ ABI's.
const unsigned *exception_counter() {
    struct Globals {
        void *caught;
        unsigned uncaught;
    };
    return &reinterpret_cast<Globals *>(abi::__cxa_get_globals())->uncaught;
}

} // namespace

extern "C" __attribute__((visibility("default"))) const tp_bridge *
torchprof_bridge(const tp_entrance *entrance) {
    static const tp_bridge bridge{listen, next_sequence, at::RecordFunction::currentThreadId,
                                  exception_counter, watch};
    if (entrance->version != TP_ENTRANCE_VERSION) {
        return nullptr;
    }
    engine = entrance;
    name_dtypes();
    return &bridge;
}
