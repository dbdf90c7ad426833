// Sentinels, sanitising and sums: the counterpart of pdsim/protocols/sentinel.py and bits.py.
// build.py defines the upper-case names from the scenario's keys.

enum Dtype { BF16, FP16, FP32 };
enum Poll { WORD, ELEMENT, FIRST_WORD };
enum Compare { BITS, FLOAT, SIGNBIT };

template <Dtype TYPE>
struct Format {
  static constexpr int PER_WORD = TYPE == FP32 ? 1 : 2;
  static constexpr u32 SIGN = TYPE == FP32 ? 0x80000000u : 0x8000u;
  static constexpr u32 EMPTY = NEGATIVE_SENTINEL ? SIGN : 0;

  static __device__ __forceinline__ u32 element(u32 word, int index) {
    return TYPE == FP32 ? word : word >> 16 * index & 0xFFFFu;
  }
  static __device__ __forceinline__ float decode(u32 bits) {
    return TYPE == FP16 ? fp16_to_float(bits) : __uint_as_float(TYPE == BF16 ? bits << 16 : bits);
  }
  static __device__ __forceinline__ u32 encode(float value) {
    if (TYPE == FP32) return __float_as_uint(value);
    return TYPE == FP16 ? float_to_fp16(value) : float_to_bf16(value);
  }
  static __device__ __forceinline__ bool looks_empty(u32 bits) {
    if (COMPARE == BITS) return bits == EMPTY;
    return decode(bits) == 0.0f && (COMPARE == FLOAT || (bits & SIGN) == EMPTY);
  }
};

using Data = Format<DTYPE>;
using Polled = Format<POLL == ELEMENT ? DTYPE : FP32>;

__device__ __forceinline__ Packet sentinel_packet() {
  constexpr u32 word = Polled::PER_WORD == 1 ? Polled::EMPTY : Polled::EMPTY * 0x10001u;
  return {{word, word, word, word}};
}

__device__ __forceinline__ bool has_arrived(const Packet& packet) {
  bool empty = false;
#pragma unroll
  for (int w = 0; w < (POLL == FIRST_WORD ? 1 : 4); ++w)
#pragma unroll
    for (int e = 0; e < Polled::PER_WORD; ++e)
      empty |= Polled::looks_empty(Polled::element(packet.word[w], e));
  return !empty;
}

__device__ __forceinline__ Packet sanitize(Packet packet) {
#pragma unroll
  for (int w = 0; w < 4; ++w)
#pragma unroll
    for (int e = 0; e < Data::PER_WORD; ++e)
      if (SANITIZE && Data::element(packet.word[w], e) == Data::EMPTY)
        packet.word[w] ^= Data::SIGN << 16 * e;
  return packet;
}

// In fp32 and in rank order, so that every rank gets the same bits.
__device__ __forceinline__ Packet add(const Packet (&copies)[RANKS]) {
  Packet sum = {};
#pragma unroll
  for (int w = 0; w < 4; ++w)
#pragma unroll
    for (int e = 0; e < Data::PER_WORD; ++e) {
      float total = 0.0f;
#pragma unroll
      for (int rank = 0; rank < RANKS; ++rank)
        total += Data::decode(Data::element(copies[rank].word[w], e));
      sum.word[w] |= Data::encode(total) << 16 * e;
    }
  return sum;
}
