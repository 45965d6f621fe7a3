// The CPU's steps between matmuls. See portable.py for what each one computes.
#include "vectors.h"

namespace {

inline float sum(Floats values) {
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += values[lane];
    return total;
}

// 2^n times a Taylor series in the remainder. Exactly 0 far below zero; NaN stays NaN.
inline Floats exponential(Floats x) {
    constexpr float LOWEST = -80.f, HIGHEST = 88.f, ROUNDER = 12582912.f;
    constexpr float LOG2_E = 1.44269504f, LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;
    Floats bounded = x < LOWEST ? splat(LOWEST) : (x > HIGHEST ? splat(HIGHEST) : x);
    Floats shifted = bounded * LOG2_E + ROUNDER;  // leaves n in the low bits
    Floats n = shifted - ROUNDER;
    Floats r = bounded - n * LN2_HIGH - n * LN2_LOW;
    Floats series = splat(1.f / 720);
    for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + coefficient;
    return x < LOWEST ? Floats{} : series * (Floats)(((Bits)shifted + 127) << 23);
}

template <class T>
float inverse_rms(const T* values, Index width, float eps) {
    Floats squares{};
    for (Index i = 0; i < width; i += LANES) squares += load(values + i) * load(values + i);
    return 1.f / std::sqrt(sum(squares) / width + eps);
}

template <class T>
void add_and_norm(float* residual, const T* update, const float* weight, T* out, Index rows, Index width,
                  float eps, int threads) {
#pragma omp parallel for num_threads(threads)
    for (Index row = 0; row < rows; row++) {
        float* values = residual + row * width;
        if (update)
            for (Index i = 0; i < width; i += LANES)
                store(values + i, load(values + i) + load(update + row * width + i));
        float scale = inverse_rms(values, width, eps);
        for (Index i = 0; i < width; i += LANES)
            store(out + row * width + i, load(values + i) * scale * load(weight + i));
    }
}

template <class T>
void rotate(T* heads, const float* cos, const float* sin, const float* query_norm, const float* key_norm,
            Index rows, Index query_heads, Index key_heads, Index width, float eps, int threads) {
    Index half = width / 2;
#pragma omp parallel for num_threads(threads)
    for (Index row = 0; row < rows; row++)
        for (Index head = 0; head < query_heads + key_heads; head++) {
            T* values = heads + (row * (query_heads + 2 * key_heads) + head) * width;
            const float* norm = head < query_heads ? query_norm : key_norm;
            float scale = norm ? inverse_rms(values, width, eps) : 1.f;
            for (Index i = 0; i < half; i += LANES) {
                Floats first = load(values + i), second = load(values + half + i);
                if (norm) {
                    first *= scale * load(norm + i);
                    second *= scale * load(norm + half + i);
                }
                Floats c = load(cos + row * width + i), s = load(sin + row * width + i);
                store(values + i, first * c - second * s);
                store(values + half + i, second * c + first * s);
            }
        }
}

template <class T>
void gate(const T* gate_up, T* out, Index rows, Index width, int threads) {
#pragma omp parallel for num_threads(threads)
    for (Index row = 0; row < rows; row++)
        for (Index i = 0; i < width; i += LANES) {
            Floats g = load(gate_up + 2 * row * width + i), up = load(gate_up + (2 * row + 1) * width + i);
            store(out + row * width + i, g / (1.f + exponential(-g)) * up);
        }
}

// Attention. A column is one query in one of the heads that share a key head. Each column has a vector lane,
// so softmax never sums across lanes, and a block of keys is fetched once for a whole tile of columns.
constexpr int STRIP_VECTORS = 3, STRIP = STRIP_VECTORS * LANES, STEP = 4;  // 12 sums stay in registers
constexpr int TILE = 192, TILE_STRIPS = TILE / STRIP, KEY_BLOCK = 64;
constexpr float HIDDEN = -1e30f;

struct Strip { Floats lanes[STRIP_VECTORS]; };
struct Tile { int32_t row, queries, position, mapping, cached, column; };

inline float& cell(Strip& strip, int column) { return reinterpret_cast<float*>(&strip)[column]; }

// out[i] = (out[i] * carry) + sum over t of scalars[i * across + t * along] * strips[t], for STEP values of i.
inline void multiply(Strip* out, const Strip* carry, const float* scalars, Index across, Index along,
                     const Strip* strips, Index terms) {
    Floats sums[STEP][STRIP_VECTORS];
    for (int i = 0; i < STEP; i++)
        for (int v = 0; v < STRIP_VECTORS; v++) sums[i][v] = carry ? out[i].lanes[v] * carry->lanes[v] : Floats{};
#pragma GCC unroll 2
    for (Index t = 0; t < terms; t++)
        for (int i = 0; i < STEP; i++) {
            Floats scalar = splat(scalars[i * across + t * along]);
            for (int v = 0; v < STRIP_VECTORS; v++) sums[i][v] += scalar * strips[t].lanes[v];
        }
    for (int i = 0; i < STEP; i++)
        for (int v = 0; v < STRIP_VECTORS; v++) out[i].lanes[v] = sums[i][v];
}

template <class T>
struct Attention {
    const T *queries, *keys_values, *cache;
    const int32_t* mappings;
    const float* sinks;
    T* out;
    float* log_sums;
    Index query_stride, key_stride, query_heads, key_heads, width, window;
    float scale, softcap;
};

// One thread's running softmax over one tile and key head at a time.
template <class T>
class TileWorker {
  public:
    explicit TileWorker(const Attention<T>& attention)
        : a(attention), group(a.query_heads / a.key_heads), queries(TILE_STRIPS * a.width),
          sums(TILE_STRIPS * a.width), keys(KEY_BLOCK * a.width), values(KEY_BLOCK * a.width), buffer(a.width) {}

    void run(const Tile& next_tile, Index next_head) {
        tile = next_tile;
        head = next_head;
        columns = std::min<Index>(TILE, tile.queries * group - tile.column);
        load_queries();
        Index start = a.window ? std::max<Index>(position(0) - a.window + 1, 0) : 0, end = position(TILE) + 1;
        // Blocks end at fixed positions and hidden keys add nothing, so a query's sums are the same in any tile.
        for (Index first = start, count; first < end; first += count) {
            count = std::min<Index>(KEY_BLOCK - first % KEY_BLOCK, end - first);
            load_keys(first, count);
            for (int strip = 0; strip * STRIP < columns; strip++) {
                Index visible = std::min(count, position((strip + 1) * STRIP - 1) + 1 - first);
                if (visible > 0) absorb(strip, first, visible);
            }
        }
        store_results();
    }

  private:
    const Attention<T>& a;
    const Index group;
    std::vector<Strip> queries, sums;  // [strip][element of the head]
    std::vector<float> keys, values, buffer;
    Strip positions[TILE_STRIPS], largest[TILE_STRIPS], total[TILE_STRIPS], weights[KEY_BLOCK];
    Tile tile;
    Index head, columns;

    // Lanes past the last column repeat it.
    Index query(Index column) const { return (tile.column + std::min(column, columns - 1)) / group; }
    Index position(Index column) const { return tile.position + query(column); }
    Index query_head(Index column) const {
        return head * group + (tile.column + std::min(column, columns - 1)) % group;
    }

    void load_queries() {
        Index strips = (columns + STRIP - 1) / STRIP;
        std::fill_n(sums.begin(), strips * a.width, Strip{});
        for (Index column = 0; column < strips * STRIP; column++) {
            const T* source = a.queries + (tile.row + query(column)) * a.query_stride + query_head(column) * a.width;
            for (Index i = 0; i < a.width; i += LANES) store(&buffer[i], load(source + i) * a.scale);
            Index strip = column / STRIP, lane = column % STRIP;
            for (Index i = 0; i < a.width; i++) cell(queries[strip * a.width + i], lane) = buffer[i];
            cell(positions[strip], lane) = position(column);
            // The peak starts above HIDDEN, so that hidden keys always weigh 0. A sink is a first key with no value.
            cell(largest[strip], lane) = std::max(a.sinks ? a.sinks[query_head(column)] : HIDDEN, HIDDEN / 2);
            cell(total[strip], lane) = a.sinks ? 1 : 0;
        }
    }

    void load_keys(Index first, Index count) {
        Index values_offset = a.key_heads * a.width;
        for (Index key = 0; key < count; key++) {
            Index place = a.mappings[tile.mapping + first + key];
            const T* source = first + key < tile.cached ? a.cache + place * 2 * values_offset
                                                        : a.keys_values + place * a.key_stride;
            source += head * a.width;
            for (Index i = 0; i < a.width; i += LANES) {
                store(&keys[key * a.width + i], load(source + i));
                store(&values[key * a.width + i], load(source + values_offset + i));
            }
        }
    }

    void absorb(int strip, Index first, Index count) {
        for (Index key = 0; key < count; key += STEP)
            multiply(weights + key, nullptr, &keys[key * a.width], a.width, 1, &queries[strip * a.width], a.width);
        if (a.softcap) cap(count);
        if (a.window || first + count - 1 > position(strip * STRIP)) hide(strip, first, count);
        Strip carry = exponentiate(strip, count);
        for (Index i = 0; i < a.width; i += STEP)
            multiply(&sums[strip * a.width + i], &carry, &values[i], 1, a.width, weights, count);
    }

    void cap(Index count) {
        for (Index key = 0; key < count; key++)
            for (Floats& logit : weights[key].lanes)
                logit = a.softcap * (1.f - 2.f / (exponential(logit * (2.f / a.softcap)) + 1.f));
    }

    void hide(int strip, Index first, Index count) {
        float window = a.window ? a.window : INFINITY;
        for (Index key = 0; key < count; key++)
            for (int v = 0; v < STRIP_VECTORS; v++) {
                Floats distance = positions[strip].lanes[v] - float(first + key);
                Floats& logit = weights[key].lanes[v];
                logit = ((distance >= 0.f) & (distance < window)) ? logit : splat(HIDDEN);
            }
    }

    // Turns logits into weights, and gives the factor that brings earlier sums onto their scale.
    Strip exponentiate(int strip, Index count) {
        Strip peak = largest[strip], carry, added{};
        for (Index key = 0; key < count; key++)
            for (int v = 0; v < STRIP_VECTORS; v++) peak.lanes[v] = larger(peak.lanes[v], weights[key].lanes[v]);
        for (Index key = 0; key < count; key++)
            for (int v = 0; v < STRIP_VECTORS; v++)
                added.lanes[v] += weights[key].lanes[v] = exponential(weights[key].lanes[v] - peak.lanes[v]);
        for (int v = 0; v < STRIP_VECTORS; v++) {
            carry.lanes[v] = exponential(largest[strip].lanes[v] - peak.lanes[v]);
            total[strip].lanes[v] = total[strip].lanes[v] * carry.lanes[v] + added.lanes[v];
        }
        largest[strip] = peak;
        return carry;
    }

    void store_results() {
        for (Index column = 0; column < columns; column++) {
            Index strip = column / STRIP, lane = column % STRIP;
            for (Index i = 0; i < a.width; i++) buffer[i] = cell(sums[strip * a.width + i], lane);
            Index place = (tile.row + query(column)) * a.query_heads + query_head(column);
            if (a.log_sums) a.log_sums[place] = cell(largest[strip], lane) + std::log(cell(total[strip], lane));
            T* target = a.out + place * a.width;
            float share = 1.f / cell(total[strip], lane);
            for (Index i = 0; i < a.width; i += LANES) store(target + i, load(&buffer[i]) * share);
        }
    }
};

template <class T>
void attend(const Attention<T>& attention, const Tile* tiles, Index tile_count, int threads) {
#pragma omp parallel num_threads(threads)
    {
        TileWorker<T> worker(attention);
#pragma omp for schedule(dynamic)
        for (Index task = 0; task < tile_count * attention.key_heads; task++)
            worker.run(tiles[task / attention.key_heads], task % attention.key_heads);
    }
}

}  // namespace

// Arguments are pointers, int64 or double, which is all that the caller has to know.
#define EXPORT(T, suffix)                                                                                     \
    void add_and_norm_##suffix(float* residual, const T* update, const float* weight, T* out, Index rows,     \
                               Index width, double eps, Index threads) {                                      \
        add_and_norm(residual, update, weight, out, rows, width, eps, threads);                               \
    }                                                                                                         \
    void rotate_##suffix(T* heads, const float* cos, const float* sin, const float* query_norm,               \
                         const float* key_norm, Index rows, Index query_heads, Index key_heads, Index width,  \
                         double eps, Index threads) {                                                         \
        rotate(heads, cos, sin, query_norm, key_norm, rows, query_heads, key_heads, width, eps, threads);     \
    }                                                                                                         \
    void gate_##suffix(const T* gate_up, T* out, Index rows, Index width, Index threads) {                    \
        gate(gate_up, out, rows, width, threads);                                                             \
    }                                                                                                         \
    void attend_##suffix(const T* queries, const T* keys_values, const T* cache, const int32_t* mappings,     \
                         const float* sinks, T* out, float* log_sums, const Tile* tiles, Index tile_count,    \
                         Index query_stride, Index key_stride, Index query_heads, Index key_heads,            \
                         Index width, Index window, double scale, double softcap, Index threads) {            \
        attend<T>({queries, keys_values, cache, mappings, sinks, out, log_sums, query_stride, key_stride,     \
                   query_heads, key_heads, width, window, float(scale), float(softcap)},                      \
                  tiles, tile_count, threads);                                                                \
    }

extern "C" {
int lanes() { return LANES; }
int tile_columns() { return TILE; }
EXPORT(float, float32)
EXPORT(BFloat16, bfloat16)
}
