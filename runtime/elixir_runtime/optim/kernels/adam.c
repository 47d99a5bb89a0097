/* Adam and AdamW in one pass over memory: unscale, clip, update and round.
   See master_weights.py for the bf16 masters, and blockwise.py and codebook.py for 8-bit state. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define TASK 65536 /* The elements that a thread takes at a time. */
#define STRIDE 128 /* The elements between two rounds of prefetching, which asks for those that lie AHEAD further on. */
#define AHEAD 1024
#define CACHE_LINE 64
#define BLOCK 256 /* The elements that share a scale. */
#define LINES 14
#define MIN_SCALE 1e-37f
#define INLINE static inline __attribute__((always_inline))
/* Left to itself, a compiler may fuse other products in each loop, and a step in two parts would round differently. */
#ifdef FP_FAST_FMAF
#define MULTIPLY_ADD(a, b, c) fmaf(a, b, c)
#else
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif

/* What a call writes. WEIGHTS and then MOMENTS equal ALL, if the state is fp32 and `l2` is 0. */
enum { ALL, WEIGHTS, MOMENTS };

typedef struct {
    float factor, l2, decay, mix1, beta2, mix2, step_size, correction2, eps, grid;
} Hyper;

typedef struct {
    float values[256], slopes[LINES], offsets[LINES], top;
} Codebook;

/* `remainder` is null for fp32 weights, and `scales` are null for fp32 state. */
typedef struct {
    void *weights;
    int16_t *remainder;
    const void *grad;
    void *state[2];
    float *scales[2];
    const Codebook *codebooks;
    int64_t numel, grad_bytes;
} Operands;

INLINE float to_float(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
INLINE uint32_t to_bits(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }

INLINE float grad_at(const void *restrict g, const int grad_bytes, int64_t i) {
    return grad_bytes == 4 ? ((const float *)g)[i] : to_float((uint32_t)((const uint16_t *)g)[i] << 16);
}

INLINE float next_mean(float mean, float grad, const Hyper h) { return MULTIPLY_ADD(grad - mean, h.mix1, mean); }

INLINE float next_square(float square, float grad, const Hyper h) {
    return MULTIPLY_ADD(h.mix2 * grad, grad, square * h.beta2);
}

INLINE float adam(float weight, float grad, float *restrict mean, float *restrict square, const Hyper h, const int part) {
    grad = MULTIPLY_ADD(grad, h.factor, h.l2 * weight);
    float m = next_mean(*mean, grad, h), v = next_square(*square, grad, h);
    if (part == ALL) *mean = m, *square = v;
    return MULTIPLY_ADD(weight, h.decay, -h.step_size * m / MULTIPLY_ADD(sqrtf(v), h.correction2, h.eps));
}

INLINE void update_moments(const void *restrict g, const int grad_bytes, float *restrict m, float *restrict v,
                           int64_t n, const Hyper h) {
    for (int64_t i = 0; i < n; i++) {
        float grad = MULTIPLY_ADD(grad_at(g, grad_bytes, i), h.factor, h.l2);
        m[i] = next_mean(m[i], grad, h);
        v[i] = next_square(v[i], grad, h);
    }
}

INLINE void update_fp32(float *restrict w, const float *restrict g, float *restrict m, float *restrict v,
                        int64_t n, const Hyper h, const int part) {
    for (int64_t i = 0; i < n; i++) w[i] = adam(w[i], g[i], m + i, v + i, h, part);
}

INLINE void update_bf16(uint16_t *restrict w, int16_t *restrict remainder, const void *restrict g, const int grad_bytes,
                        float *restrict m, float *restrict v, int64_t n, const Hyper h, const int part) {
    for (int64_t i = 0; i < n; i++) {
        uint32_t high = (uint32_t)w[i] << 16;
        uint32_t keep = (high << 1) ? ~0u : 0u;
        uint32_t master = high + ((uint32_t)(int32_t)remainder[i] & keep);
        uint32_t bits = to_bits(adam(to_float(master), grad_at(g, grad_bytes, i), m + i, v + i, h, part));
        bits = (int32_t)(bits & 0x7fffffffu) > 0x7f800000 ? 0x7fc00000u : bits; /* Rounding must keep a NaN. */
        high = (bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u;
        int32_t rest = (int32_t)(bits - high);
        w[i] = (uint16_t)(high >> 16);
        remainder[i] = (int16_t)(rest > 32767 ? 32767 : rest);
    }
}

/* Updates `n` elements from `at` on, whose moments are `m` and `v`. */
INLINE void update(const Operands *o, int64_t at, int64_t n, float *m, float *v, const Hyper h, const int part) {
    uint16_t *halves = (uint16_t *)o->weights + at;
    const void *g = (const char *)o->grad + at * o->grad_bytes;
    if (part == MOMENTS && o->grad_bytes == 4) update_moments(g, 4, m, v, n, h);
    else if (part == MOMENTS) update_moments(g, 2, m, v, n, h);
    else if (!o->remainder) update_fp32((float *)o->weights + at, g, m, v, n, h, part);
    else if (o->grad_bytes == 4) update_bf16(halves, o->remainder + at, g, 4, m, v, n, h, part);
    else update_bf16(halves, o->remainder + at, g, 2, m, v, n, h, part);
}

INLINE void prefetch(const void *array, int64_t at, int64_t element_bytes) {
    for (int64_t byte = 0; byte < STRIDE * element_bytes; byte += CACHE_LINE)
        __builtin_prefetch((const char *)array + at * element_bytes + byte);
}

/* For fp32 moments. Memory limits this, and an Intel CPU's own prefetcher stops at the end of each 4 KiB page. */
INLINE void update_ahead(const Operands *o, int64_t start, int64_t n, const Hyper h, const int part) {
    float *m = o->state[0], *v = o->state[1];
    int64_t at = start, stop = start + n;
    for (; at + AHEAD + STRIDE <= stop; at += STRIDE) {
        prefetch(m, at + AHEAD, 4);
        prefetch(v, at + AHEAD, 4);
        prefetch(o->grad, at + AHEAD, o->grad_bytes);
        if (part != MOMENTS) prefetch(o->weights, at + AHEAD, o->remainder ? 2 : 4);
        if (part != MOMENTS && o->remainder) prefetch(o->remainder, at + AHEAD, 2);
        update(o, at, STRIDE, m + at, v + at, h, part);
    }
    update(o, at, stop - at, m + at, v + at, h, part);
}

INLINE void decode(float *restrict out, const uint8_t *restrict codes, float scale, const float *restrict values) {
    int32_t places[BLOCK]; /* Compilers gather only by 32-bit indices. */
    for (int i = 0; i < BLOCK; i++) places[i] = codes[i];
    for (int i = 0; i < BLOCK; i++) out[i] = values[places[i]] * scale;
}

/* Returns the scale. Floats that are not negative compare as their bits do, which vectorises without fast math. */
INLINE float encode(uint8_t *restrict codes, float *restrict x, const Codebook *restrict book, const int zero,
                    float grid) {
    int32_t largest = 0, places[BLOCK];
    for (int i = 0; i < BLOCK; i++) {
        int32_t magnitude = (int32_t)(to_bits(x[i]) & 0x7fffffffu);
        largest = magnitude > largest ? magnitude : largest;
    }
    float scale = to_float(largest), inverse = 1.0f / (scale < MIN_SCALE ? MIN_SCALE : scale);
    if (grid)
        for (int i = 0; i < BLOCK; i++) x[i] = floorf((x[i] * inverse + 1) * 0.5f * grid + 0.5f) * 2 / grid - 1;
    for (int i = 0; i < BLOCK; i++) {
        float quotient = grid ? x[i] : x[i] * inverse, magnitude = fabsf(quotient);
        int32_t least = (int32_t)to_bits(254 - zero);
#pragma GCC unroll 14
        for (int line = 0; line < LINES; line++) {
            int32_t bits = (int32_t)to_bits(book->slopes[line] * magnitude + book->offsets[line]);
            least = bits < least ? bits : least;
        }
        int32_t place = (int32_t)to_float(least);
        places[i] = quotient > book->top ? 255 : zero && quotient < 0 ? zero - place : zero + place;
    }
    for (int i = 0; i < BLOCK; i++) codes[i] = (uint8_t)places[i];
    return scale;
}

static void update_8bit(const Operands *o, int64_t start, int64_t n, const Hyper h) {
    const Codebook first = o->codebooks[0], second = o->codebooks[1];
    for (int64_t at = start; at < start + n; at += BLOCK) {
        float m[BLOCK], v[BLOCK];
        uint8_t *m_codes = (uint8_t *)o->state[0] + at, *v_codes = (uint8_t *)o->state[1] + at;
        decode(m, m_codes, o->scales[0][at / BLOCK], first.values);
        decode(v, v_codes, o->scales[1][at / BLOCK], second.values);
        update(o, at, BLOCK, m, v, h, ALL);
        o->scales[0][at / BLOCK] = encode(m_codes, m, &first, 127, h.grid);
        o->scales[1][at / BLOCK] = encode(v_codes, v, &second, 0, h.grid);
    }
}

/* Tasks are handed out as threads come free, since the training thread needs a core too. */
void adam_step(const Operands *o, const Hyper *h, int threads, int part) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (o->numel > TASK)
    for (int64_t at = 0; at < o->numel; at += TASK) {
        int64_t n = o->numel - at < TASK ? o->numel - at : TASK;
        if (o->scales[0]) update_8bit(o, at, n, *h);
        else if (part == ALL) update_ahead(o, at, n, *h, ALL);
        else if (part == WEIGHTS) update_ahead(o, at, n, *h, WEIGHTS);
        else update_ahead(o, at, n, *h, MOMENTS);
    }
}
