/* fakelowp's C library: conversions and devices' dot products, bit for bit.
 *
 *   cc bench.c $(fakelowp config --cflags --libs)
 *
 * Codes. A value is passed as its code: sign, exponent and mantissa, in the low bits of a uint32_t.
 * A code with a higher bit set is refused; tf32's has 19 bits. Any NaN may come in. Every NaN that
 * comes out has one code: the positive quiet NaN (0x7E00 in fp16), 0x7F in e4m3, 0x80 in the fnuz
 * formats, and 0xFF in ue8m0. Use fl_same to compare with a device whose NaN differs.
 *
 * Errors. A function that returns an fl_status leaves its outputs as they were unless that is
 * FL_OK, and fl_last_error then names the cause. No C++ exception leaves the library.
 *
 * Threads. The library starts none, and installs no signal or fork handler. Any number of threads
 * may call it at once, on the same unit too.
 *
 * Floating point. No result depends on the caller's rounding mode or on flushing to zero. Those,
 * the enabled traps and the exception flags are the same after a call as before it.
 */
#ifndef FAKELOWP_H
#define FAKELOWP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* The version of this header. */
#define FL_VERSION "0.2.0"

/* The version of the library that was loaded. */
const char* fl_version(void);

/* ---- Errors --------------------------------------------------------------------------------- */

typedef enum fl_status {
  FL_OK = 0,
  FL_ERROR_ARGUMENT = 1, /* A null pointer, or a format, mode or description that is not valid. */
  FL_ERROR_NAME = 2,     /* There is no format or built-in unit of this name. */
  FL_ERROR_VALUE = 3,    /* A code is too wide for its format, or a value has no code in it. */
  FL_ERROR_MEMORY = 4,
  FL_ERROR_INTERNAL = 5 /* A bug in fakelowp. */
} fl_status;

/* One line about this thread's latest failure, or "". The next failure overwrites it. */
const char* fl_last_error(void);

/* ---- Formats -------------------------------------------------------------------------------- */

typedef uint32_t fl_format;

/* Which codes are not numbers. */
enum {
  FL_SPECIALS_IEEE = 0, /* Infinities and NaNs, at the largest exponent. */
  FL_SPECIALS_FN = 1,   /* Only NaN, at the largest magnitude. */
  FL_SPECIALS_FNUZ = 2, /* Only NaN, in place of -0. */
  FL_SPECIALS_NONE = 3
};

/* A format with a sign bit and subnormals. It has 2 to 8 exponent bits and 1 to 23 mantissa bits.
 * Its exponents must reach 0, and lie within float32's. */
#define FL_FORMAT(exponent_bits, mantissa_bits, specials, bias) \
  ((fl_format)((exponent_bits) << 24 | (mantissa_bits) << 16 | (specials) << 8 | (bias)))

#define FL_FP32 FL_FORMAT(8, 23, FL_SPECIALS_IEEE, 127)
#define FL_TF32 FL_FORMAT(8, 10, FL_SPECIALS_IEEE, 127)
#define FL_BF16 FL_FORMAT(8, 7, FL_SPECIALS_IEEE, 127)
#define FL_FP16 FL_FORMAT(5, 10, FL_SPECIALS_IEEE, 15)
#define FL_E5M2 FL_FORMAT(5, 2, FL_SPECIALS_IEEE, 15)
#define FL_E4M3 FL_FORMAT(4, 3, FL_SPECIALS_FN, 7)
#define FL_E5M2FNUZ FL_FORMAT(5, 2, FL_SPECIALS_FNUZ, 16)
#define FL_E4M3FNUZ FL_FORMAT(4, 3, FL_SPECIALS_FNUZ, 8)
#define FL_E3M2 FL_FORMAT(3, 2, FL_SPECIALS_NONE, 3)
#define FL_E2M3 FL_FORMAT(2, 3, FL_SPECIALS_NONE, 1)
#define FL_E2M1 FL_FORMAT(2, 1, FL_SPECIALS_NONE, 1)

/* The formats of block scales, which have no sign: powers of two in 8 bits, and e4m3 in 7. Nothing
 * is rounded to them, so a value that they do not hold is an FL_ERROR_VALUE. */
#define FL_UE8M0 ((fl_format)1)
#define FL_UE4M3 ((fl_format)2)

#define FL_NO_FORMAT ((fl_format)0)

/* Finds a format by a name such as "bf16", "float8_e4m3fn" or "ue8m0". One of your own is written
 * with FL_FORMAT's arguments and no spaces: "format(4,3,ieee,7)". Case does not matter. */
fl_status fl_format_by_name(const char* name, fl_format* format);

/* The number of bits in a code, or 0 if the format is not valid. */
int fl_format_bits(fl_format format);

/* 1 if x and y are the same code of the format, or are both NaN. Otherwise 0, and also if either is
 * no code of the format. +0 and -0 differ. */
int fl_same(fl_format format, uint32_t x, uint32_t y);

/* ---- Conversions ---------------------------------------------------------------------------- */

/* A `rounding` is one of these modes, joined by | to any of the flags below. */
enum {
  FL_NEAREST_EVEN = 0,
  FL_NEAREST_AWAY = 1,
  FL_TOWARD_ZERO = 2,
  FL_UP = 3,
  FL_DOWN = 4,
  FL_ODD = 5,
  FL_STOCHASTIC = 6 /* The random bits depend on `seed` and on the value's index alone. */
};

enum {
  FL_SATURATE = 0x10,     /* What lies beyond the range, infinity too, becomes the largest value. */
  FL_FLUSH_SIGNED = 0x20, /* A result below the smallest normal one becomes a zero of its sign, */
  FL_FLUSH_POSITIVE = 0x40 /* or it becomes +0. */
};

/* Rounds `count` codes of `from` to codes of `to`, each once. `out` may be `in`.
 *
 * Without FL_SATURATE, an overflow gives infinity; or NaN if the format has no infinity; or its
 * largest value if it has neither. NaN is an FL_ERROR_VALUE in a format that has none. Only
 * FL_STOCHASTIC reads `seed`. */
fl_status fl_convert(fl_format from, fl_format to, int rounding, uint64_t seed, size_t count,
                     const uint32_t* in, uint32_t* out);

/* As fl_convert, from doubles. They are rounded once, and not to float first. */
fl_status fl_from_doubles(fl_format to, int rounding, uint64_t seed, size_t count, const double* in,
                          uint32_t* out);

/* The exact values of `count` codes. */
fl_status fl_to_doubles(fl_format from, size_t count, const uint32_t* in, double* out);

/* ---- Units ---------------------------------------------------------------------------------- */

/* How a device multiplies and sums. It never changes once it is open. */
typedef struct fl_unit fl_unit;

/* Opens a unit by name or by description. Words are separated by white space, in any case.
 *
 * A name is an architecture or a GPU, a hyphen and the operands' format. Any of input_b, output,
 * variant, scale and scale_block may follow, as in Python's fl.matrix_unit. The profiles that are
 * not a device's give their unit too:
 *
 *   "h100-bf16"    "hopper-e4m3 input_b=e5m2 output=fp16"    "b200-e4m3 scale=ue8m0"
 *   "tensix-bf16 variant=lofi"    "fp16-acc16"
 *
 * A description has the keys of a unit in a profile's TOML file, and starts with its family.
 * `fakelowp config --unit PROFILE` prints one:
 *
 *   "family=aligned input=bf16 block=8 alignment_bits=26 rounding=nearest_even"
 */
fl_status fl_unit_open(const char* text, fl_unit** unit);

/* Frees a unit that no call is using. NULL is allowed. */
void fl_unit_close(fl_unit* unit);

typedef struct fl_unit_info {
  fl_format a, b;   /* Of the left and the right operand. */
  fl_format result; /* Of c and d. */
  fl_format scale;  /* FL_NO_FORMAT for a unit without scales. */
  int block;        /* How many products one instruction takes. */
  int scale_block;  /* How many values of k share a scale, or 0. */
} fl_unit_info;

/* The formats and sizes that a unit takes. */
fl_status fl_unit_get_info(const fl_unit* unit, fl_unit_info* info);

/* d = a[0] * b[0] + ... + a[k-1] * b[k-1] + c, as one unbroken chain of the unit's instructions
 * computes it. k may be any number; the last instruction's operands are padded with +0. */
fl_status fl_dot(const fl_unit* unit, size_t k, const uint32_t* a, const uint32_t* b, uint32_t c,
                 uint32_t* d);

/* As fl_dot, for a unit with scales. Each operand has runs = ceil(k / scale_block) of them. */
fl_status fl_dot_scaled(const fl_unit* unit, size_t k, const uint32_t* a, const uint32_t* b,
                        const uint32_t* scale_a, const uint32_t* scale_b, uint32_t c, uint32_t* d);

/* d = a @ b + c, each element as fl_dot gives it, but far quicker. a is m by k, b is k by n, and c
 * and d are m by n, all row-major without gaps. c may be NULL for +0, and d may be c. */
fl_status fl_mma(const fl_unit* unit, size_t m, size_t n, size_t k, const uint32_t* a,
                 const uint32_t* b, const uint32_t* c, uint32_t* d);

/* As fl_mma, for a unit with scales. scale_a is m by runs, and scale_b is runs by n. */
fl_status fl_mma_scaled(const fl_unit* unit, size_t m, size_t n, size_t k, const uint32_t* a,
                        const uint32_t* b, const uint32_t* scale_a, const uint32_t* scale_b,
                        const uint32_t* c, uint32_t* d);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif /* FAKELOWP_H */
