// The w8a8 matmul. See rotation.py and portable.py for what it computes.
//
// A vector's lanes are rows of the input, so the rotation needs no shuffles and the weights no layout of their own.
#include "../vectors.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
// VNNI multiplies unsigned bytes by signed ones, so the inputs are offset and the sums corrected.
using Term = int8_t;
constexpr int32_t OFFSET = 128;

inline Ints add_products(Ints sums, Ints inputs, Ints weights) {
#ifdef __AVX512VNNI__
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)inputs, (__m512i)weights);
#else
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)inputs, (__m256i)weights);
#endif
}
#else
// Without VNNI the instruction for bytes saturates at 16 bits, so the terms are widened first.
using Term = int16_t;
constexpr int32_t OFFSET = 0;

inline Ints add_products(Ints sums, Ints inputs, Ints weights) {
#if defined(__AVX512BW__)
    return sums + (Ints)_mm512_madd_epi16((__m512i)inputs, (__m512i)weights);
#elif defined(__AVX2__) && !defined(__AVX512F__)
    return sums + (Ints)_mm256_madd_epi16((__m256i)inputs, (__m256i)weights);
#else
    auto low = [](Ints pairs) { return (Ints)((Bits)pairs << 16) >> 16; };
    return sums + low(inputs) * low(weights) + (inputs >> 16) * (weights >> 16);
#endif
}
#endif

// A lane holds a group of TERMS. A panel of rows meets a strip of outputs, and all their sums stay in registers.
constexpr Index TERMS = sizeof(int32_t) / sizeof(Term), TERM_BITS = 8 * sizeof(Term);
constexpr Index PANEL_VECTORS = 2, PANEL = PANEL_VECTORS * LANES, STRIP = LANES == 16 ? 12 : 6;
// A task's inputs stay in the second-level cache.
constexpr Index TASK_BYTES = 1 << 18, TASK_OUTPUTS = 96;

constexpr Index ceil_div(Index size, Index step) { return (size + step - 1) / step; }

inline float widen(float value) { return value; }

inline float widen(BFloat16 value) {
    uint32_t bits = uint32_t(value) << 16;
    float wide;
    std::memcpy(&wide, &bits, sizeof wide);
    return wide;
}

inline void rotate(float* columns, Index block) {
    for (Index stride = 1; stride < block; stride *= 2)
        for (Index first = 0; first < block; first += 2 * stride)
            for (Index i = first; i < first + stride; i++) {
                Floats a = load(columns + i * LANES), b = load(columns + (i + stride) * LANES);
                store(columns + i * LANES, a + b);
                store(columns + (i + stride) * LANES, a - b);
            }
}

// Not inlined, as the sums take nearly every register.
__attribute__((noinline)) void multiply(const int32_t* panel, const Term* strip, Index groups, Ints* out) {
    Ints sums[STRIP][PANEL_VECTORS] = {};
    for (Index group = 0; group < groups; group++) {
        Ints inputs[PANEL_VECTORS];
        for (Index v = 0; v < PANEL_VECTORS; v++) inputs[v] = (Ints)load((const float*)panel + group * PANEL + v * LANES);
#pragma GCC unroll 12
        for (Index output = 0; output < STRIP; output++) {
            Ints weights = ((const int32_t*)strip)[output * groups + group] + Ints{};
            for (Index v = 0; v < PANEL_VECTORS; v++) sums[output][v] = add_products(sums[output][v], inputs[v], weights);
        }
    }
#pragma GCC unroll 12
    for (Index output = 0; output < STRIP; output++)
        for (Index v = 0; v < PANEL_VECTORS; v++) out[output * PANEL_VECTORS + v] = sums[output][v];
}

template <typename T>
struct Matmul {
    const T* inputs;
    int32_t* panels;
    float* row_scales;
    const int8_t* weight;
    const float *weight_scales, *bias;
    T* out;
    Index rows, width, padded, block, outputs;

    // Rotates and narrows LANES rows into their half of a panel.
    void narrow(Index first_row, float* columns) const {
        const T* sources[LANES];
        for (Index lane = 0; lane < LANES; lane++) sources[lane] = inputs + std::min(first_row + lane, rows - 1) * width;
        Floats largest = splat(1e-12f), nan_if_not_finite = {};
        for (Index first = 0; first < padded; first += block) {
            Index end = std::min(first + block, width);
            for (Index i = first; i < end; i++)
                for (Index lane = 0; lane < LANES; lane++) columns[i * LANES + lane] = widen(sources[lane][i]);
            std::fill(columns + end * LANES, columns + (first + block) * LANES, 0.f);
            rotate(columns + first * LANES, block);
            for (Index i = first; i < first + block; i++) {
                Floats values = load(columns + i * LANES);
                largest = larger(largest, larger(values, -values));
            }
            nan_if_not_finite += load(columns + first * LANES) * 0.f;  // it is the sum of the whole block
        }
        Floats scales = largest / 127.f + nan_if_not_finite;
        store(row_scales + first_row, scales);
        pack(columns, 1.f / scales, panels + first_row / PANEL * PANEL * (padded / TERMS) + first_row % PANEL);
    }

    void pack(const float* columns, Floats factors, int32_t* target) const {
        constexpr float ROUNDER = 12582912.f;  // leaves the nearest integer in the low bits
        for (Index group = 0; group < padded / TERMS; group++) {
            Bits packed = {};
            for (Index term = 0; term < TERMS; term++) {
                Bits steps = (Bits)(load(columns + (group * TERMS + term) * LANES) * factors + ROUNDER) + OFFSET;
                packed |= (steps & ((1u << TERM_BITS) - 1)) << (term * TERM_BITS);
            }
            store((float*)target + group * PANEL, (Floats)packed);
        }
    }

    void run_strip(Index first_row, Index end_row, Index first_output, Term* strip) const {
        Index count = std::min(STRIP, outputs - first_output), groups = padded / TERMS;
        std::copy_n(weight + first_output * padded, count * padded, strip);
        int32_t excess[STRIP] = {};
        for (Index output = 0; OFFSET && output < count; output++)
            for (Index i = 0; i < padded; i++) excess[output] += OFFSET * strip[output * padded + i];
        for (Index row = first_row; row < end_row; row += PANEL) {
            Ints sums[STRIP * PANEL_VECTORS];
            T tile[STRIP][PANEL];
            multiply(panels + row * groups, strip, groups, sums);
            for (Index output = 0; output < count; output++)
                for (Index v = 0; v < PANEL_VECTORS; v++) {
                    Floats exact = __builtin_convertvector(sums[output * PANEL_VECTORS + v] - excess[output], Floats);
                    Floats scaled = exact * load(row_scales + row + v * LANES) * weight_scales[first_output + output];
                    store(tile[output] + v * LANES, scaled + (bias ? bias[first_output + output] : 0.f));
                }
            for (Index i = 0; i < std::min(PANEL, rows - row); i++)
                for (Index output = 0; output < STRIP; output++)
                    if (output < count) out[(row + i) * outputs + first_output + output] = tile[output][i];
        }
    }

    void run(Index threads) const {
        Index panel_count = ceil_div(rows, PANEL), across = ceil_div(outputs, TASK_OUTPUTS);
        Index most_panels = std::max<Index>(TASK_BYTES / (PANEL * padded * sizeof(Term)), 4);
        Index down = ceil_div(panel_count, most_panels), task_rows = ceil_div(panel_count, down) * PANEL;
#pragma omp parallel num_threads(threads)
        {
            std::vector<float> columns(padded * LANES);
            std::vector<Term> strip(padded * STRIP);
#pragma omp for
            for (Index row = 0; row < panel_count * PANEL; row += LANES) narrow(row, columns.data());
#pragma omp for schedule(dynamic)
            for (Index task = 0; task < down * across; task++) {
                Index row = task / across * task_rows, first = task % across * TASK_OUTPUTS;
                for (Index output = first; output < std::min(first + TASK_OUTPUTS, outputs); output += STRIP)
                    run_strip(row, std::min(row + task_rows, rows), output, strip.data());
            }
        }
    }
};

}  // namespace

// `panels` and `row_scales` are scratch space for whole panels of rows. `weight` is [outputs][padded].
#define EXPORT(NAME, T)                                                                                          \
    void NAME(const T* inputs, int32_t* panels, float* row_scales, const int8_t* weight,                         \
              const float* weight_scales, const float* bias, T* out, Index rows, Index width, Index padded,      \
              Index block, Index outputs, Index threads) {                                                       \
        Matmul<T>{inputs, panels, row_scales, weight, weight_scales, bias, out, rows, width, padded, block, outputs} \
            .run(threads);                                                                                       \
    }

extern "C" {
int panel_rows() { return PANEL; }
int terms_per_lane() { return TERMS; }
EXPORT(matmul_float32, float)
EXPORT(matmul_bfloat16, BFloat16)
}
