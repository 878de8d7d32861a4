#include "core/formulas.h"

#include <string.h>

/* Sums here are unsigned and may wrap: shapes that large make the operator fail, and a failed
 * call counts no work. */

enum { MAX_SPATIAL_DIMS = 3, ABSENT = UINT8_MAX };

static const tp_arg *tensor(const tp_inputs *inputs, size_t position, uint32_t min_rank) {
    if (position >= inputs->count) {
        return NULL;
    }
    const tp_arg *arg = &inputs->args[position];
    return arg->kind == TP_ARG_TENSOR && arg->count >= min_rank ? arg : NULL;
}

/* Negative dimensions count from the end. */
static uint64_t size(const tp_arg *arg, int dimension) {
    return (uint64_t)arg->sizes[dimension < 0 ? (int)arg->count + dimension : dimension];
}

/* The product of the sizes, less `skip_front` leading and `skip_back` trailing ones. */
static uint64_t volume(const tp_arg *arg, uint32_t skip_front, uint32_t skip_back) {
    uint64_t product = 1;
    for (uint32_t i = skip_front; i + skip_back < arg->count; i++) {
        product *= (uint64_t)arg->sizes[i];
    }
    return product;
}

static uint64_t numel(const tp_arg *arg) { return volume(arg, 0, 0); }
static uint64_t bytes_of(const tp_arg *arg) { return numel(arg) * arg->dtype->size; }

static int64_t integer(const tp_inputs *inputs, size_t position) {
    int64_t value = 0;
    inputs->read_ints(inputs->source, position, &value, 1);
    return value;
}

/* ---- Matrix products ---- */

static void set_product(tp_work *work, const tp_arg *left, const tp_arg *right, uint64_t columns,
                        uint64_t outputs) {
    work->flops = 2 * numel(left) * columns;
    work->bytes = bytes_of(left) + bytes_of(right) + (outputs * left->dtype->size);
}

/* (..., k) times (..., k, n) or (k). Grouped products fit too: each row meets one matrix.
 * detail[0]: whether the batches are summed into one result. */
static bool product(const tp_formula *formula, const tp_inputs *inputs, tp_work *work) {
    const tp_arg *left = tensor(inputs, formula->first, 1);
    const tp_arg *right = tensor(inputs, formula->first + 1U, 1);
    if (!left || !right) {
        return false;
    }
    uint64_t columns = right->count > 1 ? size(right, -1) : 1;
    set_product(work, left, right, columns, volume(left, formula->detail[0], 1) * columns);
    return true;
}

/* A (k, m) matrix for each group, whose columns of the right matrix are its own. */
static bool grouped_product(const tp_formula *formula, const tp_inputs *inputs, tp_work *work) {
    const tp_arg *left = tensor(inputs, 0, 2);
    const tp_arg *right = tensor(inputs, 1, 2);
    if (!left || !right || left->count <= right->count) {
        return product(formula, inputs, work);
    }
    uint64_t outputs = size(left, -2) * size(right, -1);
    work->flops = 2 * outputs * size(left, -1);
    work->bytes = bytes_of(left) + bytes_of(right) + (outputs * left->dtype->size);
    return true;
}

static bool outer_product(const tp_formula *formula, const tp_inputs *inputs, tp_work *work) {
    const tp_arg *left = tensor(inputs, formula->first, 1);
    const tp_arg *right = tensor(inputs, formula->first + 1U, 1);
    if (!left || !right) {
        return false;
    }
    set_product(work, left, right, numel(right), numel(left) * numel(right));
    return true;
}

/* A linear layer whose weight may be packed. The number of output features is dimension
 * detail[1] of the argument at detail[0]. */
static bool linear(const tp_formula *formula, const tp_inputs *inputs, tp_work *work) {
    const tp_arg *input = tensor(inputs, 0, 1);
    const tp_arg *weight = tensor(inputs, 1, 1);
    const tp_arg *shaped = tensor(inputs, formula->detail[0], formula->detail[1] + 1U);
    if (!input || !weight || !shaped) {
        return false;
    }
    uint64_t features = size(shaped, formula->detail[1]);
    set_product(work, input, weight, features, volume(input, 0, 1) * features);
    return true;
}

/* The overload that fuses a binary operator has that one's other operand before the weight. */
static bool mkldnn_linear(const tp_formula *formula, const tp_inputs *inputs, tp_work *work) {
    const tp_arg *input = tensor(inputs, 0, 1);
    const tp_arg *weight = tensor(inputs, 2, 2);
    if (!input || !weight) {
        return linear(formula, inputs, work);
    }
    set_product(work, input, weight, size(weight, 0), volume(input, 0, 1) * size(weight, 0));
    return true;
}

/* ---- Convolutions ---- */

/* One value stands for every dimension. */
static bool read_spatial(const tp_inputs *inputs, size_t position, uint32_t dims, int64_t *values) {
    size_t count = inputs->read_ints(inputs->source, position, values, dims);
    for (uint32_t i = 1; count == 1 && i < dims; i++) {
        values[i] = values[0];
    }
    return count == 1 || count == dims;
}

/* Every weight is used once at each position of the side that its first dimension belongs to. */
static uint64_t convolution_flops(const tp_arg *weight, uint64_t batch, uint64_t positions) {
    return 2 * batch * positions * numel(weight);
}

/* detail: the positions of stride, padding and dilation. Where the operator can be transposed,
 * that flag, the output padding and the groups follow. They and the weight come `shift` later. */
static bool convolve(const tp_formula *formula, const tp_inputs *inputs, bool transposed,
                     size_t shift, tp_work *work) {
    const tp_arg *input = tensor(inputs, formula->first, 3);
    const tp_arg *weight = tensor(inputs, 1 + shift, 3);
    if (!input || !weight || input->count != weight->count || input->count > 2 + MAX_SPATIAL_DIMS) {
        return false;
    }
    uint32_t dims = input->count - 2;
    int64_t stride[MAX_SPATIAL_DIMS];
    int64_t padding[MAX_SPATIAL_DIMS];
    int64_t dilation[MAX_SPATIAL_DIMS];
    int64_t output_padding[MAX_SPATIAL_DIMS] = {0};
    if (!read_spatial(inputs, formula->detail[0] + shift, dims, stride) ||
        !read_spatial(inputs, formula->detail[1] + shift, dims, padding) ||
        !read_spatial(inputs, formula->detail[2] + shift, dims, dilation) ||
        (transposed && !read_spatial(inputs, formula->detail[2] + 2U, dims, output_padding))) {
        return false;
    }
    uint64_t output_positions = 1;
    for (uint32_t i = 0; i < dims; i++) {
        if (stride[i] <= 0) {
            return false;
        }
        uint64_t length = size(input, (int)i + 2);
        uint64_t reach = ((uint64_t)dilation[i] * (size(weight, (int)i + 2) - 1)) + 1;
        uint64_t border = 2 * (uint64_t)padding[i];
        uint64_t step = (uint64_t)stride[i];
        output_positions *=
            transposed ? ((length - 1) * step) - border + reach + (uint64_t)output_padding[i]
                       : ((length + border - reach) / step) + 1;
    }
    uint64_t channels = transposed
                            ? size(weight, 1) * (uint64_t)integer(inputs, formula->detail[2] + 3U)
                            : size(weight, 0);
    uint64_t batch = size(input, 0);
    work->flops =
        convolution_flops(weight, batch, transposed ? volume(input, 2, 0) : output_positions);
    work->bytes = bytes_of(input) + bytes_of(weight) +
                  (batch * channels * output_positions * input->dtype->size);
    return true;
}

static bool convolution(const tp_formula *formula, const tp_inputs *inputs, tp_work *work) {
    return convolve(formula, inputs, integer(inputs, formula->detail[2] + 1U) != 0, 0, work);
}

static bool fused_convolution(const tp_formula *formula, const tp_inputs *inputs, tp_work *work) {
    return convolve(formula, inputs, false, 0, work);
}

/* Its overloads differ as those of mkldnn_linear do. */
static bool mkldnn_convolution(const tp_formula *formula, const tp_inputs *inputs, tp_work *work) {
    return convolve(formula, inputs, false, tensor(inputs, 2, 3) ? 1 : 0, work);
}

/* detail: the positions of the transposed flag and of the mask of gradients wanted. */
static bool convolution_backward(const tp_formula *formula, const tp_inputs *inputs,
                                 tp_work *work) {
    const tp_arg *grad_output = tensor(inputs, 0, 3);
    const tp_arg *input = tensor(inputs, 1, 3);
    const tp_arg *weight = tensor(inputs, 2, 3);
    int64_t wanted[2];
    if (!grad_output || !input || !weight ||
        inputs->read_ints(inputs->source, formula->detail[1], wanted, 2) != 2) {
        return false;
    }
    uint64_t passes = (wanted[0] ? 1U : 0U) + (wanted[1] ? 1U : 0U);
    const tp_arg *side = integer(inputs, formula->detail[0]) ? input : grad_output;
    work->flops = passes * convolution_flops(weight, size(input, 0), volume(side, 2, 0));
    work->bytes = bytes_of(grad_output) + (passes * (bytes_of(input) + bytes_of(weight)));
    return true;
}

/* ---- Attention ---- */

/* Every score is counted, causal or not, and backward is twice forward, without the scores that
 * a fused kernel works out again: so all backends give one figure.
 * detail[0]: the keys' sequence dimension, from the end. detail[1]: the position of the offsets
 * of a ragged batch, whose lengths are on the GPU and so unknown. */
static bool attention(const tp_formula *formula, const tp_inputs *inputs, tp_work *work) {
    const tp_arg *query = tensor(inputs, formula->first, 3);
    const tp_arg *key = tensor(inputs, formula->first + 1U, 3);
    const tp_arg *value = tensor(inputs, formula->first + 2U, 3);
    if (!query || !key || !value || tensor(inputs, formula->detail[1], 1)) {
        return false;
    }
    uint64_t queries = volume(query, 0, 1);
    uint64_t passes = formula->first + 1U; /* backward has the output's gradient in front */
    work->flops =
        passes * 2 * queries * size(key, -formula->detail[0]) * (size(query, -1) + size(value, -1));
    work->bytes = passes * (bytes_of(query) + bytes_of(key) + bytes_of(value) +
                            (queries * size(value, -1) * query->dtype->size));
    return true;
}

/* ---- Recurrent layers ---- */

static void set_recurrence(tp_work *work, const tp_arg *input, uint64_t weights, uint64_t features,
                           uint64_t passes) {
    uint64_t tokens = volume(input, 0, 1);
    work->flops = passes * 2 * tokens * weights;
    work->bytes = passes * (numel(input) + weights + (tokens * features)) * input->dtype->size;
}

/* One layer in one direction. detail[0]: the number of passes over the weights. */
static bool mkldnn_rnn(const tp_formula *formula, const tp_inputs *inputs, tp_work *work) {
    const tp_arg *input = tensor(inputs, 0, 2);
    const tp_arg *input_weight = tensor(inputs, 1, 2);
    const tp_arg *hidden_weight = tensor(inputs, 2, 2);
    if (!input || !input_weight || !hidden_weight) {
        return false;
    }
    set_recurrence(work, input, numel(input_weight) + numel(hidden_weight), size(hidden_weight, 1),
                   formula->detail[0]);
    return true;
}

/* All layers at once. detail: the positions of the mode and, in backward, of the gradients' mask.
 */
static bool cudnn_rnn(const tp_formula *formula, const tp_inputs *inputs, tp_work *work) {
    enum {
        MODE = 0,
        HIDDEN = 1,
        PROJECTION = 2,
        LAYERS = 3,
        BIDIRECTIONAL = 7
    }; /* positions from the mode's */
    enum { MASK_LENGTH = 4 };
    static const uint64_t gates_by_mode[] = {1, 1, 4, 3};
    const tp_arg *input = tensor(inputs, 0, 2);
    size_t options = formula->detail[0];
    uint64_t mode = (uint64_t)integer(inputs, options + MODE);
    uint64_t hidden = (uint64_t)integer(inputs, options + HIDDEN);
    if (!input || !hidden || mode >= TP_COUNT_OF(gates_by_mode)) {
        return false;
    }
    uint64_t projection = (uint64_t)integer(inputs, options + PROJECTION);
    uint64_t layers = (uint64_t)integer(inputs, options + LAYERS);
    uint64_t directions = integer(inputs, options + BIDIRECTIONAL) ? 2 : 1;
    uint64_t state = projection ? projection : hidden;
    uint64_t all_inputs = size(input, -1) + ((layers - 1) * directions * state);
    uint64_t weights = (gates_by_mode[mode] * hidden * (all_inputs + (layers * state))) +
                       (layers * projection * hidden);
    int64_t wanted[MASK_LENGTH] = {0};
    inputs->read_ints(inputs->source, formula->detail[1], wanted, MASK_LENGTH);
    set_recurrence(work, input, directions * weights, directions * state,
                   wanted[MASK_LENGTH - 1] ? 2 : 1);
    return true;
}

/* ---- Operators that only move bytes ---- */

/* detail[0]: how many arguments from the first operand on are read. detail[1]: how many tensors
 * as large as the largest of them are written. */
static bool stream(const tp_formula *formula, const tp_inputs *inputs, tp_work *work) {
    uint64_t read = 0;
    uint64_t largest = 0;
    for (size_t i = formula->first; i < (size_t)formula->first + formula->detail[0]; i++) {
        const tp_arg *operand = tensor(inputs, i, 1);
        uint64_t bytes = operand ? bytes_of(operand) : 0;
        read += bytes;
        largest = bytes > largest ? bytes : largest;
    }
    work->flops = 0;
    work->bytes = read + (formula->detail[1] * largest);
    return read > 0;
}

#define PRODUCT(name, first) {"aten::" name, product, true, first, {0}}
#define GROUPED(name) {"aten::" name, grouped_product, true, 0, {0}}
#define ATTENTION(name, first, sequence, offsets)                                                  \
    {                                                                                              \
        "aten::" name, attention, true, first, { sequence, offsets }                               \
    }
#define STREAM(name, read, written)                                                                \
    {                                                                                              \
        "aten::" name, stream, false, 0, { read, written }                                         \
    }
#define POINTWISE(name, read) STREAM(name, read, 1), STREAM(name "_", read, 1)

/* Composite operators (linear, matmul, einsum, the encoder's fast path) need no row: they call
 * these. Where one of these calls another, the outer counts only what the inner ones left. */
static const tp_formula formulas[] = {
    PRODUCT("mm", 0),
    PRODUCT("bmm", 0),
    PRODUCT("mv", 0),
    PRODUCT("dot", 0),
    PRODUCT("vdot", 0),
    PRODUCT("_int_mm", 0),
    PRODUCT("_scaled_mm", 0),
    PRODUCT("_scaled_mm_v2", 0),
    PRODUCT("addmm", 1),
    PRODUCT("addmm_", 1),
    PRODUCT("_addmm_activation", 1),
    PRODUCT("addmv", 1),
    PRODUCT("addmv_", 1),
    PRODUCT("baddbmm", 1),
    PRODUCT("baddbmm_", 1),
    {"aten::addbmm", product, true, 1, {1}},
    {"aten::addbmm_", product, true, 1, {1}},
    {"aten::addr", outer_product, true, 1, {0}},
    {"aten::addr_", outer_product, true, 1, {0}},
    GROUPED("_grouped_mm"),
    GROUPED("_scaled_grouped_mm"),
    GROUPED("_scaled_grouped_mm_v2"),
    {"aten::mkldnn_linear", linear, true, 0, {1, 0}},
    {"aten::_weight_int8pack_mm", linear, true, 0, {1, 0}},
    {"aten::_weight_int4pack_mm", linear, true, 0, {3, 1}},
    {"aten::_weight_int4pack_mm_for_cpu", linear, true, 0, {3, 1}},
    {"mkldnn::_linear_pointwise", mkldnn_linear, true, 0, {1, 0}},
    {"mkl::_mkl_linear", linear, true, 0, {2, 0}},

    {"aten::convolution", convolution, true, 0, {3, 4, 5}},
    {"aten::_convolution", convolution, true, 0, {3, 4, 5}},
    {"aten::convolution_backward", convolution_backward, true, 0, {7, 10}},
    {"aten::cudnn_convolution_relu", fused_convolution, true, 0, {3, 4, 5}},
    {"aten::cudnn_convolution_add_relu", fused_convolution, true, 0, {5, 6, 7}},
    {"aten::mkldnn_convolution", fused_convolution, true, 0, {4, 3, 5}},
    {"mkldnn::_convolution_pointwise", mkldnn_convolution, true, 0, {4, 3, 5}},
    {"mkldnn::_convolution_pointwise_", mkldnn_convolution, true, 1, {4, 3, 5}},

    ATTENTION("_scaled_dot_product_flash_attention", 0, 2, ABSENT),
    ATTENTION("_scaled_dot_product_flash_attention_for_cpu", 0, 2, ABSENT),
    ATTENTION("_scaled_dot_product_efficient_attention", 0, 2, ABSENT),
    ATTENTION("_scaled_dot_product_cudnn_attention", 0, 2, ABSENT),
    ATTENTION("_scaled_dot_product_fused_attention_overrideable", 0, 2, ABSENT),
    ATTENTION("_scaled_dot_product_flash_attention_backward", 1, 2, ABSENT),
    ATTENTION("_scaled_dot_product_flash_attention_for_cpu_backward", 1, 2, ABSENT),
    ATTENTION("_scaled_dot_product_efficient_attention_backward", 1, 2, ABSENT),
    ATTENTION("_scaled_dot_product_cudnn_attention_backward", 1, 2, ABSENT),
    ATTENTION("_scaled_dot_product_fused_attention_overrideable_backward", 1, 2, ABSENT),
    ATTENTION("_flash_attention_forward", 0, 3, 3),
    ATTENTION("_flash_attention_backward", 1, 3, 6),
    ATTENTION("_efficient_attention_forward", 0, 3, 4),
    ATTENTION("_efficient_attention_backward", 1, 3, 6),

    {"aten::mkldnn_rnn_layer", mkldnn_rnn, true, 0, {1}},
    {"aten::mkldnn_rnn_layer_backward", mkldnn_rnn, true, 0, {2}},
    {"aten::_cudnn_rnn", cudnn_rnn, true, 0, {6, ABSENT}},
    {"aten::_cudnn_rnn_backward", cudnn_rnn, true, 0, {10, 21}},

    POINTWISE("add", 2),
    POINTWISE("sub", 2),
    POINTWISE("mul", 2),
    POINTWISE("div", 2),
    POINTWISE("pow", 2),
    POINTWISE("lerp", 3),
    POINTWISE("addcmul", 3),
    POINTWISE("addcdiv", 3),
    POINTWISE("masked_fill", 2),
    POINTWISE("neg", 1),
    POINTWISE("exp", 1),
    POINTWISE("log", 1),
    POINTWISE("sqrt", 1),
    POINTWISE("rsqrt", 1),
    POINTWISE("sin", 1),
    POINTWISE("cos", 1),
    POINTWISE("tanh", 1),
    POINTWISE("sigmoid", 1),
    POINTWISE("gelu", 1),
    POINTWISE("silu", 1),
    POINTWISE("leaky_relu", 1),
    POINTWISE("clamp", 1),
    POINTWISE("clamp_min", 1), /* relu */
    STREAM("where", 3, 1),
    STREAM("threshold_backward", 2, 1),
    STREAM("tanh_backward", 2, 1),
    STREAM("sigmoid_backward", 2, 1),
    STREAM("gelu_backward", 2, 1),
    STREAM("silu_backward", 2, 1),
    STREAM("native_dropout", 1, 1),
    STREAM("native_dropout_backward", 2, 1),
    STREAM("_softmax", 1, 1),
    STREAM("_log_softmax", 1, 1),
    STREAM("_softmax_backward_data", 2, 1),
    STREAM("_log_softmax_backward_data", 2, 1),
    STREAM("native_layer_norm", 1, 1),
    STREAM("native_group_norm", 1, 1),
    STREAM("native_batch_norm", 1, 1),
    STREAM("cudnn_batch_norm", 1, 1),
    STREAM("_fused_rms_norm", 1, 1),
    STREAM("native_layer_norm_backward", 2, 1),
    STREAM("native_group_norm_backward", 2, 1),
    STREAM("native_batch_norm_backward", 2, 1),
    STREAM("cudnn_batch_norm_backward", 2, 1),
    STREAM("_fused_rms_norm_backward", 2, 1),
    STREAM("copy_", 2, 0), /* the target is written, not read, which comes to the same */
    STREAM("fill_", 1, 0),
    STREAM("sum", 1, 0),
    STREAM("mean", 1, 0),
    STREAM("amax", 1, 0),
    STREAM("linalg_vector_norm", 1, 0),
};

const tp_formula *tp_formula_for(const char *name) {
    for (size_t i = 0; i < TP_COUNT_OF(formulas); i++) {
        if (formulas[i].name[0] == name[0] && strcmp(formulas[i].name, name) == 0) {
            return &formulas[i];
        }
    }
    return NULL;
}
