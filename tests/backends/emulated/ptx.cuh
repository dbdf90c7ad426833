// Stands in for lamport/ptx.cuh and for CUDA, so that custom.cu runs on a CPU with a thread for
// each of its own. It tests indexing, arithmetic and the barrier's logic, but no memory model.

#include <atomic>
#include <barrier>
#include <bit>
#include <chrono>
#include <math.h>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads)

typedef unsigned int u32;
typedef unsigned long long u64;

struct alignas(16) Packet {
  u32 word[4];
};
struct Index {
  u32 x;
};
struct Block {
  std::barrier<> barrier;
  std::atomic<bool> vote = false;
};

static thread_local Index threadIdx, blockIdx, blockDim, gridDim;
static thread_local Block* own_block;
static thread_local u32 own_rank;

inline void __syncthreads() { own_block->barrier.arrive_and_wait(); }
inline bool __syncthreads_or(bool vote) {
  if (vote) own_block->vote = true;  // never lowered: a block that votes true returns
  __syncthreads();
  const bool any = own_block->vote;
  __syncthreads();
  return any;
}
inline void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }

// Rank 1 reads slowly, so that a missing barrier lets the others overwrite what it has yet to read.
inline Packet load_volatile(const Packet* address) {
  if (own_rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return *address;
}
inline u64 now_ns() {
  std::this_thread::sleep_for(std::chrono::microseconds(200));
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}
inline float fp16_to_float(u32 bits) { return std::bit_cast<_Float16>((unsigned short)bits); }
inline u32 float_to_fp16(float value) { return std::bit_cast<unsigned short>((_Float16)value); }
inline u32 float_to_bf16(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// The kernels' one parameter, of which only the rank matters here.
struct Bytes {
  u64 words[14];
  u32 rank, packets;
};

extern "C" void launch(void (*kernel)(Bytes), u32 blocks, u32 threads, const Bytes* argument) {
  std::vector<std::unique_ptr<Block>> states;
  std::vector<std::jthread> running;
  for (u32 b = 0; b < blocks; ++b) {
    Block* block = states.emplace_back(new Block{std::barrier<>(threads)}).get();
    for (u32 t = 0; t < threads; ++t)
      running.emplace_back([=] {
        threadIdx = {t}, blockIdx = {b}, blockDim = {threads}, gridDim = {blocks};
        own_block = block, own_rank = argument->rank;
        kernel(*argument);
      });
  }
}
