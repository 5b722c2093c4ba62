// Integer types, and rounding to narrow formats for devices that have no instruction for it.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__

template <class To, class From>
INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

INLINE u32 bits_of(float value) { return bit_cast<u32>(value); }
INLINE u64 bits_of(double value) { return bit_cast<u64>(value); }

// Rounds to nearest even. What is too large gets the code OVERFLOWED, and NaN stays NaN.
template <int EXPONENT, int MANTISSA, u32 OVERFLOWED>
INLINE u32 round_to_format(float value) {
  constexpr u32 REBIAS = 128 - (1u << (EXPONENT - 1));
  constexpr int DROPPED = 23 - MANTISSA;
  constexpr int SIGN = EXPONENT + MANTISSA;
  const u32 bits = bit_cast<u32>(value), magnitude = bits & 0x7fffffffu;
  if (magnitude > 0x7f800000u) return (1u << SIGN) - 1;

  u32 code;
  if (REBIAS > 0 && magnitude < (REBIAS + 1) << 23) {
    // The result is subnormal. ANCHOR's last place equals the subnormals' spacing, so adding it
    // rounds the value to that spacing.
    constexpr u32 ANCHOR = (REBIAS + 1 + DROPPED) << 23;
    code = bit_cast<u32>(bit_cast<float>(magnitude) + bit_cast<float>(ANCHOR)) - ANCHOR;
  } else {
    const u32 rebiased = magnitude - (REBIAS << 23);
    code = (rebiased + (1u << (DROPPED - 1)) - 1 + (rebiased >> DROPPED & 1)) >> DROPPED;
  }
  return (code < OVERFLOWED ? code : OVERFLOWED) | (bits >> 31) << SIGN;
}

template <int EXPONENT, int MANTISSA, u32 OVERFLOWED>
INLINE u32 round_pair(float low, float high) {
  return round_to_format<EXPONENT, MANTISSA, OVERFLOWED>(low) |
         round_to_format<EXPONENT, MANTISSA, OVERFLOWED>(high) << (1 + EXPONENT + MANTISSA);
}

INLINE u32 soft_bfloat16_pair(float low, float high) { return round_pair<8, 7, 0x7f80>(low, high); }
INLINE u32 soft_e4m3_pair(float low, float high) { return round_pair<4, 3, 0x7e>(low, high); }
INLINE u32 soft_e5m2_pair(float low, float high) { return round_pair<5, 2, 0x7b>(low, high); }
