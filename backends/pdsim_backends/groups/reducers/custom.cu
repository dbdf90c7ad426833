// All-reduces that read the peers' memory between barriers. The protocol is CounterBarrier of
// pdsim/protocols/barriers.py, with two flag tables. custom_kernels.py defines RANKS, MOST_RANKS,
// MOST_BLOCKS and AREA_BYTES.
//
// Blocks pair up across ranks by index, and a barrier orders only such a pair. So every stage must
// give an item to the same thread of the grid.

#include "ptx.cuh"

// At the start of each rank's workspace.
struct Flags {
  u32 arrived[2][MOST_BLOCKS][MOST_RANKS];
  u32 barriers[MOST_BLOCKS];  // on the device, so that a replayed graph goes on counting
  u32 gave_up;
};

struct Arguments {
  char* workspaces[MOST_RANKS];
  u64 inputs_offset, sums_offset;  // in every workspace
  const Packet* input;             // null if it already lies at `inputs_offset`
  Packet* output;
  u32* missing;  // in host memory, a word for each rank
  u64 timeout_ns;
  u32 rank, packets;
};

// False once this rank has given up on a peer, after which no kernel of its waits again.
__device__ __forceinline__ bool barrier(const Arguments& a) {
  volatile Flags* own = (Flags*)a.workspaces[a.rank];
  const u32 block = blockIdx.x, peer = threadIdx.x, count = own->barriers[block] + 1;
  __syncthreads();
  bool gave_up = own->gave_up;
  if (!gave_up && peer < RANKS && peer != a.rank) {
    __threadfence_system();
    // With one table, a fast rank's next flag could overwrite this one before it is seen.
    ((volatile Flags*)a.workspaces[peer])->arrived[count % 2][block][a.rank] = count;
    const u64 deadline_ns = now_ns() + a.timeout_ns;
    while (!gave_up) {
      const bool is_late = now_ns() > deadline_ns;
      if (own->arrived[count % 2][block][peer] == count) break;
      if (is_late) ((volatile u32*)a.missing)[peer] = own->gave_up = gave_up = true;
    }
    __threadfence_system();
  }
  if (peer == 0) own->barriers[block] = count;
  return !__syncthreads_or(gave_up);
}

enum Dtype { BF16, FP16, FP32 };

// A packet of the tensor's own type is one item.
template <Dtype TYPE>
struct Exact {
  static constexpr u32 PACKETS = 1, PER_WORD = TYPE == FP32 ? 1 : 2, ELEMENTS = 4 * PER_WORD;
  using Tensor = Exact;

  static __device__ __forceinline__ void decode(const Packet& packet, float* values) {
#pragma unroll
    for (u32 e = 0; e < ELEMENTS; ++e) {
      const u32 bits = packet.word[e / PER_WORD] >> 16 * (e % PER_WORD);
      values[e] =
          TYPE == FP16 ? fp16_to_float(bits) : __uint_as_float(TYPE == BF16 ? bits << 16 : bits);
    }
  }
  static __device__ __forceinline__ Packet encode(const float* values) {
    Packet packet = {};
#pragma unroll
    for (u32 e = 0; e < ELEMENTS; ++e) {
      const u32 bits = TYPE == FP32   ? __float_as_uint(values[e])
                       : TYPE == FP16 ? float_to_fp16(values[e])
                                      : float_to_bf16(values[e]);
      packet.word[e / PER_WORD] |= bits << 16 * (e % PER_WORD);
    }
    return packet;
  }
  static __device__ __forceinline__ void load(const char* area, u32 item, float* values) {
    decode(load_volatile((const Packet*)area + item), values);
  }
  static __device__ __forceinline__ void store(char* area, u32 item, const float* values) {
    ((Packet*)area)[item] = encode(values);
  }
};

// An item is 32 elements, which travel as 8-bit integers with one scale, as in QuickReduce.
// The integers fill the first half of an area, and the scales begin the second.
template <Dtype TYPE>
struct Quantised {
  static constexpr u32 PACKETS = 4, ELEMENTS = 32;
  using Tensor = Exact<TYPE>;

  static __device__ __forceinline__ void load(const char* area, u32 item, float* values) {
    const Packet* integers = (const Packet*)area + 2 * item;
    const Packet packets[2] = {load_volatile(integers), load_volatile(integers + 1)};
    const float scale = ((const volatile float*)(area + AREA_BYTES / 2))[item];
#pragma unroll
    for (u32 e = 0; e < ELEMENTS; ++e)
      values[e] = scale * (signed char)(packets[e / 16].word[e / 4 % 4] >> 8 * (e % 4));
  }
  static __device__ __forceinline__ void store(char* area, u32 item, const float* values) {
    float largest = 0;
#pragma unroll
    for (u32 e = 0; e < ELEMENTS; ++e)  // unlike fmaxf, this lets a NaN through
      if (fabsf(values[e]) > largest || values[e] != values[e]) largest = fabsf(values[e]);
    const float scale = largest / 127;
    Packet packets[2] = {};
#pragma unroll
    for (u32 e = 0; e < ELEMENTS; ++e) {
      const int integer = rintf(fminf(fmaxf(values[e] / scale, -127), 127));
      packets[e / 16].word[e / 4 % 4] |= (integer & 0xFFu) << 8 * (e % 4);
    }
    ((Packet*)area)[2 * item] = packets[0];
    ((Packet*)area)[2 * item + 1] = packets[1];
    ((float*)(area + AREA_BYTES / 2))[item] = scale;
  }
};

// What one thread does. `Wire` is the form in which items lie in the workspaces.
template <class Wire>
struct Steps {
  using Tensor = typename Wire::Tensor;
  using Values = float[Wire::ELEMENTS];

  const Arguments& a;
  const u32 items = (a.packets + Wire::PACKETS - 1) / Wire::PACKETS;
  const u32 threads = gridDim.x * blockDim.x, thread = blockIdx.x * blockDim.x + threadIdx.x;

  __device__ __forceinline__ void stage_input() const {
    for (u32 item = thread; a.input && item < items; item += threads) {
      Values values = {};
#pragma unroll
      for (u32 p = 0; p < Wire::PACKETS; ++p)
        if (const u32 packet = item * Wire::PACKETS + p; packet < a.packets)
          Tensor::decode(Packet(a.input[packet]), values + p * Tensor::ELEMENTS);
      Wire::store(a.workspaces[a.rank] + a.inputs_offset, item, values);
    }
  }

  // In fp32 and in rank order, so that the bits depend neither on the rank nor on the size.
  __device__ __forceinline__ void pull_sum(u32 item, Values& sums) const {
    Wire::load(a.workspaces[0] + a.inputs_offset, item, sums);
#pragma unroll
    for (u32 rank = 1; rank < RANKS; ++rank) {
      Values values;
      Wire::load(a.workspaces[rank] + a.inputs_offset, item, values);
#pragma unroll
      for (u32 e = 0; e < Wire::ELEMENTS; ++e) sums[e] += values[e];
    }
  }

  __device__ __forceinline__ void write_output(u32 item, const Values& values) const {
#pragma unroll
    for (u32 p = 0; p < Wire::PACKETS; ++p)
      if (const u32 packet = item * Wire::PACKETS + p; packet < a.packets)
        a.output[packet] = Tensor::encode(values + p * Tensor::ELEMENTS);
  }

  __device__ __forceinline__ void one_stage() const {
    stage_input();
    if (!barrier(a)) return;
    Values sums;
    for (u32 item = thread; item < items; item += threads) {
      pull_sum(item, sums);
      write_output(item, sums);
    }
    barrier(a);  // or the next call's input would replace what a peer is still reading
  }

  // It needs no closing barrier: the next call writes sums only after its own first one.
  __device__ __forceinline__ void two_stage() const {
    stage_input();
    if (!barrier(a)) return;
    Values sums;
    const u32 slice = (items + RANKS - 1) / RANKS;
    for (u32 item = thread; item < items; item += threads) {
      if (item / slice != a.rank) continue;
      pull_sum(item, sums);
      Wire::store(a.workspaces[a.rank] + a.sums_offset, item, sums);
    }
    if (!barrier(a)) return;
    for (u32 item = thread; item < items; item += threads) {
      Wire::load(a.workspaces[item / slice] + a.sums_offset, item, sums);
      write_output(item, sums);
    }
  }
};

#define KERNEL(name, Wire, stages)                                                       \
  extern "C" __global__ void __launch_bounds__(512) name(const __grid_constant__ Arguments a) { \
    Steps<Wire>{a}.stages();                                                             \
  }

KERNEL(one_stage_bf16, Exact<BF16>, one_stage)
KERNEL(one_stage_fp16, Exact<FP16>, one_stage)
KERNEL(one_stage_fp32, Exact<FP32>, one_stage)
KERNEL(two_stage_bf16, Exact<BF16>, two_stage)
KERNEL(two_stage_fp16, Exact<FP16>, two_stage)
KERNEL(two_stage_fp32, Exact<FP32>, two_stage)
KERNEL(quick_bf16, Quantised<BF16>, two_stage)
KERNEL(quick_fp16, Quantised<FP16>, two_stage)
