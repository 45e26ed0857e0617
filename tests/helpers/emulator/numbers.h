/* PTX's types and the arithmetic that C lacks. get_T reads a register as T; put_T makes its bits. */
#include <fenv.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8, pred;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef unsigned __int128 u128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef float f32;
typedef double f64, f16, bf16;

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define GARBAGE 0x7fff7fff7fff7fffull /* NaN in every float type, and a wild index */
#define CAST(from, to, x) (((union { from in; to out; }){.in = (x)}).out)

/* Floats saturate on the way to integers. NaN gives 0, or the top bit if either type is 64-bit. */
#define INTEGER(T, least, most)                                             \
    INLINE T get_##T(u64 x) { return x; }                                   \
    INLINE u64 put_##T(T x) { return x; }                                   \
    INLINE T clamp_##T(s128 x) { return x < least ? least : MIN(x, most); } \
    OUTLINE T whole_##T(f64 x, int source_bits) {                           \
        if (x != x) return source_bits == 64 || sizeof(T) == 8 ? 1ull << (8 * sizeof(T) - 1) : 0; \
        return x <= (f64)least ? least : x >= (f64)most ? most : (T)x;      \
    }
INTEGER(u8, 0, UINT8_MAX)
INTEGER(u16, 0, UINT16_MAX)
INTEGER(u32, 0, UINT32_MAX)
INTEGER(u64, 0, UINT64_MAX)
INTEGER(s8, INT8_MIN, INT8_MAX)
INTEGER(s16, INT16_MIN, INT16_MAX)
INTEGER(s32, INT32_MIN, INT32_MAX)
INTEGER(s64, INT64_MIN, INT64_MAX)

INLINE pred get_pred(u64 x) { return x & 1; }
INLINE u64 put_pred(pred x) { return x & 1; }
INLINE f32 get_f32(u64 x) { return CAST(u32, f32, x); }
INLINE u64 put_f32(f32 x) { return x == x ? CAST(f32, u32, x) : 0x7fffffff; }
INLINE f64 get_f64(u64 x) { return CAST(u64, f64, x); }
INLINE u64 put_f64(f64 x) { return CAST(f64, u64, x); }

static f32 halves[1 << 16];

__attribute__((constructor)) static void tabulate_halves(void) {
    for (int bits = 0; bits < 1 << 16; bits++) {
        int exponent = bits >> 10 & 31, fraction = bits & 1023;
        f32 size = exponent == 31 ? (fraction ? NAN : INFINITY)
                   : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                  : ldexpf(fraction, -24);
        halves[bits] = bits >> 15 ? -size : size;
    }
}

/* Rounds, in the current mode, to a 16-bit float with this many fraction bits. */
OUTLINE u64 narrow(f64 x, int fraction) {
    if (x != x) return 0x7fff;
    int bias = (1 << (14 - fraction)) - 1;
    u64 sign = put_f64(x) >> 63, infinity = 0x7fff >> fraction << fraction;
    if (isinf(x)) return sign << 15 | infinity;
    int exponent = MAX((int)(put_f64(x) >> 52 & 2047) - 1023, 1 - bias);
    u64 steps = fabs(nearbyint(x * get_f64((u64)(1023 + fraction - exponent) << 52)));
    u64 size = ((u64)(exponent + bias - 1) << fraction) + steps;
    if (size >= infinity) {
        int mode = fegetround();
        size = infinity - (mode == FE_TOWARDZERO || mode == (sign ? FE_UPWARD : FE_DOWNWARD));
    }
    return sign << 15 | size;
}

INLINE f16 get_f16(u64 x) { return halves[(u16)x]; }
INLINE u64 put_f16(f16 x) { return narrow(x, 10); }
INLINE bf16 get_bf16(u64 x) { return get_f32(x << 16); }
INLINE u64 put_bf16(bf16 x) { return narrow(x, 7); }

/* An inexact double with its last bit set rounds to a half as the exact value would. */
OUTLINE f64 sum_to_odd(f64 a, f64 b) {
    f64 sum = a + b, part = sum - a, lost = (a - (sum - part)) + (b - part);
    if (!isfinite(sum) || lost == 0 || put_f64(sum) & 1) return sum;
    return nextafter(sum, copysign(INFINITY, lost));
}

OUTLINE f64 integer_to_odd(s128 x) {
    u64 size = x < 0 ? -x : x;
    if (size >> 53 && size & 2047) size = (size & ~2047ull) | 2048;
    return x < 0 ? -(f64)size : (f64)size;
}

INLINE f32 flush(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

/* A number beats NaN, and -0 is less than +0. */
OUTLINE f64 minimum(f64 a, f64 b) { return b != b || a < b || (a == b && signbit(a)) ? a : b; }
OUTLINE f64 maximum(f64 a, f64 b) { return b != b || a > b || (a == b && signbit(b)) ? a : b; }

OUTLINE u64 extract(u64 a, u8 start, u8 length, int bits, int is_signed) {
    if (!length) return 0;
    int kept = start < bits ? MIN(length, bits - start) : 0;
    u64 mask = ((u128)1 << kept) - 1;
    u64 fill = is_signed && a >> MIN(start + length - 1, bits - 1) & 1 ? ~mask : 0;
    return (kept ? a >> start & mask : 0) | fill;
}

OUTLINE u64 insert(u64 field, u64 into, u8 start, u8 length) {
    if (start > 63) return into;
    u64 mask = (((u128)1 << MIN(length, 64)) - 1) << start;
    return (into & ~mask) | (field << start & mask);
}

OUTLINE u32 permute(u64 bytes, u32 selectors) {
    u32 out = 0;
    for (int k = 0; k < 4; k++, selectors >>= 4) {
        s8 byte = bytes >> 8 * (selectors & 7);
        out |= (u32)(u8)(selectors & 8 ? byte >> 7 : byte) << 8 * k;
    }
    return out;
}

OUTLINE u64 reverse(u64 x) {
    u64 out = 0;
    for (int k = 0; k < 64; k++) out = out << 1 | (x >> k & 1);
    return out;
}

/* The dot product of a's fields, of a_bits each, with b's low bytes. */
OUTLINE u32 dot(u32 a, int a_bits, int a_signed, u32 b, int b_signed) {
    u32 sum = 0;
    for (int k = 0; k < 32 / a_bits; k++)
        sum += extract(a, k * a_bits, a_bits, 32, a_signed) * extract(b, 8 * k, 8, 32, b_signed);
    return sum;
}
