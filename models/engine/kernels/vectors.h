// GCC's vector types, with which one source serves AVX-512, AVX2 and NEON. All arithmetic is in float32.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

using Index = int64_t;
using BFloat16 = uint16_t;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

inline Floats splat(float value) { return value - Floats{}; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

inline Floats load(const float* source) {
    Floats values;
    std::memcpy(&values, source, sizeof values);
    return values;
}

inline Floats load(const BFloat16* source) {
    Halves halves;
    std::memcpy(&halves, source, sizeof halves);
    return (Floats)(__builtin_convertvector(halves, Bits) << 16);
}

inline void store(float* target, Floats values) { std::memcpy(target, &values, sizeof values); }

inline void store(BFloat16* target, Floats values) {
    Bits bits = (Bits)values;
    Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    Halves halves = __builtin_convertvector(values == values ? nearest_even : 0x7fc0 + Bits{}, Halves);
    std::memcpy(target, &halves, sizeof halves);
}
